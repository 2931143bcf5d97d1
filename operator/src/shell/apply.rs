//! Carries out actions.

use std::sync::atomic::Ordering;

use k8s_openapi::api::core::v1::{ConfigMap, Pod, Service};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::core::{NamespaceResourceScope, Request};
use kube::runtime::reflector::ObjectRef;
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use shardkeep_crds::TrainingJob;

use super::cache::Watched;
use super::context::Context;
use crate::names::{OPERATOR, RETRIABLE_ANNOTATION, ROSTER_ANNOTATION, SHORT_GRACE_SECONDS, SIDECAR};
use crate::objects;
use crate::policy::reason::{BLOCKED, INVALID_TEMPLATE};
use crate::policy::{self, Action};
use crate::view::{Cause, PodView};

const KUEUE_FINALIZER: &str = "kueue.x-k8s.io/managed";

const PODS: (&str, &str) = ("api/v1", "pods");
const SECRETS: (&str, &str) = ("api/v1", "secrets");
const SERVICES: (&str, &str) = ("api/v1", "services");
const NETWORK_POLICIES: (&str, &str) = ("apis/networking.k8s.io/v1", "networkpolicies");
const CLAIM_TEMPLATES: (&str, &str) = ("apis/resource.k8s.io/v1", "resourceclaimtemplates");

/// Stops at the first required action that fails, and says why in the user's terms.
pub(super) async fn apply_all(job: &TrainingJob, actions: &[Action], context: &Context) -> Result<(), Cause> {
    let mut result = Ok(());
    for action in actions {
        context.metrics.count_write(action.into());
        if let Err(cause) = apply(job, action, context).await {
            tracing::warn!(namespace = job.namespace(), job = job.name_any(), "{}", cause.message);
            result = Err(cause);
            if action.is_required(job) {
                break;
            }
        }
    }
    result
}

async fn apply(job: &TrainingJob, action: &Action, context: &Context) -> Result<(), Cause> {
    let client = &context.client;
    match action {
        Action::CreateService => create_service(job, client).await,
        Action::CreateSecret => {
            let secret = objects::secret(job, &context.key);
            create(job, client, SECRETS, &secret).await.map(drop).map_err(blocked("create the Secret"))
        }
        Action::CreateClaimTemplate => {
            let created =
                create(job, client, CLAIM_TEMPLATES, &objects::claim_template(job).unwrap_or_default()).await;
            created
                .map(drop)
                .map_err(blocked("create the ResourceClaimTemplate, which needs Kubernetes 1.34"))
        }
        Action::CreateNetworkPolicy => {
            let policy =
                objects::network_policy(job, context.status_readers.as_ref().unwrap_or(&Value::Null));
            create(job, client, NETWORK_POLICIES, &policy)
                .await
                .map(drop)
                .map_err(blocked("create the NetworkPolicy"))
        }
        Action::CreateGroup => {
            let group = objects::pod_group(job, &policy::recorded(job).roster).unwrap_or_default();
            let api = format!("apis/{}", objects::group_api(job).unwrap_or_default());
            let created = create(job, client, (&api, "podgroups"), &group).await;
            created.map(drop).map_err(blocked("create the PodGroup, which needs gang.system to be installed"))
        }
        Action::WriteDisruptionBudget { min_available } => {
            let (name, patch) =
                (objects::shared_name(job), Patch::Apply(objects::disruption_budget(job, *min_available)));
            let written = api::<PodDisruptionBudget>(job, client)
                .patch(&name, &PatchParams::apply(OPERATOR).force(), &patch)
                .await;
            written.map(drop).map_err(blocked("write the PodDisruptionBudget"))
        }
        Action::RequestMemory { pod, bytes } => {
            let sidecar =
                json!({"name": SIDECAR, "resources": {"requests": {"memory": format!("{}Mi", bytes >> 20)}}});
            let patch = Patch::Strategic(json!({"spec": {"initContainers": [sidecar]}}));
            let patched =
                api::<Pod>(job, client).patch_subresource("resize", pod, &Default::default(), &patch).await;
            unless_gone(patched).map_err(blocked("raise a sidecar's memory request to what it holds"))
        }
        Action::EndGroup { group, pod } => {
            end_group(job, group, pod, client).await.map_err(blocked("end the gang"))
        }
        Action::DeleteJob => {
            // Its time to live may just have been raised.
            let preconditions =
                Some(Preconditions { resource_version: job.resource_version(), uid: job.uid() });
            let params = DeleteParams { preconditions, ..DeleteParams::background() };
            unless_gone(api::<TrainingJob>(job, client).delete(&job.name_any(), &params).await)
                .map_err(blocked("delete the job"))
        }
        Action::CreatePod { index, generation } => {
            match create_pod(job, *index, *generation, context).await {
                Err(refusal) if refusal.message.contains("must specify") => {
                    match objects::with_trainers_limits(job) {
                        Some(limited) => create_pod(&limited, *index, *generation, context).await,
                        None => Err(refusal),
                    }
                }
                created => created,
            }
        }
        Action::WriteRoster(roster) => {
            let (name, patch) = (objects::shared_name(job), Patch::Apply(objects::config_map(job, roster)));
            let written =
                api::<ConfigMap>(job, client).patch(&name, &PatchParams::apply(OPERATOR), &patch).await;
            written.map(drop).map_err(blocked("write the roster"))
        }
        Action::AnnounceRoster { pod, digest } => {
            let patch = Patch::Merge(json!({"metadata": {"annotations": {ROSTER_ANNOTATION: digest}}}));
            let patched = api::<Pod>(job, client).patch_metadata(pod, &Default::default(), &patch).await;
            unless_gone(patched).map_err(blocked("annotate a pod"))
        }
        Action::DeletePod { pod, force } => {
            context.logs.before_deleting(job, pod).await;
            if *force && objects::gang(job).is_some() {
                // Kueue would hold on to a dead node's pod, and turn its replacement away.
                let patch = json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [KUEUE_FINALIZER]}});
                let patched = api::<Pod>(job, client)
                    .patch_metadata(pod, &Default::default(), &Patch::Strategic(patch))
                    .await;
                unless_gone(patched).map_err(blocked("release a pod from Kueue"))?;
            }
            let short = objects::has_long_grace(job).then_some(SHORT_GRACE_SECONDS);
            let params =
                DeleteParams { grace_period_seconds: force.then_some(0).or(short), ..Default::default() };
            let deleted = api::<Pod>(job, client).delete(pod, &params).await;
            unless_gone(deleted).map_err(blocked("delete a pod"))
        }
    }
}

/// Kueue would keep a deleted job's pods, and their quota, for replacements that never come. And a container
/// that ignores SIGTERM would stay for all of a long grace period.
pub(super) async fn release_orphans(job: &ObjectRef<Watched>, live_uid: Option<&str>, context: &Context) {
    let orphans = context.pods.owned_by(job, |uid| Some(uid) != live_uid);
    let pods = Api::<Pod>::namespaced(context.client.clone(), job.namespace.as_deref().unwrap_or_default());
    for PodView { name, .. } in orphans.iter().filter(|pod| pod.lingers()) {
        let params = DeleteParams::default().grace_period(SHORT_GRACE_SECONDS);
        if let Err(error) = unless_gone(pods.delete(name, &params).await) {
            tracing::warn!(pod = name, "cannot shorten its grace period: {error}");
        }
    }
    for action in policy::groups_to_end(orphans.iter().filter(|pod| pod.deleted.is_some()), None) {
        if let Action::EndGroup { pod, .. } = action
            && let Err(error) = mark_ended(&pods, &pod).await
        {
            tracing::warn!(pod, "cannot end its gang: {error}");
        }
    }
}

async fn end_group(job: &TrainingJob, group: &str, pod: &str, client: &Client) -> kube::Result<()> {
    if let Some(api) = objects::group_api(job) {
        let groups =
            Request::new(format!("/apis/{api}/namespaces/{}/podgroups", job.namespace().unwrap_or_default()));
        let request = groups.delete(group, &DeleteParams::default()).map_err(kube::Error::BuildRequest)?;
        unless_gone(client.request::<IgnoredAny>(request).await)?;
    }
    mark_ended(&api(job, client), pod).await
}

async fn mark_ended(pods: &Api<Pod>, pod: &str) -> kube::Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"annotations": {RETRIABLE_ANNOTATION: "false"}}}));
    unless_gone(pods.patch_metadata(pod, &Default::default(), &patch).await)
}

async fn create_pod(job: &TrainingJob, index: u32, generation: u64, context: &Context) -> Result<(), Cause> {
    let invalid = |why: &str| Cause::new(INVALID_TEMPLATE, format!("cannot create a pod: {why}"));
    let explain = |error| match error {
        // A webhook's refusal may be lifted, and has a code but no reason.
        kube::Error::Api(answer) if ["Invalid", "BadRequest"].contains(&answer.reason.as_str()) => {
            invalid(&answer.message)
        }
        error => blocked("create a pod")(error),
    };
    let pod = objects::pod(job, index, generation, &context.defaults).map_err(|why| invalid(&why))?;
    let ruled = objects::with_restart_rule(job, &pod)
        .filter(|_| !context.lacks_restart_rules.load(Ordering::Relaxed));
    if let Some(ruled) = &ruled {
        match create(job, &context.client, PODS, ruled).await.map_err(explain) {
            Err(refusal) if refusal.reason == INVALID_TEMPLATE => {}
            created => return created.map(drop),
        }
    }
    create(job, &context.client, PODS, &pod).await.map_err(explain)?;
    context.lacks_restart_rules.fetch_or(ruled.is_some(), Ordering::Relaxed);
    Ok(())
}

/// The Service alone has the job's bare name, so it alone may already be someone else's.
async fn create_service(job: &TrainingJob, client: &Client) -> Result<(), Cause> {
    if create(job, client, SERVICES, &objects::service(job)).await.map_err(blocked("create the Service"))? {
        return Ok(());
    }
    let name = job.name_any();
    let existing = api::<Service>(job, client).get(&name).await.map_err(blocked("read the Service"))?;
    if existing.owner_references().iter().any(|owner| Some(&owner.uid) == job.metadata.uid.as_ref()) {
        return Ok(());
    }
    Err(Cause::new(BLOCKED, format!("a Service named {name} exists already: delete it, or rename the job")))
}

/// `false` if the object exists already.
async fn create(
    job: &TrainingJob,
    client: &Client,
    (api, plural): (&str, &str),
    object: &Value,
) -> kube::Result<bool> {
    let params = PostParams { field_manager: Some(OPERATOR.to_owned()), ..Default::default() };
    let mut request =
        Request::new(format!("/{api}/namespaces/{}/{plural}", job.namespace().unwrap_or_default()))
            .create(&params, object.to_string().into_bytes())
            .map_err(kube::Error::BuildRequest)?;
    // Otherwise a misspelt field of the template is dropped in silence. `PostParams` cannot ask for this.
    let strict = format!("{}&fieldValidation=Strict", request.uri());
    *request.uri_mut() = strict.try_into().map_err(|error| kube::Error::Service(Box::new(error)))?;
    match client.request::<IgnoredAny>(request).await {
        Err(kube::Error::Api(answer)) if answer.is_already_exists() => Ok(false),
        result => result.map(|_| true),
    }
}

fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(
    job: &TrainingJob,
    client: &Client,
) -> Api<K> {
    Api::namespaced(client.clone(), &job.namespace().unwrap_or_default())
}

fn unless_gone<T>(result: kube::Result<T>) -> kube::Result<()> {
    match result {
        Err(kube::Error::Api(answer)) if answer.is_not_found() => Ok(()),
        result => result.map(drop),
    }
}

fn blocked(what: &str) -> impl Fn(kube::Error) -> Cause {
    move |error| match error {
        kube::Error::Api(answer) => Cause::new(BLOCKED, format!("cannot {what}: {}", answer.message)),
        error => Cause::new(BLOCKED, format!("cannot {what}: {error}")),
    }
}
