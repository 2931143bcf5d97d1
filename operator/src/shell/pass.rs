//! One look at one job: act on what is recorded, and then record what is new.

use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::jiff::Timestamp;
use kube::runtime::controller::Action;
use kube::runtime::events::{Event, EventType};
use kube::{Api, Resource, ResourceExt};
use shardkeep_crds::{TrainingJob, TrainingJobStatus};
use shardkeep_pod::shorten;

use super::apply;
use super::context::Context;
use super::polls::{self, POLL_PERIOD};
use crate::policy::{self, Observed, Reports};
use crate::view::Cause;

pub const RETRY: Duration = Duration::from_secs(5);
/// The API server's limit.
const MAX_EVENT_BYTES: usize = 1024;

/// Its errors are those of writing the status. All others are for the status to tell.
pub(super) async fn reconcile(job: &TrainingJob, context: &Context) -> kube::Result<Action> {
    let (uid, old) = (job.uid().unwrap_or_default(), policy::recorded(job));
    let mut pods = context.pods.of(job);
    let has_silent = context.last_answers.ask(&uid, &mut pods).await;
    let observed = Observed::new(job, pods, context.others.iter().flat_map(|cache| cache.of(job)).collect());

    let actions = policy::actions(job, &observed, context.status_readers.is_some(), Timestamp::now());
    let refusal = apply::apply_all(job, &actions, context).await.err();
    let polled = observed.sidecar_ip(0).filter(|_| !old.phase.is_finished());
    let stalled = observed.stalled().filter(|_| !old.phase.is_finished());
    let mut reports = Reports { refusal, ..Reports::default() };
    if let Some(ip) = polled {
        reports.progress = context.progress.get(&uid, polls::progress(ip, &uid)).await;
    }
    if let Some(pod) = stalled {
        reports.warning = context.warnings.get(&uid, polls::warning(&context.client, job, &pod.name)).await;
    }
    let status = policy::status(job, &observed, &reports, Timestamp::now());

    let timers: [Option<Duration>; 3] = [
        reports.refusal.map(|_| RETRY),
        (polled.is_some() || stalled.is_some() || has_silent).then_some(POLL_PERIOD),
        policy::look_again(job, &status, &observed, Timestamp::now()),
    ];
    if status != old && write_status(job, &status, context).await? {
        for (cause, is_bad) in policy::announcements(&old, &status) {
            announce(&job.object_ref(&()), cause, is_bad, context).await;
        }
    }
    Ok(timers.into_iter().flatten().min().map_or_else(Action::await_change, Action::requeue))
}

/// `false` if our copy of the job was stale. The newer one is on its way, and brings another pass.
async fn write_status(
    job: &TrainingJob,
    status: &TrainingJobStatus,
    context: &Context,
) -> kube::Result<bool> {
    context.metrics.count_write("WriteStatus");
    let jobs = Api::namespaced(context.client.clone(), &job.namespace().unwrap_or_default());
    let updated = TrainingJob { status: Some(status.clone()), ..job.clone() };
    match jobs.replace_status(&job.name_any(), &Default::default(), &updated).await {
        Err(kube::Error::Api(answer)) if answer.is_conflict() || answer.is_not_found() => Ok(false),
        result => result.map(|_| true),
    }
}

pub(super) async fn announce(job: &ObjectReference, cause: Cause, is_bad: bool, context: &Context) {
    tracing::info!(namespace = job.namespace, job = job.name, reason = cause.reason, "the job has news");
    let event = Event {
        type_: if is_bad { EventType::Warning } else { EventType::Normal },
        reason: cause.reason,
        note: Some(shorten(&cause.message, MAX_EVENT_BYTES)),
        action: "Reconcile".to_owned(),
        secondary: None,
    };
    if let Err(error) = context.recorder.publish(&event, job).await {
        tracing::warn!(namespace = job.namespace, job = job.name, "cannot record an event: {error}");
    }
}
