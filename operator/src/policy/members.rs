//! Which pods a job should have: replaces those that are lost, and swaps the whole set to suspend or resize.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use shardkeep_crds::{RosterStatus, TrainingJob, TrainingJobStatus};
use shardkeep_pod::reason::{
    INTERRUPTED, POD_FAILURE_POLICY, RUNTIME_FAILED, STATE_LOST, STOPPED, TRAINER_FAILED,
};
use shardkeep_pod::{Breakdowns, Failure, Loss};

use super::ending::outcome;
use super::reason::POD_FAILED;
use super::{Observed, recorded, timers};
use crate::view::{Cause, Exit, PodView, State};

/// How long after its grace period a deleted pod may still be stopping, before its node is taken for dead.
const DELETION_SLACK: SignedDuration = SignedDuration::from_secs(30);

/// How many pods the spec asks for.
pub fn wanted(job: &TrainingJob) -> usize {
    if job.spec.suspend { 0 } else { job.spec.replicas as usize }
}

/// Whether the pods are to write a checkpoint and end.
pub fn is_stopping(job: &TrainingJob) -> bool {
    let roster = recorded(job).roster;
    roster.has_run && roster.pods.len() != wanted(job) && job.spec.checkpoint.is_some()
}

/// Takes `status.roster` one move further, or fails the job.
pub fn advance(
    job: &TrainingJob,
    observed: &Observed,
    status: &mut TrainingJobStatus,
    now: Timestamp,
) -> Result<(), Failure> {
    let next = status
        .roster
        .pods
        .iter()
        .copied()
        .fold(status.roster.generation.max(status.roster.founded), u64::max)
        + 1;
    let is_quiet = !observed.strays.iter().any(|pod| may_be_saving(job, pod, now));
    if is_spent(job, observed, &status.roster, is_quiet) {
        (status.roster.pods, status.roster.is_live) = (vec![next; wanted(job)], false);
        (status.roster.founded, status.roster.has_run) = (next, false);
        return Ok(());
    }

    let mut is_whole = true;
    for index in 0..status.roster.pods.len() {
        let is_enrolled = status.roster.pods[index] <= status.roster.generation;
        let loss = match observed.pod(index as u32) {
            Some(pod) => loss(job, pod, is_enrolled, now),
            None => is_enrolled.then(|| Loss { what: format!("pod {index} was deleted"), fault: None }),
        };
        if let Some(loss) = loss {
            // Pods that go together, as on one node, are one breakdown.
            charge(job, status, &loss, std::mem::replace(&mut is_whole, false))?;
            status.roster.pods[index] = next;
        }
    }

    let roster = &mut status.roster;
    let has_newcomers = roster.pods.iter().any(|&made_for| made_for > roster.generation);
    if is_whole && has_newcomers && is_quiet && observed.sidecar_ips(roster.pods.len()).is_some() {
        status.restarts = status.restarts.saturating_add(roster.is_live.into());
        (roster.generation, roster.is_live) = (next - 1, true);
        (roster.step, roster.restarts, roster.checkpoint) =
            (status.step, status.restarts, status.checkpoint.clone());
    }
    Ok(())
}

/// Whether this set of pods can go, with nothing lost that is not lost already.
fn is_spent(job: &TrainingJob, observed: &Observed, roster: &RosterStatus, is_quiet: bool) -> bool {
    let has_stopped =
        |pod| outcome(pod).and_then(|outcome| outcome.failure).is_some_and(|end| end.reason == STOPPED);
    if observed.pods.iter().any(has_stopped) {
        return !observed.first_is_running();
    }
    let lost = roster.pods.iter().filter(|&&made_for| made_for > roster.generation).count();
    let has_lost_state = lost >= if job.spec.keeps_copies() { roster.pods.len() } else { 1 };
    roster.pods.len() != wanted(job) && (!roster.has_run || is_stopping(job) && has_lost_state && is_quiet)
}

fn charge(
    job: &TrainingJob,
    status: &mut TrainingJobStatus,
    loss @ Loss { what, fault }: &Loss,
    counts: bool,
) -> Result<(), Failure> {
    let (roster, step) = (&mut status.roster, status.step);
    if let Some(reason) = fault.filter(|&reason| roster.generation == 0 || reason == POD_FAILURE_POLICY) {
        return Err(Failure::new(reason, what));
    }
    if step > 0 && job.spec.checkpoint.is_none() && !job.spec.keeps_copies() {
        let fix = "set recovery.peerCopies or checkpoint to outlive a lost pod";
        return Err(Failure::new(STATE_LOST, format!("a share of the model is gone ({fix}): {what}")));
    }
    if counts {
        let mut breakdowns = Breakdowns { step: roster.breakdown_step, count: roster.breakdowns };
        breakdowns.charge(loss, step, job.spec.recovery.max_restarts)?;
        (roster.breakdown_step, roster.breakdowns) = (breakdowns.step, breakdowns.count);
    }
    if roster.is_live {
        status.last_restart = Some(what.clone());
    }
    Ok(())
}

fn loss(job: &TrainingJob, pod: &PodView, is_enrolled: bool, now: Timestamp) -> Option<Loss> {
    let (name, ended) = (&pod.name, outcome(pod).and_then(|outcome| outcome.failure));
    let (what, fault) = match (&pod.breakdown, &pod.sidecar, &pod.trainer) {
        _ if pod.deleted.is_some() => (format!("pod {name} was deleted or evicted"), None),
        _ if node_deadline(job, pod).is_some_and(|at| at <= now) => {
            (format!("the node of pod {name} is dead"), None)
        }
        _ if ended.as_ref().is_some_and(|ended| ended.reason == STOPPED) => return None,
        // One that never ran would be turned away again and again.
        (Some(Cause { reason, message }), ..) => {
            (format!("pod {name} failed ({reason}): {message}"), (!is_enrolled).then_some(POD_FAILED))
        }
        (_, _, State::Ended(exit)) if outcome(pod).is_none() => {
            let fix = memory_fix(exit, "its resources.limits.memory");
            let reason = if job.spec.is_fatal(exit.code) { POD_FAILURE_POLICY } else { TRAINER_FAILED };
            (format!("the trainer container of pod {name} {exit}{fix}"), Some(reason))
        }
        _ if ended.as_ref().is_some_and(|ended| ended.reason == INTERRUPTED) => {
            return Some(Loss::of(name, &ended?));
        }
        (_, State::Ended(exit), _) if exit.code != 0 || !is_enrolled => {
            let fix = memory_fix(exit, "spec.runtime.resources.limits.memory");
            (format!("the sidecar of pod {name} {exit}{fix}"), Some(RUNTIME_FAILED))
        }
        _ => return Some(Loss::of(name, &ended?)),
    };
    Some(Loss { what, fault })
}

/// A pod that is told to stop writes a checkpoint with the others, which a new roster would cut short.
fn may_be_saving(job: &TrainingJob, pod: &PodView, now: Timestamp) -> bool {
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
