//! The `TrainingJob` resource, and the rules that it must meet.
//!
//! ```text
//! Rust types + CEL rules ──▶ schema ──▶ trainingjobs.yaml ──▶ the API server checks `kubectl apply`
//!                              └──────▶ load() checks `shardkeep run` ──▶ TrainingJob ──▶ Settings
//! ```
//!
//! Both checks read one schema, so a rule is written once.

mod check;
mod error;
mod lifecycle;
mod manifest;
mod overrides;
mod recovery;
mod rules;
mod settings;
mod size;
mod spec;
mod status;
mod template;

pub use error::{Error, Problem};
pub use lifecycle::{Gang, GangSystem, KeepPods, PodFailurePolicy};
pub use manifest::{MAX_MANIFEST_BYTES, UNNAMED, load};
pub use recovery::{Checkpoint, Recovery};
pub use settings::{Axis, ChunkSettings, OffloadSettings, Settings};
pub use size::{Size, quantity};
pub use spec::{
    Chunks, Device, Gpu, IoPool, Layout, MAX_RANKS, Offload, OffloadDevice, Precision, ProcessGroup,
    Resources, Role, Runtime, TrainingJob, TrainingJobSpec,
};
pub use status::{Condition, Phase, RosterStatus, TrainingJobStatus};
pub use template::{Container, EnvVar, GPU_RESOURCE, PodMetadata, PodSpec, PodTemplate, append, literal};
