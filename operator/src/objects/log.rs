//! The ConfigMap that keeps a deleted pod's log.

use kube::ResourceExt;
use serde_json::{Value, json};
use shardkeep_crds::TrainingJob;
use shardkeep_pod::{GENERATION_LABEL, INDEX_LABEL, KeptLog, LOG_LABEL};

use super::common::{metadata, shared_name};
use crate::view::PodView;

/// It lacks the job's usual label, so that the operator does not watch it.
pub fn kept_log(job: &TrainingJob, pod: &PodView, slot: u64, kept: &KeptLog) -> Value {
    let mut metadata = metadata(job, &format!("{}-log-{}-{slot}", shared_name(job), pod.index));
    metadata["labels"] = json!({
        LOG_LABEL: job.name_any(), INDEX_LABEL: pod.index.to_string(), GENERATION_LABEL: pod.made_for.to_string(),
    });
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": kept})
}
