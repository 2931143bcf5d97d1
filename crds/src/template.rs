//! A pod template, typed only where shardkeep reads it.
//!
//! All other fields ride along in `rest`, so those of a newer Kubernetes reach the pod unchanged.

use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::rules;

/// The resource of NVIDIA's device plugin.
pub const GPU_RESOURCE: &str = "nvidia.com/gpu";

/// The template of every pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodTemplate {
    /// Labels and annotations for every pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metadata: Option<PodMetadata>,
    /// A pod's spec: see `kubectl explain pod.spec`.
    pub spec: PodSpec,
}

/// Labels and annotations for every pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodMetadata {
    /// The pods' labels.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// The pods' annotations.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

/// A pod's spec.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodSpec {
    /// The trainer is the container named trainer, else the first.
    #[schemars(length(min = 1, max = 64), extend("x-kubernetes-validations" = rules::containers()))]
    pub containers: Vec<Container>,
    /// Never, if it is given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("x-kubernetes-validations" = rules::restart_policy()))]
    pub restart_policy: Option<String>,
    /// Every other field.
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

/// A container: see `kubectl explain pod.spec.containers`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Container {
    /// Its name in the pod.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// The program to run. The trainer must have one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
    /// More arguments for the command.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    /// Its environment.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<EnvVar>,
    /// Its requests and limits. With device: cuda, the trainer's GPUs follow ranksPerPod.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "resources")]
    pub resources: Map<String, Value>,
    /// The folder in which the command starts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub working_dir: Option<String>,
    /// Every other field.
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

/// An environment variable.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EnvVar {
    /// Its name.
    pub name: String,
    /// Its value, unless it has a valueFrom.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// Every other field, such as `valueFrom`.
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

impl PodSpec {
    /// Where the trainer is in `containers`.
    pub fn trainer_index(&self) -> usize {
        self.containers.iter().position(|container| container.name == "trainer").unwrap_or(0)
    }
}

/// Adds to a list in an object. A field that is not a list is left for the API server to refuse.
pub fn append(list: &mut Value, items: impl IntoIterator<Item = Value>) {
    if list.is_null() {
        *list = json!([]);
    }
    if let Some(list) = list.as_array_mut() {
        list.extend(items);
    }
}

/// What kubelet turns into `text`. It would expand `$(NAME)`.
pub fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

/// A rule can read only what the schema names.
fn resources(_: &mut SchemaGenerator) -> Schema {
    let gpus = json_schema!({"x-kubernetes-int-or-string": true, "maxLength": 20});
    let list = json_schema!({
        "type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": {GPU_RESOURCE: gpus},
    });
    json_schema!({
        "type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": {"limits": list, "requests": list},
    })
}

pub(crate) fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

pub(crate) fn any_objects(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "items": any_object(generator)})
}
