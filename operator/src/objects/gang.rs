//! What Kueue, Volcano and coscheduling need to treat a job's pods as one.

use kube::ResourceExt;
use serde_json::{Value, json};
use shardkeep_crds::{Gang, GangSystem, PodMetadata, RosterStatus, TrainingJob};

use super::common::metadata;
use super::resources;
use crate::names::{GROUP_ANNOTATION, INDEX_LABEL, QUEUE_LABEL, RETRIABLE_ANNOTATION};

/// That of the spec, else the one that the job's label for Kueue asked for.
pub fn gang(job: &TrainingJob) -> Option<Gang> {
    let labelled = job.status.as_ref().and_then(|status| status.roster.queue.clone());
    job.spec.gang.clone().or(labelled.map(|queue| Gang { system: GangSystem::Kueue, queue: Some(queue) }))
}

/// A group's size is fixed, so each set of pods has its own. The job's name might be too long for a label.
pub fn group_name(job: &TrainingJob, roster: &RosterStatus) -> String {
    format!("shardkeep-{}-{}", job.uid().unwrap_or_default(), roster.founded)
}

/// The `apiVersion` of the system's PodGroups, if it has any.
pub fn group_api(job: &TrainingJob) -> Option<&'static str> {
    match job.spec.gang.as_ref()?.system {
        GangSystem::Kueue => None,
        GangSystem::Volcano => Some("scheduling.volcano.sh/v1beta1"),
        GangSystem::Coscheduling => Some("scheduling.x-k8s.io/v1alpha1"),
    }
}

pub fn pod_group(job: &TrainingJob, roster: &RosterStatus) -> Option<Value> {
    let (Gang { system, queue }, mut spec) =
        (job.spec.gang.as_ref()?, json!({"minMember": roster.pods.len()}));
    let priority = job.spec.template.as_ref()?.spec.rest.get("priorityClassName").cloned();
    for (field, value) in
        [("queue", queue.as_ref().map(|queue| json!(queue))), ("priorityClassName", priority)]
    {
        if let (Some(value), GangSystem::Volcano) = (value, system) {
            spec[field] = value;
        }
    }
    let needs = resources::of_pod(job)
        .into_iter()
        .map(|(name, amount)| (name, format!("{}m", (amount * 1000.0).round() * roster.pods.len() as f64)));
    spec["minResources"] = needs.collect();
    let metadata = metadata(job, &group_name(job, roster));
    Some(json!({"apiVersion": group_api(job)?, "kind": "PodGroup", "metadata": metadata, "spec": spec}))
}

/// Makes a pod a member.
pub(super) fn enlist(job: &TrainingJob, roster: &RosterStatus, pod: &mut PodMetadata, spec: &mut Value) {
    pod.annotations.retain(|key, _| ![GROUP_ANNOTATION, RETRIABLE_ANNOTATION].contains(&key.as_str()));
    let Some(Gang { system, queue }) = &gang(job) else { return };
    let group = group_name(job, roster);
    pod.annotations.insert(GROUP_ANNOTATION.into(), group.clone());
    let scheduler = match system {
        GangSystem::Kueue => {
            pod.labels.insert(QUEUE_LABEL.into(), queue.clone().unwrap_or_default());
            pod.labels.insert("kueue.x-k8s.io/pod-group-name".into(), group);
            let index = pod.labels.get(INDEX_LABEL).cloned().unwrap_or_default();
            pod.labels.insert("kueue.x-k8s.io/pod-group-pod-index".into(), index);
            pod.annotations
                .insert("kueue.x-k8s.io/pod-group-total-count".into(), roster.pods.len().to_string());
            return;
        }
        GangSystem::Volcano => {
            pod.annotations.insert("scheduling.k8s.io/group-name".into(), group);
            "volcano"
        }
        GangSystem::Coscheduling => {
            pod.labels.insert("scheduling.x-k8s.io/pod-group".into(), group);
            "scheduler-plugins-scheduler"
        }
    };
    if spec["schedulerName"].is_null() {
        spec["schedulerName"] = json!(scheduler);
    }
}
