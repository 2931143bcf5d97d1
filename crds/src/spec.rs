//! What a user asks for. The comments on these types are what `kubectl explain` and the manual show.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use shardkeep_pod::{CheckpointPolicy, Policy};

use crate::{
    Checkpoint, Container, EnvVar, Gang, KeepPods, PodFailurePolicy, PodTemplate, Recovery, Size,
    TrainingJobStatus, rules,
};

const MAX_REPLICAS: u32 = 1024;
const MAX_RANKS_PER_POD: u32 = 16;

/// The most ranks that a job can have.
pub const MAX_RANKS: u32 = MAX_REPLICAS * MAX_RANKS_PER_POD;

/// The job's shape and its pods. Only replicas, suspend, recovery, checkpoint and the time limits can change once it exists.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "shardkeep.dev",
    version = "v1alpha1",
    kind = "TrainingJob",
    doc = "Sharded PyTorch training, with the model's state in a sidecar of each pod.",
    namespaced,
    status = "TrainingJobStatus",
    derive = "PartialEq",
    validation = rules::name_length(),
    validation = rules::name_letters(),
    validation = rules::stopping_needs_a_checkpoint(),
    validation = rules::mounts_need_new_pods(),
    scale(spec_replicas_path = ".spec.replicas", status_replicas_path = ".status.readyPods"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Ready", type_ = "integer", json_path = ".status.readyPods"),
    printcolumn(name = "Step", type_ = "integer", json_path = ".status.step"),
    printcolumn(name = "Loss", type_ = "string", json_path = ".status.metrics.loss"),
    printcolumn(name = "Restarts", type_ = "integer", json_path = ".status.restarts"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("required" = ["template"], "x-kubernetes-validations" = rules::spec()))]
pub struct TrainingJobSpec {
    /// The number of pods.
    #[serde(default = "one")]
    #[schemars(range(min = 1, max = MAX_REPLICAS))]
    pub replicas: u32,
    /// The number of trainer processes in each pod.
    #[serde(default = "one")]
    #[schemars(range(min = 1, max = MAX_RANKS_PER_POD))]
    pub ranks_per_pod: u32,
    /// What the trainers compute on. With cuda, each rank gets one GPU.
    #[serde(default)]
    pub device: Device,
    /// Asks for the GPUs with a claim that trainer and sidecar share. Without it, cuda uses nvidia.com/gpu.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Gpu")]
    pub gpu: Option<Gpu>,
    /// The type of the working weights. Master weights are always fp32.
    #[serde(default)]
    pub precision: Precision,
    /// How parameters are packed, spread and cached.
    #[serde(default)]
    pub chunks: Chunks,
    /// Where master weights and optimizer state rest.
    #[serde(default)]
    pub offload: Offload,
    /// The slots through which offloaded state and History rows move.
    #[serde(default)]
    pub io_pool: IoPool,
    /// The axes of the rank grid, outermost first. One may omit its size, and takes the rest.
    #[serde(default = "one_shard_axis")]
    #[schemars(length(min = 1, max = rules::MAX_AXES), extend("x-kubernetes-validations" = rules::axes()))]
    pub process_groups: Vec<ProcessGroup>,
    /// How the job outlives crashes and lost pods.
    #[serde(default)]
    pub recovery: Recovery,
    /// Where and how often the state is written. A job resumes from what is there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Checkpoint")]
    pub checkpoint: Option<Checkpoint>,
    /// Whether to write a checkpoint and remove the pods, until it is false again.
    #[serde(default)]
    pub suspend: bool,
    /// Fails the job this long after it was started or last resumed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "u32", range(min = 1, max = 2_000_000_000))]
    pub active_deadline_seconds: Option<u32>,
    /// Fails a job whose trainers have not all started after this long. It spares pods that have trained.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "u32", range(min = 1, max = 2_000_000_000))]
    pub start_deadline_seconds: Option<u32>,
    /// Deletes the job this long after it has finished.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "u32", range(max = 2_000_000_000))]
    pub ttl_seconds_after_finished: Option<u32>,
    /// Exit codes of a trainer that fail the job with no restart, as in a Job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "PodFailurePolicy")]
    pub pod_failure_policy: Option<PodFailurePolicy>,
    /// When a finished job's pods stay, for their logs.
    #[serde(default)]
    pub keep_pods: KeepPods,
    /// Has the pods admitted and placed all together, or not at all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Gang")]
    pub gang: Option<Gang>,
    /// The sidecar container.
    #[serde(default)]
    pub runtime: Runtime,
    /// The template of every pod. The trainer is the container named trainer, else the first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "PodTemplate")]
    pub template: Option<PodTemplate>,
}

impl TrainingJobSpec {
    /// The trainer's container, or `None` for a local job with no template.
    pub fn trainer(&self) -> Option<&Container> {
        let pod = &self.template.as_ref()?.spec;
        pod.containers.get(pod.trainer_index())
    }

    /// What the sidecars need to know to recover, or not to.
    pub fn policy(&self) -> Policy {
        let Recovery { max_restarts, peer_copies, step_timeout_seconds, standby, .. } = self.recovery;
        let checkpoint =
            self.checkpoint.as_ref().map(|Checkpoint { uri, every_steps, keep, retry_seconds, .. }| {
                CheckpointPolicy {
                    uri: uri.clone(),
                    every_steps: (*every_steps).into(),
                    keep: *keep,
                    retry_seconds: *retry_seconds,
                }
            });
        let fatal_codes =
            self.pod_failure_policy.as_ref().map(PodFailurePolicy::fatal_codes).unwrap_or_default();
        Policy {
            max_restarts,
            peer_copies,
            step_timeout_seconds,
            standby,
            checkpoint,
            fatal_codes,
            ..Policy::default()
        }
    }

    /// Whether other pods might have the state of one that is lost.
    pub fn keeps_copies(&self) -> bool {
        self.recovery.peer_copies > 0 || self.process_groups.iter().any(|group| group.role == Role::Replicate)
    }

    /// Whether a trainer's exit with this code fails the job at once.
    pub fn is_fatal(&self, code: i32) -> bool {
        let codes = self.pod_failure_policy.iter().flat_map(PodFailurePolicy::fatal_codes);
        codes.map(i32::from).any(|fatal| fatal == code)
    }
}

fn one() -> u32 {
    1
}

fn one_shard_axis() -> Vec<ProcessGroup> {
    vec![ProcessGroup { name: "data".to_owned(), role: Role::Shard, size: None }]
}

/// What the trainers compute on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    /// The pod's CPUs.
    #[default]
    Cpu,
    /// NVIDIA GPUs.
    Cuda,
}

/// GPUs through dynamic resource allocation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    /// The DeviceClass, such as gpu.nvidia.com.
    #[schemars(length(min = 1, max = 253))]
    pub device_class_name: String,
}

/// The type of the working weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// `torch.float32`.
    #[default]
    Fp32,
    /// `torch.bfloat16`.
    Bf16,
    /// `torch.float16`, with a dynamic loss scale.
    Fp16,
}

/// How parameters are packed, spread and cached.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Chunks {
    /// The size of a chunk, from 256 bytes to 2Gi. auto is planned for the model, up to 16Mi, or 128Mi on a GPU.
    #[schemars(extend("x-kubernetes-validations" = rules::chunk_size()))]
    pub size: Size,
    /// Each rank's room for gathered chunks. It is raised to two chunks. auto is planned for the model and the memory.
    #[schemars(extend("x-kubernetes-validations" = rules::cache_size()))]
    pub cache_size: Size,
    /// sharded: every rank keeps a part of each chunk. owner: one rank keeps it whole.
    pub layout: Layout,
    /// Whether 16-bit gradients are summed in fp32. The default is true with device: cuda, and false on the CPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "bool")]
    pub reduce_in_fp32: Option<bool>,
}

/// Who keeps a chunk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    /// Every rank keeps a part: all-gather and reduce-scatter.
    #[default]
    Sharded,
    /// One rank keeps it whole: broadcast and reduce.
    Owner,
}

/// Where master weights and optimizer state rest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rules::offload()))]
pub struct Offload {
    /// none: on the device. cpu: in host memory, which is the same when the device is the CPU. nvme: on disk.
    #[serde(default)]
    pub device: OffloadDevice,
    /// Whether working weights and gradients rest there too.
    #[serde(default)]
    pub parameters: bool,
    /// The folder for nvme under shardkeep run. The default is TMPDIR, else /var/tmp.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String", length(min = 1, max = 4096))]
    pub path: Option<String>,
    /// The volume source for nvme on a cluster, such as ephemeral or hostPath. The default is an emptyDir.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "crate::template::any_object")]
    pub volume: Map<String, Value>,
}

/// The slots through which offloaded state and History rows move.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct IoPool {
    /// The number of slots, per rank.
    #[schemars(range(min = 1, max = 64))]
    pub size: u32,
    /// The size of each slot's buffer, up to 1Gi. It is rounded up to a multiple of 128Ki.
    #[schemars(extend("x-kubernetes-validations" = rules::buffer_size()))]
    pub buffer_size: Size,
}

impl Default for IoPool {
    fn default() -> Self {
        Self { size: 4, buffer_size: Size::Text("8Mi".to_owned()) }
    }
}

/// A place for state to rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OffloadDevice {
    /// The device that computes.
    #[default]
    None,
    /// Host memory.
    Cpu,
    /// A disk.
    Nvme,
}

/// One axis of the rank grid.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ProcessGroup {
    /// The axis's name in the device mesh.
    #[schemars(length(min = 1, max = 63), extend("x-kubernetes-validations" = rules::axis_name()))]
    pub name: String,
    /// shard: state is split. replicate: state is copied. model: ranks hold different models.
    #[serde(default)]
    pub role: Role,
    /// The number of ranks along the axis.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "u32", range(min = 1, max = MAX_RANKS))]
    pub size: Option<u32>,
}

/// What the ranks along an axis share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// State is split, and gradients are averaged.
    #[default]
    Shard,
    /// State is copied, and gradients are averaged.
    Replicate,
    /// Ranks hold different models.
    Model,
}

/// The sidecar container.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Runtime {
    /// Its requests and limits. The model's state counts as its memory, not the trainer's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,
    /// Its environment.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<EnvVar>,
    /// Its mounts of the template's volumes, such as one with a private certificate authority.
    #[serde(default, rename = "volumeMounts", skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "crate::template::any_objects")]
    pub volume_mounts: Vec<Value>,
    /// The image of the sidecar, launcher and Python package. The default is the operator's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1))]
    pub image: Option<String>,
}

/// A container's requests and limits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Resources {
    /// What the container is promised, by resource name.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "crate::template::any_object")]
    pub requests: Map<String, Value>,
    /// The most that it may use, by resource name.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "crate::template::any_object")]
    pub limits: Map<String, Value>,
}
