//! Whether the pods say that their job has ended.

use shardkeep_pod::reason::NO_GPU;
use shardkeep_pod::{Failure, Outcome};

use super::Observed;
use crate::view::{Exit, PodView, State};

/// `Some(Ok(()))` once the job is complete, and `Some(Err(_))` once a pod has failed it.
pub fn ending(observed: &Observed) -> Option<Result<(), Failure>> {
    let endings = || observed.all().filter_map(outcome).map(|outcome| outcome.failure);
    // A launcher exits 0 only when every rank has finished, so no later loss matters.
    if endings().any(|failure| failure.is_none()) {
        return Some(Ok(()));
    }
    // Another node may have working GPUs.
    endings().flatten().find(|failure| failure.ends_job() && failure.reason != NO_GPU).map(Err)
}

/// What the pod's launcher wrote as it exited.
pub fn outcome(pod: &PodView) -> Option<Outcome> {
    let State::Ended(Exit { code, message, .. }) = &pod.trainer else { return None };
    // Kubelet shares 12 KiB between a pod's containers, and cuts each message to its share. The failure's
    // text comes last, so it can be closed again, short of any escape that the cut split.
    let mended = (0..6).filter_map(|less| message.get(..message.len().checked_sub(less)?));
    let mut readings = [message.clone()].into_iter().chain(mended.map(|head| format!("{head} ...\"}}}}")));
    let outcome: Option<Outcome> = readings.find_map(|json| serde_json::from_str(&json).ok());
    outcome
        .filter(|outcome| outcome.failure.is_none() == (*code == 0))
        .or((*code == 0).then(Outcome::default))
}
