//! How `shardkeep logs` finds a job's pods, and the logs that the operator has kept of those that are gone.

use serde::{Deserialize, Serialize};

/// Names the job on its objects.
pub const JOB_LABEL: &str = "shardkeep.dev/job";
/// A pod's index.
pub const INDEX_LABEL: &str = "shardkeep.dev/pod-index";
/// The generation of the roster that a pod was made for.
pub const GENERATION_LABEL: &str = "shardkeep.dev/generation";
/// Names the job on a ConfigMap that holds a [`KeptLog`]. It has the pod's index and generation as labels too.
pub const LOG_LABEL: &str = "shardkeep.dev/log-of";

/// The data of the ConfigMap that outlives a deleted pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeptLog {
    /// The trainer container's lines, each after its time.
    pub log: String,
    /// What is missing of them, and why. Empty if nothing is.
    pub missing: String,
}
