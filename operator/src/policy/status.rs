//! What to tell the user.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use shardkeep_crds::{Condition, Phase, RosterStatus, TrainingJob, TrainingJobStatus};
use shardkeep_pod::reason::CHECKPOINT_FAILED;
use shardkeep_pod::{Failure, MAX_METRIC_NAME_BYTES, MAX_METRICS, Progress, shorten};

use super::reason::{
    BLOCKED, FINISHED, INVALID_TEMPLATE, PASSED_OVER, RECOVERING, RESTARTED, RESUMED, SAVED, STARTING,
    STOPPING, SUSPENDED, TRAINING,
};
use super::{Observed, ending, eviction, members, recorded, timers};
use crate::view::{Cause, PodView, State};

const MAX_MESSAGE_BYTES: usize = 4096;
const MAX_PLAN_BYTES: usize = 320;
const MEMORY_UNIT_BYTES: u64 = 64 << 20;
const MAX_NAME_BYTES: usize = 128;
const MAX_METRIC_VALUE_BYTES: usize = 32;

/// What the shell learnt in this pass, beyond what it watches.
#[derive(Clone, Debug, Default)]
pub struct Reports {
    /// Why an action failed.
    pub refusal: Option<Cause>,
    /// The latest answer of pod 0's sidecar.
    pub progress: Option<Progress>,
    /// The latest warning about a pod that is [stalled](Observed::stalled).
    pub warning: Option<Cause>,
}

/// The job's status. It equals the recorded one unless something has changed.
pub fn status(
    job: &TrainingJob,
    observed: &Observed,
    reports: &Reports,
    now: Timestamp,
) -> TrainingJobStatus {
    let mut status = recorded(job);
    if status.phase.is_finished() {
        return status;
    }
    status.observed_generation = job.metadata.generation.unwrap_or_default();
    // Pod 0 has the metrics and the checkpoint. Its last words are newer than any poll.
    // Another's count only if they are further.
    let last_words = |pod| ending::outcome(pod).map(|outcome| outcome.progress);
    if let Some(progress) = observed.pod(0).and_then(last_words).or(reports.progress.clone()) {
        advance(&mut status, &progress, now);
    }
    let rated =
        observed.all().filter_map(|pod| last_words(pod).map(|said| ((said.step, pod.index == 0), said)));
    let further = rated.filter(|(rating, _)| *rating > (status.step, false));
    if let Some((_, progress)) = further.max_by_key(|(rating, _)| *rating) {
        advance(&mut status, &progress, now);
    }
    let ending = match (ending::ending(observed), &reports.refusal) {
        (Some(Ok(())), _) if observed.first_is_running() => timers::overdue(job, &status, now).map(Err),
        (Some(ending), _) => Some(ending),
        // Once the template has made pods, it is a policy that refuses, and that may be lifted.
        (None, Some(refusal)) if refusal.reason == INVALID_TEMPLATE && status.roster.generation == 0 => {
            Some(Err(Failure::new(&refusal.reason, &refusal.message)))
        }
        (None, _) => timers::overdue(job, &status, now)
            .or_else(|| members::advance(job, observed, &mut status, now).err())
            .map(Err),
    };
    status.last_restart = status.last_restart.take().map(|why| shorten(&why, MAX_MESSAGE_BYTES));
    if let Some(ending) = ending {
        let (phase, type_, cause) = match ending {
            Ok(()) => (Phase::Complete, "Complete", Cause::new(FINISHED, "every rank finished")),
            Err(failure) => (Phase::Failed, "Failed", Cause::new(&failure.reason, failure.message)),
        };
        (status.phase, status.ready_pods, status.roster) =
            (phase, 0, RosterStatus { is_live: false, ..recorded(job).roster });
        status.completion_time = Some(Time(now));
        status.conditions.retain(|condition| condition.type_ != eviction::EVICTABLE);
        set(&mut status, type_, true, &cause, now);
        set(&mut status, "Running", false, &Cause::new(&cause.reason, "the job has ended"), now);
        return status;
    }
    let (phase, mut cause) = phase(job, observed, &status, reports);
    if let Some(Cause { message, .. }) = &reports.refusal {
        cause = Cause::new(BLOCKED, message);
    }
    status.phase = phase;
    status.roster.has_run |= phase == Phase::Running;
    // As in a Job, the time limits do not run in a queue.
    let is_queued = !status.roster.has_run && observed.pods.iter().any(PodView::is_gated);
    status.start_time =
        (!status.roster.pods.is_empty() && !is_queued).then(|| status.start_time.take().unwrap_or(Time(now)));
    status.ready_pods = observed.pods.iter().map(|pod| u32::from(pod.ready && pod.deleted.is_none())).sum();
    set(&mut status, "Running", phase == Phase::Running, &cause, now);
    let (may_go, why) = eviction::verdict(job, &status);
    set(&mut status, eviction::EVICTABLE, may_go, &why, now);
    if phase == Phase::Suspended {
        set(&mut status, "Suspended", true, &cause, now);
    } else if status.condition("Suspended").is_some() {
        set(&mut status, "Suspended", false, &Cause::new(RESUMED, "spec.suspend is false"), now);
    }
    status
}

/// What deserves an event, each with whether it is bad news.
pub fn announcements(old: &TrainingJobStatus, new: &TrainingJobStatus) -> Vec<(Cause, bool)> {
    let cause = |condition: &Condition| Cause::new(&condition.reason, &condition.message);
    let headline = |status: &TrainingJobStatus| {
        ["Failed", "Complete", "Running"].into_iter().find_map(|type_| status.condition(type_)).cloned()
    };
    let is_news = |now: &Condition| {
        headline(old).is_none_or(|before| before.reason != now.reason || old.phase != new.phase)
    };
    let is_good = |reason: &str| [STARTING, TRAINING, STOPPING, SUSPENDED, FINISHED].contains(&reason);
    let phase = headline(new).filter(is_news).map(|now| (cause(&now), !is_good(&now.reason)));

    let is_trouble = |now: &&Condition| {
        now.reason != SAVED && old.condition(&now.type_).is_none_or(|before| before.reason != now.reason)
    };
    let checkpoint = new.condition("Checkpointed").filter(is_trouble).map(|now| (cause(now), true));
    let restart = new.last_restart.as_ref().filter(|_| new.restarts > old.restarts);
    phase.into_iter().chain(checkpoint).chain(restart.map(|why| (Cause::new(RESTARTED, why), true))).collect()
}

/// That of a job that has not ended.
fn phase(
    job: &TrainingJob,
    observed: &Observed,
    status: &TrainingJobStatus,
    reports: &Reports,
) -> (Phase, Cause) {
    let (roster, pods) = (&status.roster, &observed.pods);
    if roster.pods.is_empty() {
        return match observed.all().filter(|pod| !pod.stopped && pod.grace_seconds != Some(0)).count() {
            0 => (Phase::Suspended, Cause::new(SUSPENDED, format!("the job waits at step {}", status.step))),
            left => (Phase::Pending, Cause::new(STOPPING, format!("{left} pods have yet to stop"))),
        };
    }
    let started = pods.iter().filter(|pod| {
        pod.trainer != State::Waiting && roster.pods.get(pod.index as usize) == Some(&pod.made_for)
    });
    let (started, replicas) = (started.count(), roster.pods.len());
    let count = format!("{started} of {replicas} trainers have started");
    if started == replicas && pods.iter().all(|pod| pod.roster.is_some()) {
        let waiting = reports.progress.as_ref().and_then(|progress| progress.waiting.as_ref());
        let cause = match members::is_stopping(job) {
            true => Cause::new(STOPPING, "the pods stop once they have written a checkpoint"),
            false => Cause::new(TRAINING, waiting.map_or(count, |what| format!("pod 0 is waiting: {what}"))),
        };
        return (Phase::Running, cause);
    }
    let obstacle = pods.iter().find_map(|pod| {
        let Cause { reason, message } = pod.obstacle.as_ref()?;
        Some(Cause::new(reason, format!("pod {}: {message}", pod.name)))
    });
    let held = roster.retry_time.as_ref().filter(|_| pods.len() < replicas);
    let count = match held {
        Some(Time(at)) => format!("{count}; replacements keep being lost, and the next is due at {at:.0}"),
        None => count,
    };
    let is_replacing = roster.is_live && roster.pods.iter().any(|&made_for| made_for != roster.generation);
    let otherwise = match status.last_restart.as_ref().filter(|_| is_replacing) {
        Some(why) => Cause::new(RECOVERING, format!("{count}; {why}")),
        None => Cause::new(STARTING, count),
    };
    (Phase::Pending, obstacle.or(reports.warning.clone()).unwrap_or(otherwise))
}

/// Only a restart takes the step back, when it resumes from a checkpoint.
fn advance(status: &mut TrainingJobStatus, progress: &Progress, now: Timestamp) {
    let is_current = progress.generation > 0 && progress.generation >= status.roster.generation;
    let has_restarted = progress.restarts > status.restarts || status.step == status.roster.step;
    if !is_current || progress.step < status.step && !has_restarted {
        return;
    }
    if progress.restarts > status.restarts {
        (status.restarts, status.last_restart) =
            (progress.restarts, progress.last_restart.clone().or(status.last_restart.take()));
    }
    (status.step, status.skipped_steps) = (progress.step, progress.skipped_steps);
    status.millionths_done = progress.millionths_done.or(status.millionths_done);
    status.roster.can_hand_over = progress.can_hand_over.or(status.roster.can_hand_over);
    // Rounded, so that a small change is no write.
    status.roster.memory_bytes =
        status.roster.memory_bytes.max(progress.host_bytes / MEMORY_UNIT_BYTES * MEMORY_UNIT_BYTES);
    if !progress.metrics.is_empty() {
        status.metrics = (progress.metrics.iter().take(MAX_METRICS))
            .map(|(name, value)| {
                (shorten(name, MAX_METRIC_NAME_BYTES), shorten(value, MAX_METRIC_VALUE_BYTES))
            })
            .collect();
    }
    status.checkpoint =
        progress.checkpoint.as_ref().map(|name| shorten(name, MAX_NAME_BYTES)).or(status.checkpoint.take());
    status.plan = progress.plan.as_ref().map(|plan| shorten(plan, MAX_PLAN_BYTES)).or(status.plan.take());
    status.bandwidth =
        progress.bandwidth.as_ref().map(|text| shorten(text, MAX_NAME_BYTES)).or(status.bandwidth.take());
    let cause = match (&progress.checkpoint_error, &progress.passed_over, &progress.checkpoint) {
        (Some(error), ..) => Cause::new(CHECKPOINT_FAILED, error),
        (None, Some(damage), _) => Cause::new(PASSED_OVER, damage),
        (None, None, Some(name)) => Cause::new(SAVED, format!("the last checkpoint is {name}")),
        // A store that failed its test has been mended.
        (None, None, None) => return status.conditions.retain(|old| old.reason != CHECKPOINT_FAILED),
    };
    set(
        status,
        "Checkpointed",
        progress.checkpoint_error.is_none() && progress.checkpoint.is_some(),
        &cause,
        now,
    );
}

fn set(status: &mut TrainingJobStatus, type_: &str, holds: bool, cause: &Cause, now: Timestamp) {
    let mut condition = Condition {
        type_: type_.to_owned(),
        status: if holds { "True" } else { "False" }.to_owned(),
        reason: cause.reason.chars().filter(char::is_ascii_alphanumeric).take(64).collect(),
        message: shorten(&cause.message, MAX_MESSAGE_BYTES),
        last_transition_time: Time(now),
    };
    match status.conditions.iter_mut().find(|old| old.type_ == type_) {
        Some(old) => {
            if old.status == condition.status {
                condition.last_transition_time = old.last_transition_time.clone();
            }
            *old = condition;
        }
        None => status.conditions.push(condition),
    }
}
