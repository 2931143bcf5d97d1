//! The settings of a job that reach the chunk manager.

use serde::{Deserialize, Serialize};

use crate::job::dtype::ALIGN_ELEMENTS;
use crate::memory::store::ALIGN_BYTES;
use crate::{Buffer, Dtype, Field, Grid, PUSHES, Role, Room};

/// The most that `auto` takes. The planner picks within these.
const AUTO_CHUNK_BYTES: usize = 16 << 20;
const AUTO_CACHE_BYTES: usize = 1 << 30;

/// NCCL reaches its full bandwidth only on large arrays.
const AUTO_CHUNK_BYTES_ON_GPU: usize = 128 << 20;

/// On a GPU that is only until the first step has shown how much room the activations leave.
const AUTO_CACHE_BYTES_ON_GPU: usize = 4 << 30;

/// A job that keeps even its weights on disk is short of memory.
const AUTO_CACHE_BYTES_OFFLOADED: usize = 128 << 20;

/// Under a memory limit, `auto` gives the cache one part in so many.
const AUTO_CACHE_SHARE: usize = 8;
const AUTO_CACHE_SHARE_ON_GPU: usize = 16;

/// How a chunk is divided among the members of a shard group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Layout {
    /// Every member keeps an equal part.
    #[default]
    Sharded,
    /// One member keeps it whole.
    Owner,
}

/// What rests off the device. Each includes the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Offload {
    /// Everything is in the device's memory.
    #[default]
    Nothing,
    /// Master weights, moments and History tables.
    Optimizer,
    /// Working weights and gradients too.
    Everything,
}

/// Where a buffer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// In the memory of the rank's GPU.
    Gpu,
    /// In the host's memory.
    Host,
    /// In the offload file.
    Disk,
}

/// The slots through which bytes move to and from the disk, and History rows to the trainer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IoPool {
    /// How many transfers can be under way.
    pub size: usize,
    /// The size asked for each slot's buffer.
    pub wanted_buffer_bytes: usize,
}

impl IoPool {
    /// Enough for some pages of every field of an update, and a multiple of any page.
    const BUFFER_GRAIN_BYTES: usize = 128 << 10;

    /// The size of each slot's buffer.
    pub fn buffer_bytes(self) -> usize {
        self.wanted_buffer_bytes.max(1).next_multiple_of(Self::BUFFER_GRAIN_BYTES)
    }

    pub(crate) fn bytes(self) -> usize {
        self.size * self.buffer_bytes()
    }
}

/// `chunks.size` and `chunks.cacheSize`, with `auto` worked out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Sizes {
    /// The size of a chunk.
    pub chunk_bytes: usize,
    /// Room for gathered floating chunks, and as much again for fused ones.
    pub cache_bytes: usize,
}

/// A rank's settings. All but the room are the same for the whole job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// How the ranks are arranged.
    pub grid: Grid,
    /// Whether each rank computes on a GPU.
    pub has_gpu: bool,
    /// The type of the working weights.
    pub precision: Dtype,
    /// The size of a chunk; `None` for `auto`.
    pub chunk_bytes: Option<usize>,
    /// Room for gathered chunks, per rank; `None` for `auto`.
    pub cache_bytes: Option<usize>,
    /// How chunks are divided.
    pub layout: Layout,
    /// Whether gradients are summed in fp32 rather than in the type of their weights.
    pub reduce_in_fp32: bool,
    /// What rests off the device.
    pub offload: Offload,
    /// Where that is.
    pub offload_tier: Tier,
    /// How it moves.
    pub io_pool: IoPool,
    /// What this rank's sidecar may use.
    pub room: Room,
}

impl Config {
    /// The defaults of a TrainingJob, on `grid`.
    pub fn new(grid: Grid) -> Self {
        Self {
            grid,
            has_gpu: false,
            precision: Dtype::Fp32,
            chunk_bytes: None,
            cache_bytes: None,
            layout: Layout::default(),
            reduce_in_fp32: false,
            offload: Offload::default(),
            offload_tier: Tier::Disk,
            io_pool: IoPool { size: 4, wanted_buffer_bytes: 8 << 20 },
            room: Room::ANY,
        }
    }

    /// Where `buffer` is.
    pub fn tier(&self, buffer: Buffer) -> Tier {
        let device = if self.has_gpu { Tier::Gpu } else { Tier::Host };
        let (least_offload, otherwise) = match buffer {
            Buffer::State(_, Field::Master | Field::Moment(..), _) => (Offload::Optimizer, device),
            Buffer::State(_, Field::Working | Field::Gradient, _) => (Offload::Everything, device),
            Buffer::Table(..) | Buffer::Blob(_) | Buffer::Old(_) => (Offload::Optimizer, Tier::Host),
            Buffer::Slab(..=PUSHES) | Buffer::Staged | Buffer::OldRows(_) | Buffer::Scratch => {
                return Tier::Host;
            }
            Buffer::Slab(_) => return device,
        };
        if self.offload >= least_offload { self.offload_tier } else { otherwise }
    }

    /// Whether a trainer maps `buffer` on its GPU. It never maps master weights or moments.
    pub fn is_mapped(&self, buffer: Buffer) -> bool {
        matches!(buffer, Buffer::Slab(_) | Buffer::State(_, Field::Working | Field::Gradient, _))
            && self.tier(buffer) == Tier::Gpu
    }

    /// Whether it may write there too. A crash drops whatever these buffers hold.
    pub fn is_writable(&self, buffer: Buffer) -> bool {
        self.is_mapped(buffer) && !matches!(buffer, Buffer::State(_, Field::Working, _))
    }

    /// Where this field of every chunk is.
    pub fn tier_of(&self, field: Field) -> Tier {
        self.tier(Buffer::State(0, field, 0))
    }

    /// NCCL needs a chunk's parts to be equal, so on a GPU a block has room for the last one to be padded.
    pub(crate) fn slack_bytes(&self) -> usize {
        let is_padded = self.has_gpu && self.layout == Layout::Sharded;
        usize::from(is_padded) * self.grid.size(Role::Shard) * ALIGN_ELEMENTS * Dtype::Fp32.bytes()
    }

    /// What is set, or else the most that `auto` takes.
    pub(crate) fn most_chunk_bytes(&self) -> usize {
        let auto = if self.has_gpu { AUTO_CHUNK_BYTES_ON_GPU } else { AUTO_CHUNK_BYTES };
        self.chunk_bytes.unwrap_or(auto).next_multiple_of(ALIGN_BYTES)
    }

    /// The same for the cache.
    pub(crate) fn most_cache_bytes(&self) -> usize {
        let (auto, share) = match self.has_gpu {
            true => (AUTO_CACHE_BYTES_ON_GPU, self.room.gpu_bytes / AUTO_CACHE_SHARE_ON_GPU),
            false => (AUTO_CACHE_BYTES, self.room.ram_bytes / self.room.ranks / AUTO_CACHE_SHARE),
        };
        let auto = if self.offload == Offload::Everything { AUTO_CACHE_BYTES_OFFLOADED } else { auto };
        self.cache_bytes.unwrap_or(auto.min(share))
    }

    /// The type of a field of a chunk whose weights are `working`.
    pub(crate) fn dtype(&self, working: Dtype, field: Field) -> Dtype {
        match field {
            Field::Gradient if self.reduce_in_fp32 => Dtype::Fp32,
            Field::Working | Field::Gradient => working,
            Field::Master | Field::Moment(..) => Dtype::Fp32,
        }
    }
}
