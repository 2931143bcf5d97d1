//! The messages between a sidecar and the trainers and launcher of its pod, over one Unix socket.
//!
//! A client opens a [`Connection`] with a [`Hello`], which decides what is spoken next. The links between
//! sidecars use the same [`frame`]s and [`server`].

mod connection;
pub mod frame;
pub mod nccl;
mod recorder;
pub mod server;

use std::net::SocketAddr;

pub use connection::Connection;
pub use recorder::{Recorded, Recorder, Timer};
use serde::{Deserialize, Serialize};
use shardkeep_core::{Answer, Clock, Dtype, Grid, Rank, Request, SlabId};
use shardkeep_device::cuda::Uuid;
use shardkeep_pod::{Failure, Outcome, Progress};

/// Rises with any change to these messages, or to the types of `shardkeep_core` in them.
pub const VERSION: u32 = 5;

/// The variable in which a launcher gives its trainers the path of the socket.
pub const SOCKET_VARIABLE: &str = "SHARDKEEP_SOCKET";

/// The variable that names the file in which a trainer lists its imports, if its launcher holds a standby.
pub const IMPORTS_VARIABLE: &str = "SHARDKEEP_IMPORTS";

/// The variable that names the file in which a trainer says how it exits.
pub const EXIT_VARIABLE: &str = "SHARDKEEP_EXIT_FILE";

/// Who is calling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hello {
    /// The pod's launcher, which speaks [`FromLauncher`] and [`ToLauncher`].
    Launcher,
    /// The trainer of this local rank, which speaks [`FromTrainer`] and [`ToTrainer`].
    Trainer(usize),
    /// That trainer's NCCL thread, which speaks the messages of [`nccl`].
    Nccl(usize),
    /// Any process of this local rank, such as a data loader's worker. It is sent an [`Identity`].
    Visitor(usize),
}

/// A rank's place in its job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The rank.
    pub rank: Rank,
    /// All ranks.
    pub grid: Grid,
    /// The type of the working weights.
    pub precision: Dtype,
    /// The GPU that its sidecar has for it, if the job has any.
    pub gpu: Option<Uuid>,
}

/// What a trainer sends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromTrainer {
    /// A request for the chunk manager.
    Request(Request),
    /// Asks for a slab. Answered by [`ToTrainer::HostSlab`] or [`ToTrainer::GpuSlab`].
    Map(SlabId),
    /// Chunks have lost their pins, some time after their last use.
    Unpinned,
    /// Reports metrics.
    Log(Vec<(String, f64)>),
    /// Reports how much of the training loop is done, from 0 to 1.
    Done(f64),
    /// Starts or stops the recording of what the sidecar does for this rank.
    Record(bool),
    /// Takes what has been recorded so far. Answered by [`ToTrainer::Recorded`].
    TakeRecorded,
    /// Fails the job with no restart, after its last checkpoint. Answered by [`ToTrainer::Failed`].
    Fail(Failure),
}

/// What a trainer is sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToTrainer {
    /// The first message. The pin table's file descriptor follows.
    Welcome {
        /// How far training has come.
        clock: Clock,
        /// Whether its [`Identity`] has a GPU.
        has_gpu: bool,
    },
    /// The chunk manager's answer.
    Answer(Answer),
    /// The slab's file descriptor follows.
    HostSlab,
    /// The same, for so many bytes of the GPU.
    GpuSlab(usize),
    /// The last message: the job has failed, or this connection is refused.
    Failed(Failure),
    /// The sidecar's spans.
    Recorded(Recorded),
}

/// The trainers that a launcher must start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    /// The pod's index. Its first rank is `pod * ranks_per_pod`.
    pub pod: usize,
    /// How many trainers each pod runs.
    pub ranks_per_pod: usize,
    /// How many trainers the job runs.
    pub world_size: usize,
    /// Where rank 0 serves `torch.distributed`.
    pub master: SocketAddr,
    /// Whether the job keeps even its weights on disk, to fit in memory.
    pub is_short_of_memory: bool,
    /// How often the job's trainers have been restarted.
    pub restarts: u32,
    /// How often they may be at one step.
    pub max_restarts: u32,
    /// Whether no trainers have run before.
    pub is_first: bool,
    /// A name for the job that no other has.
    pub run_id: String,
    /// As in [`Identity`].
    pub precision: Dtype,
    /// As in [`Identity`].
    pub has_gpu: bool,
    /// Whether to hold an interpreter ready for the next restart.
    pub holds_standby: bool,
    /// The exit codes that fail the job at once.
    pub fatal_codes: Vec<u8>,
}

/// What a launcher sends. Hanging up counts as a crash, after which another may take its place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromLauncher {
    /// The trainer of this local rank has exited with status 0.
    Finished(usize),
    /// A trainer has exited otherwise.
    Crashed(Failure),
    /// A trainer cannot be started, or has exited with a fatal code, which fails the job.
    Failed(Failure),
    /// The answer to [`ToLauncher::Stop`]: no trainer is left.
    Idle,
    /// The pod must stop. Answered by [`ToLauncher::End`], after a checkpoint if one is due.
    Leave(Failure),
    /// The sidecar has said nothing for a while.
    Ping,
}

/// What a launcher is sent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToLauncher {
    /// Every sidecar of the job is connected.
    Start(Assignment),
    /// The trainers have made their first commit.
    Trained(Progress),
    /// Something for the log.
    Say(String),
    /// The trainers should show where they are, and go on.
    DumpStacks,
    /// The trainers must be killed, for a restart or a checkpoint.
    Stop {
        /// Whether they should first show where they are.
        dumps_stacks: bool,
    },
    /// The answer to a `Ping`.
    Pong,
    /// The last message, which may come without a `Start`.
    End(Outcome),
}
