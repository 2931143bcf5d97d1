//! Whether a pod is lost, and whose fault that is.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use shardkeep_crds::TrainingJob;
use shardkeep_pod::Loss;
use shardkeep_pod::reason::{
    INTERRUPTED, NO_GPU, POD_FAILURE_POLICY, RUNTIME_FAILED, STOPPED, TRAINER_FAILED,
};

use super::ending::outcome;
use super::reason::POD_FAILED;
use super::timers;
use crate::view::{Cause, Exit, PodView, State, UNEXPLAINED};

/// How long after its grace period a deleted pod may still be stopping, before its node is taken for dead.
const DELETION_SLACK: SignedDuration = SignedDuration::from_secs(30);

/// Whether another pod might do better than one that has broken down.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Retry {
    /// The fault lies with the node or the cluster.
    Always,
    /// Only if the job has shown that it can start.
    OnceStarted,
    Never,
}

/// `is_enrolled` says whether a roster has listed the pod.
pub fn loss(job: &TrainingJob, pod: &PodView, is_enrolled: bool, now: Timestamp) -> Option<(Loss, Retry)> {
    let (name, ended) = (&pod.name, outcome(pod).and_then(|outcome| outcome.failure));
    let has_ended_with = |reason| ended.as_ref().is_some_and(|ended| ended.reason == reason);
    let free = |what| Some((Loss { what, fault: None }, Retry::Always));
    let fault = |what, reason, retry| Some((Loss { what, fault: Some(reason) }, retry));
    let is_down =
        pod.stopped || [&pod.trainer, &pod.sidecar].iter().any(|one| matches!(one, State::Ended(_)));
    match (&pod.breakdown, &pod.sidecar, &pod.trainer) {
        _ if pod.deleted.is_some() => free(format!("pod {name} was deleted or evicted")),
        _ if node_deadline(job, pod).is_some_and(|at| at <= now) => {
            free(format!("the node of pod {name} is dead"))
        }
        _ if has_ended_with(STOPPED) => None,
        // The condition alone is only a notice, and may be taken back.
        _ if let Some(Cause { reason, message }) = pod.disruption.as_ref().filter(|_| is_down) => {
            free(format!("pod {name} was taken away ({reason}): {message}"))
        }
        (Some(Cause { reason, message }), ..) => {
            let what = format!("pod {name} failed ({reason}): {message}");
            match reason.as_str() {
                // Kueue fails the pods that it takes back before they have started, and gives no reason.
                "NodeShutdown" | "Terminated" | UNEXPLAINED => free(what),
                _ if message.starts_with("Pod was rejected") => fault(what, POD_FAILED, Retry::Always),
                // With no disruption, it has passed a limit of its own, as any replacement would.
                "Evicted" => fault(what, POD_FAILED, Retry::Never),
                _ => fault(what, POD_FAILED, Retry::OnceStarted),
            }
        }
        (_, _, State::Ended(exit)) if outcome(pod).is_none() => {
            let fix = memory_fix(exit, "its resources.limits.memory");
            let what = format!("the trainer container of pod {name} {exit}{fix}");
            match job.spec.is_fatal(exit.code) {
                true => fault(what, POD_FAILURE_POLICY, Retry::Never),
                false => fault(what, TRAINER_FAILED, Retry::OnceStarted),
            }
        }
        _ if has_ended_with(NO_GPU) => {
            fault(format!("pod {name} on {}: {}", pod.node_name, ended?.message), NO_GPU, Retry::Always)
        }
        (_, State::Ended(exit), _) if (exit.code != 0 || !is_enrolled) && !has_ended_with(INTERRUPTED) => {
            let fix = memory_fix(exit, "spec.runtime.resources.limits.memory");
            fault(format!("the sidecar of pod {name} {exit}{fix}"), RUNTIME_FAILED, Retry::OnceStarted)
        }
        _ => Some((Loss::of(name, &ended?), Retry::OnceStarted)),
    }
}

/// A pod that is told to stop writes a checkpoint with the others, which a new roster would cut short.
pub fn may_be_saving(job: &TrainingJob, pod: &PodView, now: Timestamp) -> bool {
    pod.sidecar == State::Running && outcome(pod).is_none() && deadline(job, pod).is_none_or(|at| now < at)
}

/// When a pod is given up, if its node has stopped answering or has not confirmed its end.
pub fn deadline(job: &TrainingJob, pod: &PodView) -> Option<Timestamp> {
    let overdue = pod.deleted.and_then(|at| at.checked_add(DELETION_SLACK).ok());
    node_deadline(job, pod).into_iter().chain(overdue).min()
}

fn node_deadline(job: &TrainingJob, pod: &PodView) -> Option<Timestamp> {
    timers::after(pod.silent_since?, job.spec.recovery.node_timeout_seconds)
}

fn memory_fix(exit: &Exit, field: &str) -> String {
    if exit.reason == "OOMKilled" { format!("\nIt ran out of memory: raise {field}.") } else { String::new() }
}
