//! Finds the state for an attempt: in the sidecars' memory, else in the newest sound checkpoint.

use std::sync::Arc;
use std::time::Instant;

use shardkeep_checkpoint::{self as checkpoint, Checkpoint, Name};
use shardkeep_core::{LoopState, Metadata, Origin, Plan, Rank, Retained, Role};
use shardkeep_pod::{Failure, reason};

use super::{Halt, Sitting, Supervisor};
use crate::attempt::Backend;
use crate::checkpoint::Errand;
use crate::pod::{Pod, runtime_failure};

/// Where the state of all ranks comes from.
pub(crate) enum Source {
    Nothing,
    /// With the metadata of each slice.
    Memory(Plan, Vec<Metadata>),
    Checkpoint(Arc<Checkpoint>),
}

impl Source {
    pub fn plan(&self) -> &Plan {
        static EMPTY: Plan =
            Plan { serial: 0, metadata_holders: Vec::new(), parts: Vec::new(), loops: Vec::new() };
        if let Self::Memory(plan, _) = self { plan } else { &EMPTY }
    }

    /// The steps that were taken, and those that were skipped.
    pub fn steps(&self) -> (u64, u64) {
        match self {
            Self::Nothing => (0, 0),
            Self::Memory(_, metadata) => (metadata[0].clock().step, metadata[0].clock().skipped_steps),
            Self::Checkpoint(checkpoint) => {
                (checkpoint.name.step, checkpoint.manifest.slices[0].contents.skipped_steps)
            }
        }
    }

    pub fn origin(&self, pod: &Pod, rank: Rank, retained: Retained) -> Result<Origin<'_>, Failure> {
        let (slice, data_rank) = (pod.config.grid.index(rank, Role::Model), pod.config.grid.data_rank(rank));
        Ok(match self {
            Self::Nothing => Origin::Nothing,
            Self::Memory(plan, metadata) => Origin::Memory(retained, plan, &metadata[slice]),
            Self::Checkpoint(checkpoint) => {
                let bytes = checkpoint.loop_state(slice, data_rank).map_err(unusable)?;
                Origin::Checkpoint(
                    checkpoint.manifest.slices[slice].contents.clone(),
                    LoopState::from(&bytes[..]),
                )
            }
        })
    }
}

impl<D: Backend> Supervisor<'_, D> {
    /// Brings this pod's ranks to the plan's commit.
    pub(super) fn settle(&mut self, sitting: &Sitting<'_>, plan: Plan) -> Result<Source, Halt> {
        let mut kept = Vec::new();
        for (seat, rank) in self.seats.iter_mut().zip(self.pod.ranks.clone()) {
            seat.settle(&plan)
                .map_err(|error| Halt::Fail(runtime_failure(format!("on rank {rank}, {error}"))))?;
            let slice = plan.metadata_holders.iter().position(|&keeper| keeper == rank);
            kept.extend(slice.zip(seat.retained.metadata().cloned()));
        }
        let mut metadata = sitting.council.poll(&kept)?.concat();
        metadata.sort_by_key(|(slice, _)| *slice);
        if metadata.len() != plan.metadata_holders.len() {
            return Err(Halt::Fail(runtime_failure(
                "a sidecar has state but no metadata; this is a bug in shardkeep".into(),
            )));
        }
        self.pod.change(|state| state.has_unsaved = true);
        Ok(Source::Memory(plan, metadata.into_iter().map(|(_, metadata)| metadata).collect()))
    }

    /// There is no commit in memory, or the part of the rank `lost` is missing from it.
    pub(super) fn fall_back(&mut self, sitting: &Sitting<'_>, lost: Option<Rank>) -> Result<Source, Halt> {
        _ = self.publisher.send(Errand::Forget);
        self.pod.change(|state| state.has_unsaved = false);
        let step = self.record.past.step;
        let has_trained = lost.is_some() || step > 0;
        let whose = lost.map_or("the job's state".into(), |rank| format!("the state of rank {rank}"));
        let state_lost = |why: &str| {
            Halt::Fail(Failure::new(reason::STATE_LOST, format!("{whose} at step {step} is gone, and {why}")))
        };
        let Some(uri) = sitting.policy.checkpoint.as_ref().map(|checkpoint| &checkpoint.uri) else {
            return match has_trained {
                true => Err(state_lost(
                    "there is no copy; set recovery.peerCopies or checkpoint to outlive a lost pod",
                )),
                false => Ok(Source::Nothing),
            };
        };
        self.set_waiting(Some(format!("the checkpoints in {uri} are being checked")));
        let found = self.find_checkpoint(sitting, uri, has_trained);
        self.set_waiting(None);
        let Some(checkpoint) = found? else {
            return if has_trained {
                Err(state_lost(&format!("{uri} has no checkpoint of it")))
            } else {
                Ok(Source::Nothing)
            };
        };
        let (there, here) = (checkpoint.manifest.slices.len(), self.pod.config.grid.size(Role::Model));
        if there != here {
            let message = format!(
                "{} has {there} slices along the model axes, and this job {here}",
                checkpoint.location()
            );
            return Err(Halt::Fail(Failure::new(reason::MODEL_MISMATCH, message)));
        }
        self.pod.say(format!("resuming at step {} from {}", checkpoint.name.step, checkpoint.location()));
        let name = checkpoint.name.to_string();
        self.record.past.checkpoint = Some(name.clone());
        let now = (self.pod.index() == 0).then(Instant::now);
        self.pod.change(|state| (state.progress.checkpoint, state.last_saved) = (Some(name), now));
        Ok(Source::Checkpoint(checkpoint.into()))
    }

    /// Each pod checks some of the files.
    fn find_checkpoint(
        &self,
        sitting: &Sitting<'_>,
        uri: &str,
        has_trained: bool,
    ) -> Result<Option<Checkpoint>, Halt> {
        let (pod, fail) = (self.pod, |error| Halt::Fail(unusable(error)));
        let store = pod.stores.open(uri).map_err(fail)?;
        let listing = if pod.index() == 0 { store.list() } else { Ok(Vec::new()) };
        let all = sitting.council.poll(&listing)?.swap_remove(0).map_err(fail)?;
        let known = self.record.past.checkpoint.as_deref().and_then(Name::parse);
        let mut damaged = None;
        for name in Name::candidates(all, &self.lobby.job_name(), has_trained.then_some(known.as_ref())) {
            let opened = Checkpoint::open(&store, &name);
            let verified = opened
                .as_ref()
                .map_err(Clone::clone)
                .and_then(|found| found.verify(pod.index(), pod.count()));
            let results = sitting.council.poll(&verified)?;
            let is_unseen =
                |result: &checkpoint::Result<()>| matches!(result, Err(checkpoint::Error::Unfinished(_)));
            if results.iter().any(is_unseen) && !results.iter().all(is_unseen) {
                let message =
                    format!("only some pods see {}; all must share one volume", store.locate(&name));
                return Err(fail(checkpoint::Error::Failed(message)));
            }
            match results.into_iter().collect() {
                Ok(()) => return opened.map(Some).map_err(fail),
                Err(error @ checkpoint::Error::Failed(_)) => return Err(fail(error)),
                Err(error) => {
                    pod.say(format!("{error}; it is passed over"));
                    pod.change(|state| _ = state.progress.passed_over.get_or_insert(error.to_string()));
                    damaged = damaged
                        .or(Some(error).filter(|error| matches!(error, checkpoint::Error::Damaged(..))));
                }
            }
        }
        damaged.map_or(Ok(None), |error| {
            Err(fail(checkpoint::Error::Failed(format!(
                "{error}, and no earlier checkpoint is sound; restore it, or delete it to start from step 0"
            ))))
        })
    }
}

fn unusable(error: checkpoint::Error) -> Failure {
    Failure::new(reason::CHECKPOINT_FAILED, error.to_string())
}
