//! What the operator reports.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What the operator last saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = no_defaults)]
#[serde(default)]
pub struct TrainingJobStatus {
    /// The conditions in one word.
    pub phase: Phase,
    /// Running, Complete, Failed, Suspended, Checkpointed and Evictable.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// When the job was first seen, or last resumed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub start_time: Option<Time>,
    /// When it completed or failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub completion_time: Option<Time>,
    /// The number of pods that are ready.
    pub ready_pods: u32,
    /// Iterations that stepped an optimizer.
    pub step: u64,
    /// Optimizer steps that were skipped because a gradient was not finite.
    pub skipped_steps: u64,
    /// How much of the training loop is done, from 0 to 1000000, if its length is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub millionths_done: Option<u32>,
    /// How often the trainers were restarted.
    pub restarts: u32,
    /// The latest value of each name that rank 0 gave to `shardkeep.log`.
    pub metrics: BTreeMap<String, String>,
    /// Why the trainers were last restarted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_restart: Option<String>,
    /// The folder, in checkpoint.uri, that was last written or resumed from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
    /// The sizes of chunks and cache, and why they were picked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<String>,
    /// What each GPU received from other pods through NCCL, when the trainers last started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bandwidth: Option<String>,
    /// The operator's own record of the pods.
    pub roster: RosterStatus,
    /// The generation of the spec that this status describes.
    pub observed_generation: i64,
}

impl TrainingJobStatus {
    /// The condition of this type.
    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == type_)
    }
}

/// Which pods a job has, and what they are told.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct RosterStatus {
    /// Rises whenever a new set of pods is complete. It is 0 until the first is.
    pub generation: u64,
    /// For each pod, the generation that it was made for, which ends its name.
    #[schemars(length(max = 1024))]
    pub pods: Vec<u64>,
    /// The generation that this set of pods was first made for.
    pub founded: u64,
    /// Whether all of its trainers have been seen to run.
    pub has_run: bool,
    /// Whether any of them may hold state.
    pub is_live: bool,
    /// The step when this generation began.
    pub step: u64,
    /// The restarts then.
    pub restarts: u32,
    /// The checkpoint then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
    /// How many pods have broken down since the job reached breakdownStep.
    pub breakdowns: u32,
    /// The highest step at which one has.
    pub breakdown_step: u64,
    /// The nodes on which pods have broken down, which new pods avoid.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub avoided_nodes: Vec<String>,
    /// How many replacements in a row have been lost before the job got further.
    pub retries: u32,
    /// Until when the next is held back.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub retry_time: Option<Time>,
    /// The runtime's image in this set of pods, which replacements get too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// The LocalQueue that the job's label named when this set was first made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    /// The most memory that the first sidecar of this set has held.
    pub memory_bytes: u64,
    /// Whether the pods have room for the state of one that leaves, once they have said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub can_hand_over: Option<bool>,
}

/// Only the operator fills in a status.
fn no_defaults(schema: &mut schemars::Schema) {
    let properties = schema.get_mut("properties").and_then(|properties| properties.as_object_mut());
    for property in properties.into_iter().flat_map(|p| p.values_mut()).filter_map(|p| p.as_object_mut()) {
        property.remove("default");
    }
}

/// A job's conditions in one word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    /// Not every trainer has started.
    #[default]
    Pending,
    /// Every trainer has started.
    Running,
    /// The job has no pods until suspend is false.
    Suspended,
    /// Every rank finished.
    Complete,
    /// The job ended early.
    Failed,
}

impl Phase {
    /// Whether the job has ended for good.
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Complete | Self::Failed)
    }
}

/// One fact about a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// Running, Complete, Failed, Suspended, Checkpointed or Evictable.
    #[serde(rename = "type")]
    pub type_: String,
    /// True or False.
    pub status: String,
    /// Why, in one CamelCase word.
    pub reason: String,
    /// Why, for people.
    pub message: String,
    /// When `status` last changed.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub last_transition_time: Time,
}
