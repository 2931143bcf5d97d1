//! What the containers that the operator adds ask of the scheduler.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use shardkeep_crds::{GPU_RESOURCE, Resources, TrainingJob, quantity};

use super::gpu::hosts_sidecar_in_trainer;

/// Those that decide a pod's class of service.
const COMPUTE: [&str; 2] = ["cpu", "memory"];

/// `runtime.resources`, filled in so that a Guaranteed template stays Guaranteed.
///
/// The init container gets the same: a quota may demand limits on each, and the pod needs only the larger.
pub(super) fn of_runtime(job: &TrainingJob) -> Resources {
    let mut resources = job.spec.runtime.resources.clone().unwrap_or_default();
    let Some(trainer) = job.spec.trainer().filter(|_| is_guaranteed(job)) else { return resources };
    let limits = &json!(trainer.resources)["limits"];
    if hosts_sidecar_in_trainer(job) {
        resources = Resources::default();
    }
    for name in COMPUTE {
        let is_plenty = name == "cpu" && quantity(&limits[name]) > Some(job.spec.ranks_per_pod.into());
        let default = if is_plenty { json!(job.spec.ranks_per_pod) } else { limits[name].clone() };
        // A request that is left out equals its limit.
        let amount = resources.requests.get(name).cloned().unwrap_or(default);
        resources.limits.entry(name).or_insert(amount);
    }
    resources
}

fn is_guaranteed(job: &TrainingJob) -> bool {
    let spec = &json!(job.spec.template)["spec"];
    let mut containers =
        ["containers", "initContainers"].into_iter().filter_map(|list| spec[list].as_array()).flatten();
    let is_fixed = |container: &Value, name: &str| {
        let [limit, request] =
            ["limits", "requests"].map(|kind| quantity(&container["resources"][kind][name]));
        limit > Some(0.0) && request.or(limit) == limit
    };
    containers.all(|container| COMPUTE.iter().all(|name| is_fixed(container, name)))
}

/// What the containers of a running pod request together.
pub(super) fn of_pod(job: &TrainingJob) -> BTreeMap<String, f64> {
    let mut all: Vec<_> = job
        .spec
        .template
        .iter()
        .flat_map(|template| &template.spec.containers)
        .map(|one| json!(one.resources))
        .collect();
    let is_hosted = hosts_sidecar_in_trainer(job);
    all.extend((!is_hosted).then(|| json!(of_runtime(job))));
    let mut sums = BTreeMap::new();
    for resources in &all {
        let given =
            ["limits", "requests"].into_iter().filter_map(|kind| resources[kind].as_object()).flatten();
        for (name, amount) in BTreeMap::from_iter(given) {
            *sums.entry(name.clone()).or_default() += quantity(amount).unwrap_or(0.0);
        }
    }
    sums.extend(is_hosted.then(|| (GPU_RESOURCE.to_owned(), job.spec.ranks_per_pod.into())));
    sums
}

/// The same job, for a namespace that wants limits on every container, unless it has its own for the sidecar.
///
/// The sidecar may use as much as the trainer, but is promised little, so that the pod fits where it did.
pub fn with_trainers_limits(job: &TrainingJob) -> Option<TrainingJob> {
    let given = &job.spec.trainer().filter(|_| job.spec.runtime.resources.is_none())?.resources;
    let mut resources = Resources::default();
    for (name, little) in [("cpu", "10m"), ("memory", "32Mi")] {
        resources.requests.insert(name.into(), json!(little));
        resources
            .limits
            .extend(given.get("limits").and_then(|limits| Some((name.into(), limits.get(name)?.clone()))));
    }
    let mut job = job.clone();
    job.spec.runtime.resources = Some(resources);
    Some(job)
}
