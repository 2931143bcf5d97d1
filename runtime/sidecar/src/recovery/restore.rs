//! Finds the state for an attempt: in the sidecars' memory, else in the newest sound checkpoint.

use shardkeep_checkpoint::{Checkpoint, Error, Name, Store};
use shardkeep_core::{Plan, Rank, Role};
use shardkeep_pod::{Failure, reason};

use super::source::{Source, unusable};
use crate::attempt::{Backend, LocalRank};
use crate::group::{Abort, Group};
use crate::pod::Pod;
use crate::state::decision::Decision;

/// Brings this pod's ranks to the plan's commit.
pub(super) fn from_memory<D: Backend>(
    pod: &Pod,
    group: &Group,
    ranks: &mut [LocalRank<D>],
    plan: Plan,
) -> Result<Source, Abort> {
    let (mut kept, broken) = (Vec::new(), |message| Abort::Fail(Failure::runtime(message)));
    for (local, rank) in ranks.iter_mut().zip(pod.ranks.clone()) {
        local.settle(&plan).map_err(|error| broken(format!("on rank {rank}, {error}")))?;
        let slice = plan.metadata_holders.iter().position(|&holder| holder == rank);
        kept.extend(slice.zip(local.retained.metadata().cloned()));
    }
    let mut metadata = group.all_gather(&kept)?.concat();
    metadata.sort_by_key(|(slice, _)| *slice);
    if metadata.len() != plan.metadata_holders.len() {
        return Err(broken("a sidecar has state but no metadata; this is a bug in shardkeep".into()));
    }
    Ok(Source::Memory(plan, metadata.into_iter().map(|(_, metadata)| metadata).collect()))
}

/// There is no commit in memory, or the part of the rank `lost` is missing from it.
pub(super) fn from_store(
    pod: &Pod,
    group: &Group,
    decision: &Decision,
    job: &str,
    lost: Option<Rank>,
) -> Result<Source, Abort> {
    let (past, mut found) = (&decision.record.past, None);
    if let Some(uri) = decision.policy.checkpoint.as_ref().map(|checkpoint| &checkpoint.uri) {
        let known = past.checkpoint.as_deref().and_then(Name::parse);
        let lineage = (lost.is_some() || past.step > 0).then_some(known.as_ref());
        let store = pod.stores.open(uri).map_err(fail)?;
        pod.set_waiting(pod.ranks.start, Some(format!("the checkpoints in {uri} are being checked")));
        let listing = if pod.index() == 0 { store.list() } else { Ok(Vec::new()) };
        let all = group.all_gather(&listing)?.swap_remove(0).map_err(fail)?;
        found = first_sound(pod, group, &store, Name::candidates(all, job, lineage))?;
        // Once a job has trained, a store that cannot be written may be mended while it goes on.
        if lineage.is_none() {
            test_writes(pod, group, &store, job)?;
        }
        pod.set_waiting(pod.ranks.start, None);
    }
    let Some(checkpoint) = found else {
        if let Some(notice) = decision.start_afresh(lost).map_err(Abort::Fail)? {
            pod.say(notice.clone());
            pod.state().status.progress.last_restart = Some(notice);
        }
        return Ok(Source::Nothing);
    };
    let (there, here) = (checkpoint.manifest.slices.len(), pod.config.grid.size(Role::Model));
    if there != here {
        let message =
            format!("{} has {there} slices along the model axes, and this job {here}", checkpoint.location());
        return Err(Abort::Fail(Failure::new(reason::MODEL_MISMATCH, message)));
    }
    pod.say(format!("resuming at step {} from {}", checkpoint.name.step, checkpoint.location()));
    pod.change(|state| state.note_checkpoint(checkpoint.name.to_string()));
    Ok(Source::Checkpoint(checkpoint.into()))
}

/// Every pod writes a file, and the first looks for them all, as it will for a checkpoint's.
fn test_writes(pod: &Pod, group: &Group, store: &Store, job: &str) -> Result<(), Abort> {
    let name = |index| format!("probe-{job}-{index}");
    let everywhere = |result| group.all_gather(&result)?.into_iter().collect::<Result<(), _>>().map_err(fail);
    let mut sought = (0..pod.count()).filter(|_| pod.index() == 0);
    let tested = everywhere(store.put_probe(&name(pod.index())))
        .and_then(|()| everywhere(sought.try_for_each(|index| store.find_probe(&name(index)))));
    store.delete_probe(&name(pod.index()));
    tested
}

/// Each pod checks some of the files.
fn first_sound(
    pod: &Pod,
    group: &Group,
    store: &Store,
    names: Vec<Name>,
) -> Result<Option<Checkpoint>, Abort> {
    let mut damaged = None;
    for name in names {
        let opened = Checkpoint::open(store, &name);
        let verified =
            opened.as_ref().map_err(Clone::clone).and_then(|found| found.verify(pod.index(), pod.count()));
        let results = group.all_gather(&verified)?;
        let is_unseen = |result: &Result<(), Error>| matches!(result, Err(Error::Unfinished(_)));
        if results.iter().any(is_unseen) && !results.iter().all(is_unseen) {
            let message = format!("only some pods see {}; all must share one volume", store.locate(&name));
            return Err(fail(Error::Failed(message)));
        }
        match results.into_iter().collect() {
            Ok(()) => return opened.map(Some).map_err(fail),
            Err(error @ Error::Failed(_)) => return Err(fail(error)),
            Err(error) => {
                pod.say(format!("{error}; it is passed over"));
                pod.state().status.progress.passed_over.get_or_insert(error.to_string());
                damaged = damaged.or(Some(error).filter(|error| matches!(error, Error::Damaged(..))));
            }
        }
    }
    damaged.map_or(Ok(None), |error| {
        Err(fail(Error::Failed(format!(
            "{error}, and no earlier checkpoint is sound; restore it, or delete it to start from step 0"
        ))))
    })
}

fn fail(error: Error) -> Abort {
    Abort::Fail(unusable(error))
}
