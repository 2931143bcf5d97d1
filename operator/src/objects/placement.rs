//! Where a pod had better run. These are preferences, so none keeps a pod from being scheduled.

use kube::ResourceExt;
use serde_json::{Value, json};
use shardkeep_crds::{TrainingJob, append};

use crate::names::JOB_LABEL;

pub(super) fn steer(job: &TrainingJob, spec: &mut Value) {
    // A copy on the original's node would go with it.
    if job.spec.keeps_copies() && spec["topologySpreadConstraints"].is_null() {
        spec["topologySpreadConstraints"] = json!([{
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": {JOB_LABEL: job.name_any()}},
        }]);
    }
    let avoided = job.status.iter().flat_map(|status| &status.roster.avoided_nodes);
    // A selector of fields takes one value in each requirement.
    let others: Vec<_> =
        avoided.map(|node| json!({"key": "metadata.name", "operator": "NotIn", "values": [node]})).collect();
    if !others.is_empty() {
        let terms = &mut spec["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"];
        append(terms, [json!({"weight": 100, "preference": {"matchFields": others}})]);
    }
}
