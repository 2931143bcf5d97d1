//! A job's time limits. Each is worked out from times in its status, and so holds across a restart of the operator.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use shardkeep_crds::{Phase, TrainingJob, TrainingJobStatus};
use shardkeep_pod::Failure;
use shardkeep_pod::reason::DEADLINE_EXCEEDED;

use super::reason::START_DEADLINE_EXCEEDED;

/// How long the pods of a finished job have to stop by themselves, and so keep their logs.
const STOP_GRACE_SECONDS: u32 = 15;

/// The limit that has passed, if any.
pub fn overdue(job: &TrainingJob, status: &TrainingJobStatus, now: Timestamp) -> Option<Failure> {
    let has_passed = |deadline: Option<Timestamp>| deadline.is_some_and(|at| at <= now);
    if has_passed(active_deadline(job, status)) {
        return Some(Failure::deadline_exceeded(job.spec.active_deadline_seconds?));
    }
    let (seconds, waiting) = (job.spec.start_deadline_seconds?, status.condition("Running")?);
    let message =
        format!("the trainers did not start in {seconds} s; {}: {}", waiting.reason, waiting.message);
    has_passed(start_deadline(job, status)).then(|| Failure::new(START_DEADLINE_EXCEEDED, message))
}

/// When a finished job is deleted.
pub fn expiry(job: &TrainingJob, status: &TrainingJobStatus) -> Option<Timestamp> {
    after(status.completion_time.as_ref()?.0, job.spec.ttl_seconds_after_finished?)
}

/// When a finished job's pods are deleted, if they still run. Pods know nothing of a deadline, so they get no grace.
pub fn end_of_grace(status: &TrainingJobStatus) -> Option<Timestamp> {
    let is_late = status
        .condition("Failed")
        .is_some_and(|end| [DEADLINE_EXCEEDED, START_DEADLINE_EXCEEDED].contains(&&*end.reason));
    after(status.completion_time.as_ref()?.0, if is_late { 0 } else { STOP_GRACE_SECONDS })
}

/// When a replacement is made, after so many in a row were lost: at once, then after 5 s, doubling to 320 s.
pub fn next_try(retries: u32, now: Timestamp) -> Option<Timestamp> {
    after(now, 5 << retries.checked_sub(1)?.min(6))
}

pub fn all(job: &TrainingJob, status: &TrainingJobStatus) -> [Option<Timestamp>; 3] {
    match status.phase.is_finished() {
        true => [expiry(job, status), end_of_grace(status), None],
        false => [
            active_deadline(job, status),
            start_deadline(job, status),
            status.roster.retry_time.as_ref().map(|at| at.0),
        ],
    }
}

fn active_deadline(job: &TrainingJob, status: &TrainingJobStatus) -> Option<Timestamp> {
    after(status.start_time.as_ref()?.0, job.spec.active_deadline_seconds?)
}

/// It spares a set of pods that has trained: failing the job would lose what they hold.
fn start_deadline(job: &TrainingJob, status: &TrainingJobStatus) -> Option<Timestamp> {
    let is_starting = status.phase == Phase::Pending && !status.roster.has_run;
    let since = status.condition("Running").filter(|_| is_starting)?.last_transition_time.0;
    after(since.max(status.start_time.as_ref()?.0), job.spec.start_deadline_seconds?)
}

pub(super) fn after(time: Timestamp, seconds: u32) -> Option<Timestamp> {
    time.checked_add(SignedDuration::from_secs(seconds.into())).ok()
}
