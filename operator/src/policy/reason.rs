//! The reasons that the operator gives. Pods give those in `shardkeep_pod::reason`.

/// Pods are being made, placed or started.
pub const STARTING: &str = "Starting";
/// The API server refused something for now, such as a pod over quota.
pub const BLOCKED: &str = "Blocked";
/// Every trainer has started.
pub const TRAINING: &str = "Training";
/// A lost pod is being replaced.
pub const RECOVERING: &str = "Recovering";
/// The pods are writing a checkpoint, for a suspension or a resize.
pub const STOPPING: &str = "Stopping";
/// The spec has `suspend: true`.
pub const SUSPENDED: &str = "Suspended";
/// It no longer has.
pub const RESUMED: &str = "Resumed";
/// The trainers were restarted.
pub const RESTARTED: &str = "Restarted";
/// The last checkpoint is sound.
pub const SAVED: &str = "Saved";
/// The job resumed from an older checkpoint than the newest.
pub const PASSED_OVER: &str = "PassedOver";
/// Every rank finished.
pub const FINISHED: &str = "Finished";
/// The API server will never accept the template as a pod.
pub const INVALID_TEMPLATE: &str = "InvalidTemplate";
/// The trainers did not start in time.
pub const START_DEADLINE_EXCEEDED: &str = "StartDeadlineExceeded";
/// The job does not match the operator's types. This one is only ever an event.
pub const UNREADABLE: &str = "Unreadable";
/// A pod failed before the job had started.
pub const POD_FAILED: &str = "PodFailed";
/// Any one pod can be evicted, and no step is lost.
pub const RECOVERABLE: &str = "Recoverable";
/// An eviction would destroy some of the job's state.
pub const WOULD_LOSE_STATE: &str = "WouldLoseState";
