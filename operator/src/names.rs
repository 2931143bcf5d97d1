//! The labels, annotations, paths and ports by which the operator and a job's objects know each other.

pub use shardkeep_pod::{GENERATION_LABEL, INDEX_LABEL, JOB_LABEL};

/// Names a pod's group, whichever system has it.
pub const GROUP_ANNOTATION: &str = "shardkeep.dev/group";

/// Kueue holds a group's quota and pods until one has this set to `false`. It marks the other systems' groups as
/// ended too.
pub const RETRIABLE_ANNOTATION: &str = "kueue.x-k8s.io/retriable-in-group";

/// The exit code of a container that was killed, as for lack of memory.
pub const KILLED: i32 = 137;
/// Marks a pod whose grace period the operator has made long, so that it can save its state.
pub const LONG_GRACE_ANNOTATION: &str = "shardkeep.dev/long-grace";
/// Kubernetes' own default, for a pod that has nothing to save.
pub const SHORT_GRACE_SECONDS: u32 = 30;
/// Names the trainer's container.
pub const TRAINER_ANNOTATION: &str = "shardkeep.dev/trainer";
/// Changing it makes kubelet refresh the roster's volume at once, instead of within a minute or two.
pub const ROSTER_ANNOTATION: &str = "shardkeep.dev/roster";

/// Puts a pod in a LocalQueue. On a TrainingJob it stands for a `gang` of Kueue.
pub const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";

/// The init container that copies the runtime to the trainer.
pub const INJECTOR: &str = "shardkeep-inject";
/// The sidecar's container.
pub const SIDECAR: &str = "shardkeep";
/// The launcher and the Python package, in our image and, once injected, in the trainer's.
pub const RUNTIME_DIR: &str = "/opt/shardkeep";

pub const STATUS_PORT: u16 = 29401;
pub const PEER_PORT: u16 = 29402;
pub const MASTER_PORT: u16 = 29500;

pub const ROSTER_KEY: &str = "roster.json";
pub const SECRET_KEY: &str = "secret";

pub const OPERATOR: &str = "shardkeep-operator";
