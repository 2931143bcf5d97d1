//! What a pod and whoever runs it (the operator, or `shardkeep run`) tell each other, as JSON.
//!
//! ```text
//! operator ── Roster (a file) ──────────────────────▶ sidecar
//! operator ◀─ Progress (GET /status) ──────────────── sidecar
//! operator ◀─ Outcome (the termination message) ───── launcher
//! ```
//!
//! Pods outlive operator upgrades, so a field may be added here, with a default, but never changed.

mod logs;
mod loss;
mod text;

use std::collections::BTreeMap;
use std::net::SocketAddr;

pub use logs::{GENERATION_LABEL, INDEX_LABEL, JOB_LABEL, KeptLog, LOG_LABEL};
pub use loss::{Breakdowns, Loss};
use serde::{Deserialize, Serialize};
pub use text::shorten;

/// Where a sidecar serves its [`Progress`] over HTTP.
pub const STATUS_PATH: &str = "/status";

/// Starts the names of a container's variables that are for the sidecar which its launcher hosts.
pub const SIDECAR_ENV_PREFIX: &str = "SHARDKEEP_SIDECAR_";

/// The media type of metrics for Prometheus.
pub const METRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The most metrics that a job reports.
pub const MAX_METRICS: usize = 16;

/// The longest name of a metric, in bytes.
pub const MAX_METRIC_NAME_BYTES: usize = 48;

/// The whole of a training loop, in [`Progress`].
pub const MILLION: u32 = 1_000_000;

/// Who takes part in a job, and where to find them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Roster {
    /// Rises whenever the members change. Peers of another generation are refused.
    pub generation: u64,
    /// Each pod's sidecar, by pod index. Pod `i` runs ranks `i * ranksPerPod` and up.
    pub peers: Vec<SocketAddr>,
    /// Where rank 0's trainer serves `torch.distributed`: `MASTER_ADDR` and `MASTER_PORT`.
    pub master: SocketAddr,
    /// Each pod's name. A sidecar heeds only a roster that has its own.
    #[serde(default)]
    pub names: Vec<String>,
    /// Each pod's node, so that copies go to others.
    #[serde(default)]
    pub nodes: Vec<String>,
    /// The bearer token without which [`STATUS_PATH`] shows only counts, since its text may quote a trainer.
    #[serde(default)]
    pub status_token: Option<String>,
    /// How far the job had come when this generation began.
    #[serde(default)]
    pub past: Past,
    /// It may change within a generation.
    #[serde(default)]
    pub policy: Policy,
}

/// What must be remembered of a job even if all of its pods are lost.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Past {
    /// Unless it is zero, starting from nothing would lose steps.
    pub step: u64,
    /// As in [`Progress`].
    pub restarts: u32,
    /// As in [`Progress`].
    pub checkpoint: Option<String>,
}

impl Past {
    /// Takes in a pod's progress.
    pub fn learn(&mut self, progress: &Progress) {
        if progress.step >= self.step {
            self.checkpoint = progress.checkpoint.clone().or(self.checkpoint.take());
        }
        (self.step, self.restarts) = (self.step.max(progress.step), self.restarts.max(progress.restarts));
    }
}

/// What may change while a job runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Policy {
    /// How often trainers may be restarted at one step.
    pub max_restarts: u32,
    /// How many other pods keep a copy of each rank's state.
    pub peer_copies: u32,
    /// How long a step may take.
    pub step_timeout_seconds: Option<u32>,
    /// Whether launchers hold an interpreter ready for restarts.
    pub standby: bool,
    /// Where checkpoints go, if anywhere.
    pub checkpoint: Option<CheckpointPolicy>,
    /// The exit codes of a trainer that fail the job at once.
    pub fatal_codes: Vec<u8>,
    /// Whether the pods are to write a checkpoint and end, with [`reason::STOPPED`].
    pub suspends: bool,
    /// Whether a rank is in the debugger, so that a step may take any time.
    pub is_paused: bool,
    /// The pods that are gone for good, and not yet replaced. The others write a checkpoint from their copies.
    pub missing: Vec<usize>,
}

/// Where and when checkpoints are written.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct CheckpointPolicy {
    /// A folder as the sidecars see it, or the URL of one in a bucket.
    pub uri: String,
    /// The steps between two.
    pub every_steps: u64,
    /// How many of its own the job keeps.
    pub keep: u32,
    /// For how long the last one is tried again.
    pub retry_seconds: u32,
}

/// How far a pod has come, as its first rank sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Progress {
    /// The roster under which it last trained, or zero if it has not.
    pub generation: u64,
    /// Iterations that stepped an optimizer.
    pub step: u64,
    /// Optimizer steps that were skipped because a gradient was not finite.
    pub skipped_steps: u64,
    /// How much of the training loop is done, out of [`MILLION`], if its length is known.
    pub millionths_done: Option<u32>,
    /// The value at `step` of each name given to `shardkeep.log`, as text, because JSON has no NaN.
    pub metrics: BTreeMap<String, String>,
    /// Bytes of weights, gradients and optimizer state that this pod's ranks keep, without their caches.
    pub state_bytes: u64,
    /// Bytes of the host's memory that the sidecar holds, caches included.
    pub host_bytes: u64,
    /// Whether the store or the other pods can take the state of one that leaves. Unknown before a step.
    pub can_hand_over: Option<bool>,
    /// What the pod is waiting for, if that is taking long.
    pub waiting: Option<String>,
    /// How often the trainers were restarted.
    pub restarts: u32,
    /// Why they last were.
    pub last_restart: Option<String>,
    /// The name of the last checkpoint that was written or resumed from.
    pub checkpoint: Option<String>,
    /// Why none has been written since, if one has failed.
    pub checkpoint_error: Option<String>,
    /// What is wrong with the newest checkpoint that the job could not resume from.
    pub passed_over: Option<String>,
    /// The sizes of chunks and cache, and why they were picked.
    pub plan: Option<String>,
    /// How fast NCCL was between pods, when it was last measured.
    pub bandwidth: Option<String>,
}

/// Why a job failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// One CamelCase word from [`reason`].
    pub reason: String,
    /// The cause and, where there is one, the fix.
    pub message: String,
}

impl Failure {
    /// A failure with one of the reasons in [`reason`].
    pub fn new(reason: &str, message: impl Into<String>) -> Self {
        Self { reason: reason.to_owned(), message: message.into() }
    }

    /// That of a sidecar or launcher that cannot go on.
    pub fn runtime(message: impl Into<String>) -> Self {
        Self::new(reason::RUNTIME_FAILED, message)
    }

    /// That of a job whose `activeDeadlineSeconds` have passed.
    pub fn deadline_exceeded(seconds: u32) -> Self {
        Self::new(
            reason::DEADLINE_EXCEEDED,
            format!("the job has been active for {seconds} s, its activeDeadlineSeconds"),
        )
    }

    /// Whether it is the end of the job, and not only of one pod.
    pub fn ends_job(&self) -> bool {
        ![reason::INTERRUPTED, reason::POD_LOST, reason::STOPPED].contains(&self.reason.as_str())
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.reason, self.message)
    }
}

/// The reasons for which a pod ends. All but the last three end its job too.
pub mod reason {
    /// A trainer could not start, exited non-zero or was killed.
    pub const TRAINER_FAILED: &str = "TrainerFailed";
    /// A submitted job has tried to write to a working folder that nothing would keep.
    pub const READ_ONLY_FOLDER: &str = "ReadOnlyFolder";
    /// Ranks disagree on when or how to step.
    pub const UNEVEN_STEPS: &str = "UnevenSteps";
    /// Ranks built different models.
    pub const MODEL_MISMATCH: &str = "ModelMismatch";
    /// The model needs more memory or disk than a sidecar has.
    pub const DOES_NOT_FIT: &str = "DoesNotFit";
    /// The job has `device: cuda`, but a pod has no working driver, or too few GPUs.
    pub const NO_GPU: &str = "NoGpu";
    /// A trainer exited with a code that the job calls fatal.
    pub const POD_FAILURE_POLICY: &str = "PodFailurePolicy";
    /// The job has run for as long as it may.
    pub const DEADLINE_EXCEEDED: &str = "DeadlineExceeded";
    /// No step was taken within the step timeout.
    pub const STEP_TIMEOUT: &str = "StepTimeout";
    /// The job has settings for a sharded model, and its trainers made none.
    pub const NEVER_SHARDED: &str = "NeverSharded";
    /// The store cannot be written, or the checkpoint to resume from cannot be read.
    pub const CHECKPOINT_FAILED: &str = "CheckpointFailed";
    /// Some of the state is gone, and neither a copy nor a checkpoint has it.
    pub const STATE_LOST: &str = "StateLost";
    /// A sidecar cannot go on: it is out of memory, its disk has failed, or a peer broke the protocol.
    pub const RUNTIME_FAILED: &str = "RuntimeFailed";
    /// The pod was told to stop.
    pub const INTERRUPTED: &str = "Interrupted";
    /// The pod's sidecar is gone, or another pod has taken its place.
    pub const POD_LOST: &str = "PodLost";
    /// The roster asked for a checkpoint and an end.
    pub const STOPPED: &str = "Stopped";
}

/// How a job ended, as one pod saw it. The first failure reaches every pod, so they usually agree.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Outcome {
    /// The last progress, which a poll may have missed.
    pub progress: Progress,
    /// `None` if every rank of the job finished.
    pub failure: Option<Failure>,
}
