//! What all of a job's objects are made with.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};
use shardkeep_crds::TrainingJob;

use crate::names::JOB_LABEL;

/// Tells this job's objects from those of a deleted job of the same name, which may linger.
pub(super) fn tag(job: &TrainingJob) -> String {
    job.uid().unwrap_or_default().chars().take(5).collect()
}

/// The name of the job's Secret, and of its roster's ConfigMap.
pub fn shared_name(job: &TrainingJob) -> String {
    format!("{}-{}", job.name_any(), tag(job))
}

pub(super) fn metadata(job: &TrainingJob, name: &str) -> Value {
    let owner = job
        .controller_owner_ref(&())
        .map(|owner| OwnerReference { block_owner_deletion: Some(true), ..owner });
    json!({
        "name": name,
        "namespace": job.namespace(),
        "labels": {JOB_LABEL: job.name_any()},
        "ownerReferences": Vec::from_iter(owner),
    })
}
