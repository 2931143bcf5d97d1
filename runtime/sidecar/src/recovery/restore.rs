//! Finds the state for an attempt: in the sidecars' memory, else in the newest sound checkpoint.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use shardkeep_checkpoint::{Checkpoint, Error, Name, Store};
use shardkeep_core::{LoopState, Plan, Rank, Role};
use shardkeep_pod::{CheckpointPolicy, Failure, reason};

use super::source::Source;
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
    pod: &Arc<Pod>,
    group: &Group,
    decision: &Decision,
    job: &str,
    lost: Option<Rank>,
) -> Result<Source, Abort> {
    let (past, mut found) = (&decision.record.past, None);
    if let Some(CheckpointPolicy { uri, retry_seconds, .. }) = &decision.policy.checkpoint {
        pod.set_waiting(pod.ranks.start, Some(format!("the checkpoints in {uri} are being checked")));
        let own = pod.state().damaged.clone();
        let damaged: BTreeMap<_, _> = group.all_gather(&own)?.into_iter().flatten().collect();
        let known = past.checkpoint.as_deref().and_then(Name::parse);
        let is_origin_damaged = known.as_ref().is_some_and(|known| damaged.contains_key(known));
        // The step of another job's checkpoint that never loaded is no training of this one's.
        let has_trained = lost.is_some() || past.step > 0;
        let never_loaded =
            is_origin_damaged && damaged.keys().any(|name| name.job != job && name.step >= past.step);
        let lineage = (has_trained && !never_loaded).then_some(known.as_ref());

        let watching = pod.clone();
        let store = pod.stores.open(uri).map_err(fail)?.only_while(move || !watching.state().is_over());
        let patient = store.clone().with_patience(Duration::from_secs((*retry_seconds).into()));
        // A store that has never answered is more likely to be mistyped than down.
        let listed = if has_trained { &patient } else { &store };
        let listing = if pod.index() == 0 { listed.list() } else { Ok(Vec::new()) };
        let all = group.all_gather(&listing)?.swap_remove(0).map_err(fail)?;
        found = first_sound(pod, group, &patient, Name::candidates(all, job, lineage), &damaged)?;
        if let Some((checkpoint, _)) = found.as_ref().filter(|_| is_origin_damaged) {
            pod.state().record.past.checkpoint = Some(checkpoint.name.to_string());
        }
        // Once a job has trained, a store that cannot be written may be mended while it goes on.
        if lineage.is_none() {
            test_writes(pod, group, &store, job)?;
        }
        pod.set_waiting(pod.ranks.start, None);
    }
    let Some((checkpoint, loops)) = found else {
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
    Ok(Source::Checkpoint(checkpoint.into(), loops))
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

/// A checkpoint, and the loop state of each of this pod's ranks.
type Opened = (Checkpoint, BTreeMap<Rank, LoopState>);

/// Each pod checks some of the files. Damage in the arrays shows only as they are loaded.
fn open(pod: &Pod, store: &Store, name: &Name) -> Result<Opened, Error> {
    let (checkpoint, grid) = (Checkpoint::open(store, name)?, &pod.config.grid);
    checkpoint.check(pod.index(), pod.count())?;
    let read = |rank| {
        let bytes = checkpoint.loop_state(grid.index(rank, Role::Model), grid.data_rank(rank))?;
        Ok((rank, LoopState::from(&bytes[..])))
    };
    let fits = checkpoint.manifest.slices.len() == grid.size(Role::Model);
    let loops = pod.ranks.clone().filter(|_| fits).map(read).collect::<Result<_, _>>()?;
    Ok((checkpoint, loops))
}

/// `known` has the damage that earlier attempts have found.
fn first_sound(
    pod: &Pod,
    group: &Group,
    store: &Store,
    names: Vec<Name>,
    known: &BTreeMap<Name, Error>,
) -> Result<Option<Opened>, Abort> {
    let mut damaged = None;
    for name in names {
        let opened = known.get(&name).cloned().map_or_else(|| open(pod, store, &name), Err);
        let results = group.all_gather(&opened.as_ref().map(drop).map_err(Clone::clone))?;
        if results.contains(&Err(Error::Cancelled)) {
            return Err(Abort::Regroup);
        }
        let is_unseen = |result: &Result<(), Error>| matches!(result, Err(Error::Unfinished(_)));
        if results.iter().any(is_unseen) && !results.iter().all(is_unseen) {
            let message = format!("only some pods see {}; all must share one volume", store.locate(&name));
            return Err(fail(Error::Failed(message)));
        }
        match results.into_iter().collect() {
            Ok(()) => return opened.map(Some).map_err(fail),
            Err(error @ Error::Failed(_)) => return Err(fail(error)),
            Err(Error::Unfinished(_)) if store.is_empty(&name) => {}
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
    match error {
        Error::Cancelled => Abort::Regroup,
        error => Abort::Fail(Failure::new(reason::CHECKPOINT_FAILED, error.to_string())),
    }
}
