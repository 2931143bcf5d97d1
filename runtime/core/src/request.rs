//! What a trainer asks of its chunk manager, and what it is told.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{
    Batch, ChunkId, CustomIo, Deleted, Field, IdSet, Manifest, Note, OptimizerId, Place, Position, Rank,
    Step, TableId, TableLayout, TableSpec, TensorId,
};

/// Elements of a tensor's weights or moments, to pass through the window in fp32.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    /// The tensor.
    pub tensor: TensorId,
    /// [`Field::Master`], which stands for the working weights where there is no master, or a moment.
    /// A read may also name [`Field::Gradient`].
    pub field: Field,
    /// The elements, in the order of the tensor's memory.
    pub range: Range<usize>,
}

/// Something that ranks can only do together. All must make the same calls in the same order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Call {
    /// Adds a model, whose weights are zero until written, unless the job has it from before. Answered by [`Answer::Registered`].
    Register(Manifest),
    /// Stores what the first rank of the slice has in its window.
    Write {
        /// Where it goes.
        access: Access,
        /// For a moment, how often it has been updated.
        steps: u64,
    },
    /// Gives these tensors, and the others of their chunks, fp32 masters if they have none.
    Widen(IdSet),
    /// Moves the first tensor of each pair towards the second, by this share of the way. It uses the window.
    Lerp(Vec<(TensorId, TensorId)>, f32),
    /// Copies so many bytes from the window of the slice's first rank to the windows of the others.
    Share(usize),
    /// Scales gradients down to a norm. Answered by [`Answer::Norm`].
    Clip {
        /// Whose gradients.
        tensors: IdSet,
        /// Those of them that another slice has too, and counts in the norm.
        replicated: IdSet,
        /// The largest norm that is left alone.
        max_norm: f64,
    },
    /// Makes gradients final and measures each. Ranks that make another call take part too, so one may make
    /// this alone. Answered by [`Answer::Gradients`].
    Inspect(IdSet),
    /// Multiplies gradients.
    Scale {
        /// Whose gradients.
        tensors: IdSet,
        /// By how much.
        factor: f32,
    },
    /// Makes gradients final, for trainers that compute a step themselves. Answered by [`Answer::Gradients`], with
    /// no norms, and with no gradients if the step is going to be skipped.
    BeginStep {
        /// Whose step.
        optimizer: OptimizerId,
        /// Its parameters.
        tensors: IdSet,
        /// Its settings, which ranks must agree on, a line for each.
        settings: String,
    },
    /// Puts the drafts of [`CustomIo::WriteState`] into effect, outside a step.
    Install,
    /// Updates weights, consumes their gradients and commits pushes, with the loop state as noted so far.
    /// Answered by [`Answer::Stepped`].
    Step(Step),
    /// Adds a History table of zeros, unless the job has it from before. Answered by [`Answer::Table`].
    CreateTable(TableSpec),
    /// Commits the pushes to a table.
    Flush(TableId),
    /// The trainer has exited. Its launcher says so, not the trainer.
    Exit,
}

/// How many `torch.distributed` collectives a rank has started in one process group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Started {
    /// The group's name, which its members share.
    pub group: String,
    /// The count.
    pub collectives: u64,
}

/// A rank that is blocked in the last collective that it started.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parked {
    /// The rank.
    pub rank: Rank,
    /// The function that it is in.
    pub function: String,
    /// The collective.
    pub at: Started,
}

/// A trainer's request. After one that is answered, it sends nothing until it has the answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// An operator found these chunks in the pin table.
    Use(Vec<ChunkId>),
    /// An operator waits for these chunks. [`Answer::Lent`] leaves them pinned.
    Need(Vec<ChunkId>),
    /// Asks for a buffer for gradients of a chunk. Answered by [`Answer::Lent`].
    Open(ChunkId),
    /// Gives that buffer back, holding the gradients of these tensors.
    Offer(ChunkId, IdSet),
    /// Waits until every offer is in a reduce that is queued on the GPU. Answered by [`Answer::Done`].
    AwaitReduces,
    /// So many bytes of the GPU are free, now that the trainer's activations have taken theirs.
    Room(usize),
    /// `zero_grad()` was called on these tensors after a backward pass.
    Discard(IdSet),
    /// Fills the window. Answered by [`Answer::Read`].
    Read(Access),
    /// A write is answered by [`Answer::Done`], and a read by [`Answer::Read`] with the blob's size.
    Custom(CustomIo),
    /// Starts to fill in the rows of a batch in [`SLOTS`].
    Pull(Batch),
    /// Waits for the pull at this offset. Answered by [`Answer::Done`].
    AwaitPull(usize),
    /// Asks for [`PUSHES`], to hold these batches until the next step or flush. Answered by [`Answer::Done`].
    Stage(Vec<Batch>),
    /// Waits for the other ranks to make the same call.
    Meet(Call, Vec<Started>),
    /// Changes the trainer's loop state, for its next step or end of an iteration.
    Note(Note),
    /// The iteration that took the last step is over.
    EndIteration,
    /// Asks for this page of the loop state to go on from. Answered by [`Answer::Recalled`].
    Recall(usize),
    /// The trainer is stuck in `torch.distributed`.
    Parked(Parked),
    /// The trainer is about to exit, and can launch no more NCCL calls. Answered by [`Answer::Done`].
    Leave,
    /// The trainer will never use this model again. Models are numbered in order of registration.
    Delete(usize, Deleted),
    /// Answered by [`Answer::Deleted`].
    ListDeleted,
    /// An optimizer that is not sharded has applied gradients: what they were of, and their checksum.
    Unsharded(String, u64),
    /// Answered by [`Answer::Stats`].
    Stats,
}

/// The answer to a [`Request`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// The call is done.
    Done,
    /// Where each of the new tensors lies. Tensors are numbered in order, across models.
    Registered(Vec<Position>),
    /// The new table.
    Table(TableLayout),
    /// Where each chunk or buffer is.
    Lent(Vec<Place>),
    /// The window is filled. For a moment, this is how often it has been updated. For a gradient, it is zero if
    /// the sum has changed since it was inspected. For weights, it is zero unless they have a master.
    Read(u64),
    /// The result of [`Call::Inspect`].
    Gradients {
        /// Those that any rank has. There may be more than were asked for.
        held: Vec<MeanGradient>,
        /// Whether some rank made another call.
        is_alone: bool,
    },
    /// The norm of the gradients before clipping.
    Norm(f64),
    /// The page, unless there are fewer.
    Recalled(Option<Note>),
    /// The step is prepared, or skipped on every rank. Whatever the trainer does next sees its result.
    Stepped(Clock),
    /// The models that the job has deleted, by number.
    Deleted(BTreeMap<usize, Deleted>),
    /// The counters.
    Stats(Stats),
}

/// The mean of the ranks' gradients of one tensor.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MeanGradient {
    /// The tensor.
    pub tensor: TensorId,
    /// Its 2-norm.
    pub norm: f64,
    /// What turns the values that a read gives into the mean.
    pub factor: f32,
}

/// How far training has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Clock {
    /// Iterations that stepped an optimizer.
    pub step: u64,
    /// Optimizer steps that were skipped because a gradient was not finite.
    pub skipped_steps: u64,
    /// What the next loss must be multiplied by.
    pub loss_scale: f32,
}

/// What one rank has done so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stats {
    /// Chunks gathered by the whole group at once.
    pub collective_gathers: u64,
    /// Chunks gathered for this rank but not for all.
    pub partial_gathers: u64,
    /// Operators that found their chunks gathered, but for repeats of the last.
    pub cache_hits: u64,
    /// Those that had to wait.
    pub cache_misses: u64,
    /// How long the trainer was blocked.
    pub waits: Waits,
    /// Chunks that lost their block to another.
    pub evictions: u64,
    /// Times that gradients were reduced without a rank that was late.
    pub deadlines: u64,
    /// Time spent applying optimizers, reads and writes of the disk included.
    pub update_seconds: f64,
    /// Gathers and reduces that went through NCCL.
    pub nccl_calls: u64,
    /// The size of their arrays.
    pub nccl_bytes: u64,
    /// Weights, gradients and History rows sent to other ranks' sidecars, and so not through NCCL.
    pub sent_bytes: u64,
    /// Weights, gradients, optimizer state and History rows kept here, copies included.
    pub state_bytes: u64,
    /// Those of them that rest on disk.
    pub disk_bytes: u64,
    /// All that is allocated in the host's memory, the cache included.
    pub host_bytes: u64,
    /// The same for the GPU.
    pub gpu_bytes: u64,
    /// The first parameter whose gradient was not finite, when any last was not.
    pub non_finite: Option<String>,
    /// Each chunk, in order.
    pub chunks: Vec<ChunkStats>,
}

/// Seconds that a trainer has waited, by what for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Waits {
    /// Weights or rows to arrive, which includes an update that is still running.
    pub weights: f64,
    /// Gradients to leave.
    pub gradients: f64,
    /// The other ranks, at a clip, a step or a commit.
    pub ranks: f64,
}

/// The condition of one chunk.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChunkStats {
    /// The share of the chunk that holds weights.
    pub utilisation: f64,
    /// Whether this rank's part of its gradients held an infinity or NaN when they were last measured.
    pub non_finite: bool,
}
