//! Which pods a job should have: replaces those that are lost, and swaps the whole set to suspend or resize.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use shardkeep_crds::{RosterStatus, TrainingJob, TrainingJobStatus};
use shardkeep_pod::reason::{STATE_LOST, STOPPED};
use shardkeep_pod::{Breakdowns, Failure, Loss};

use super::blame::{self, Retry};
use super::ending::outcome;
use super::{Observed, recorded, timers};
use crate::names::QUEUE_LABEL;

const MAX_AVOIDED_NODES: usize = 16;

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
    let is_quiet = !observed.strays.iter().any(|pod| blame::may_be_saving(job, pod, now));
    if is_spent(job, observed, &status.roster, is_quiet) {
        (status.roster.pods, status.roster.is_live) = (vec![next; wanted(job)], false);
        (status.roster.founded, status.roster.has_run) = (next, false);
        (status.roster.image, status.roster.memory_bytes, status.roster.can_hand_over) = (None, 0, None);
        status.roster.queue = job.labels().get(QUEUE_LABEL).cloned();
        return Ok(());
    }

    if status.roster.image.is_none() {
        status.roster.image = observed.pods.first().and_then(|pod| pod.image.clone());
    }

    let mut is_whole = true;
    for index in 0..status.roster.pods.len() {
        let is_enrolled = status.roster.pods[index] <= status.roster.generation;
        let pod = observed.pod(index as u32);
        let gone = || (Loss { what: format!("pod {index} was deleted"), fault: None }, Retry::Always);
        let loss = pod.map_or_else(|| is_enrolled.then(gone), |pod| blame::loss(job, pod, is_enrolled, now));
        let Some((loss, retry)) = loss else { continue };
        // Whether a pod that had notice did hand its state over is for the sidecars to say, if any are left.
        let had_notice = loss.fault.is_none() && pod.is_none_or(|pod| pod.silent_since.is_none());
        let holders = status.roster.pods.iter().filter(|&&made_for| made_for <= status.roster.generation);
        let has_handed_over = had_notice && status.roster.can_hand_over == Some(true) && holders.count() > 1;
        // Pods that go together, as on one node, are one breakdown.
        charge(
            job,
            status,
            &loss,
            retry,
            is_enrolled && !has_handed_over,
            std::mem::replace(&mut is_whole, false),
        )?;
        if status.roster.pods[index] == next - 1 && !status.roster.pods.contains(&next) {
            back_off(status, is_enrolled, now);
        }
        if let Some(pod) = pod.filter(|pod| loss.fault.is_some() && !pod.node_name.is_empty()) {
            let avoided = &mut status.roster.avoided_nodes;
            avoided.retain(|node| *node != pod.node_name);
            avoided.insert(0, pod.node_name.clone());
            avoided.truncate(MAX_AVOIDED_NODES);
        }
        status.roster.pods[index] = next;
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

/// One of the newest pods is lost. Unless the job got further with it, the next waits longer than it did.
fn back_off(status: &mut TrainingJobStatus, was_enrolled: bool, now: Timestamp) {
    let roster = &mut status.roster;
    let is_first = roster.pods.iter().all(|&made_for| made_for == roster.founded);
    let has_helped = was_enrolled && status.step > roster.step;
    roster.retries = if is_first || has_helped { 0 } else { roster.retries.saturating_add(1) };
    roster.retry_time = timers::next_try(roster.retries, now).map(Time);
}

fn charge(
    job: &TrainingJob,
    status: &mut TrainingJobStatus,
    loss @ Loss { what, fault }: &Loss,
    retry: Retry,
    takes_state: bool,
    counts: bool,
) -> Result<(), Failure> {
    let (roster, step) = (&mut status.roster, status.step);
    let is_hopeless = retry == Retry::Never || retry == Retry::OnceStarted && roster.generation == 0;
    if let Some(reason) = fault.filter(|_| is_hopeless) {
        return Err(Failure::new(reason, what));
    }
    if takes_state && step > 0 && job.spec.checkpoint.is_none() && !job.spec.keeps_copies() {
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
