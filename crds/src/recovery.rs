//! The parts of a spec that keep its state alive. They may change while the job runs.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::rules;
use crate::template::any_object;

/// How the job outlives crashes and lost pods.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Recovery {
    /// How often a failure may repeat with no step between. Evictions and preemptions do not count.
    #[schemars(range(max = 1_000_000))]
    pub max_restarts: u32,
    /// How many other pods keep a copy of each rank's state, as far as the shard axis spans pods.
    #[schemars(range(max = 8))]
    pub peer_copies: u32,
    /// Restarts the trainers, after logging their stacks, if no step is taken for this long. Off by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "u32", range(min = 1, max = 1_000_000))]
    pub step_timeout_seconds: Option<u32>,
    /// How long a pod is waited for once Kubernetes has found its node dead.
    #[schemars(range(max = 1_000_000))]
    pub node_timeout_seconds: u32,
    /// Whether each pod holds an interpreter that has done the slow imports, for quick restarts.
    pub standby: bool,
}

impl Default for Recovery {
    fn default() -> Self {
        Self {
            max_restarts: 3,
            peer_copies: 0,
            step_timeout_seconds: None,
            node_timeout_seconds: 30,
            standby: true,
        }
    }
}

/// Where and how often the state is written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules::checkpoint()))]
pub struct Checkpoint {
    /// A folder such as /checkpoints/gpt2, or an s3://, gs:// or az:// URL with its credentials in runtime.env.
    #[schemars(length(min = 1, max = 1024))]
    pub uri: String,
    /// The volume source that the first folder of the uri stands for. All pods must share it.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "volume")]
    pub volume: Map<String, Value>,
    /// The steps between two checkpoints.
    #[serde(default = "hundred")]
    #[schemars(range(min = 1, max = 2_000_000_000))]
    pub every_steps: u32,
    /// How many of its own checkpoints the job keeps.
    #[serde(default = "two")]
    #[schemars(range(min = 1, max = 1_000_000))]
    pub keep: u32,
    /// For how long a job that is ending tries again to write its last checkpoint, before it fails.
    #[serde(default = "an_hour")]
    #[schemars(range(max = 2_000_000_000))]
    pub retry_seconds: u32,
}

/// A rule can read only what the schema names.
fn volume(generator: &mut SchemaGenerator) -> Schema {
    let mut source = any_object(generator);
    source.insert("description".into(), "It is refused, because it goes with its pod.".into());
    json_schema!({
        "type": "object", "x-kubernetes-preserve-unknown-fields": true,
        "properties": {"emptyDir": source, "ephemeral": source},
    })
}

fn hundred() -> u32 {
    100
}

fn an_hour() -> u32 {
    3600
}

fn two() -> u32 {
    2
}
