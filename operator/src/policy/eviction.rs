//! Whether the cluster may take one of a job's pods away, as a drain or an autoscaler does.

use shardkeep_crds::{Role, TrainingJob, TrainingJobStatus};
use shardkeep_pod::reason::CHECKPOINT_FAILED;

use super::reason::{RECOVERABLE, RECOVERING, WOULD_LOSE_STATE};
use crate::view::Cause;

/// The type of the condition that says so.
pub const EVICTABLE: &str = "Evictable";

/// Whether one pod may go now, and why.
pub fn verdict(job: &TrainingJob, status: &TrainingJobStatus) -> (bool, Cause) {
    let roster = &status.roster;
    if !roster.is_live {
        return (true, Cause::new(RECOVERABLE, "the pods hold no state"));
    }
    let spans = |role| job.spec.settings().is_ok_and(|settings| settings.spans_pods(role));
    let has_copies = spans(Role::Replicate) || job.spec.recovery.peer_copies > 0 && spans(Role::Shard);
    let is_store_down = status.condition("Checkpointed").is_some_and(|last| last.reason == CHECKPOINT_FAILED);
    let fix = match (&job.spec.checkpoint, roster.can_hand_over) {
        (_, None | Some(true)) if has_copies => None,
        (Some(_), _) if is_store_down => Some("checkpoints fail: see the Checkpointed condition"),
        (Some(_), Some(false)) => Some("the pods have yet to test the new checkpoint.uri"),
        (Some(_), _) => None,
        _ if !spans(Role::Shard) => Some("no other pod can take over a pod's state: set checkpoint"),
        (_, Some(false)) => {
            Some("the pods have no room for each other's state: set checkpoint, or give them more memory")
        }
        // An earlier release never says.
        (_, None) if status.step > 0 => {
            Some("nothing else has a pod's state: set checkpoint or recovery.peerCopies")
        }
        _ => None,
    };
    if let Some(fix) = fix {
        return (false, Cause::new(WOULD_LOSE_STATE, format!("evictions are refused, because {fix}")));
    }
    // A new pod is ready before it has its state, which only a further step proves.
    let is_filling = status.step > 0 && status.step <= roster.step && roster.generation != roster.founded;
    match is_filling || roster.pods.iter().any(|&made_for| made_for > roster.generation) {
        true => {
            (false, Cause::new(RECOVERING, "evictions wait until the job has taken a step with its new pod"))
        }
        false => (true, Cause::new(RECOVERABLE, "one pod at a time may be evicted")),
    }
}

/// How many of the job's pods its disruption budget keeps.
pub fn min_available(status: &TrainingJobStatus) -> u32 {
    let may_go = status.condition(EVICTABLE).is_some_and(|condition| condition.status == "True");
    if status.roster.is_live { (status.roster.pods.len() as u32).saturating_sub(may_go.into()) } else { 0 }
}
