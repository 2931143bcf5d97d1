//! What a rank needs of its sidecar's GPUs, memory and disk.

use std::ops::Range;

use crate::layout::packing::{Chunk, Packing};
use crate::{Buffer, ChunkId, Config, Field, Member, Offload, PUSHES, Role, Room, Tier, WINDOW_BYTES};

/// What a rank needs beyond its buffers: code, stacks, sockets and metadata.
const OVERHEAD_BYTES: usize = 32 << 20;

/// What the driver takes of the host for a context. It is an estimate, which `make gpu-check` puts to the test.
const CUDA_CONTEXT_BYTES: usize = 256 << 20;

/// One buffer of each kind that has a tier of its own under some settings. The first three are state.
const KINDS: [Buffer; 5] = [
    Buffer::State(0, Field::Master, 0),
    Buffer::State(0, Field::Working, 0),
    Buffer::Table(0, 0),
    Buffer::Scratch,
    Buffer::Slab(PUSHES + 1),
];
const NAMES: [&str; KINDS.len()] = [
    "master weights and moments",
    "working weights and gradients",
    "other state, and History",
    "IO pool, scratch and overhead",
    "cache and gradient buffers",
];
const POOLS: usize = 4;

/// A rank's bytes, by kind.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ledger([usize; KINDS.len()]);

impl Ledger {
    pub fn add(&mut self, buffer: Buffer, bytes: usize) {
        let entry = self.entry(buffer);
        *entry = entry.saturating_add(bytes);
    }

    pub fn remove(&mut self, buffer: Buffer, bytes: usize) {
        let entry = self.entry(buffer);
        *entry = entry.saturating_sub(bytes);
    }

    fn entry(&mut self, buffer: Buffer) -> &mut usize {
        let kind = match buffer {
            Buffer::State(_, Field::Master | Field::Moment(..), _) => 0,
            Buffer::State(..) => 1,
            Buffer::Table(..) | Buffer::Blob(_) | Buffer::Old(_) => 2,
            Buffer::Scratch | Buffer::Staged | Buffer::OldRows(_) | Buffer::Slab(..=PUSHES) => 3,
            Buffer::Slab(_) => POOLS,
        };
        &mut self.0[kind]
    }

    pub fn state_bytes(&self) -> usize {
        self.0[..3].iter().copied().fold(0, usize::saturating_add)
    }

    pub fn bytes_in(&self, tier: Tier, config: &Config) -> usize {
        let there = self.entries(config).filter(|&(_, place, _)| place == tier);
        there.map(|(.., bytes)| bytes).fold(0, usize::saturating_add)
    }

    /// What each kind is called, where it is, and its bytes.
    pub fn entries(&self, config: &Config) -> impl Iterator<Item = (&'static str, Tier, usize)> {
        (0..KINDS.len()).map(|kind| (NAMES[kind], config.tier(KINDS[kind]), self.0[kind]))
    }
}

/// What a rank has allocated, and what it will have once it has trained.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Budget {
    pub allocated: Ledger,
    pub foreseen: Ledger,
}

impl Budget {
    /// Counts the state that the parts of these members will have in `chunks`.
    pub fn foresee(
        &mut self,
        config: &Config,
        packing: &Packing,
        chunks: Range<ChunkId>,
        moments: usize,
        parts: &[Member],
    ) {
        trained_state(config, packing, chunks, moments, parts)
            .for_each(|(buffer, bytes)| self.foreseen.add(buffer, bytes));
    }

    /// Undoes [`foresee`](Self::foresee).
    pub fn forget(
        &mut self,
        config: &Config,
        packing: &Packing,
        chunks: Range<ChunkId>,
        moments: usize,
        parts: &[Member],
    ) {
        trained_state(config, packing, chunks, moments, parts)
            .for_each(|(buffer, bytes)| self.foreseen.remove(buffer, bytes));
    }

    pub fn add_all(&mut self, more: &Ledger) {
        KINDS.iter().zip(more.0).for_each(|(&buffer, bytes)| self.allocated.add(buffer, bytes));
    }

    pub fn add_slab(&mut self, bytes: usize) {
        self.allocated.add(KINDS[POOLS], bytes);
    }

    /// What is left to count if the models are added again. They had pools of `pool_bytes`.
    pub fn before_models(mut self, pool_bytes: usize) -> Self {
        self.foreseen.0[..2].fill(0);
        self.allocated.0[POOLS] = self.allocated.0[POOLS].saturating_sub(pool_bytes);
        self
    }

    /// What no number of ranks would make smaller.
    pub fn without_state(mut self) -> Self {
        self.foreseen.0[..3].fill(0);
        self.allocated.0[..3].fill(0);
        self
    }

    /// A rank's share of the memory that is left over. It is cautious, as trainers may draw on the same.
    pub fn spare_bytes(&self, config: &Config, chunks: &[Chunk]) -> usize {
        config.room.ram_bytes.saturating_sub(self.needs(config, chunks).ram_bytes) / config.room.ranks / 4
    }

    /// The larger of the two, and what every rank needs besides.
    pub fn peak(&self, config: &Config, chunks: &[Chunk]) -> Ledger {
        let mut ledger =
            Ledger(std::array::from_fn(|kind| self.allocated.0[kind].max(self.foreseen.0[kind])));
        let pools = usize::from(config.tier(KINDS[0]) == Tier::Disk) + usize::from(config.has_gpu);
        let overhead = OVERHEAD_BYTES + usize::from(config.has_gpu) * CUDA_CONTEXT_BYTES;
        let extra = pools * config.io_pool.bytes() + scratch_bytes(config, chunks) + overhead;
        ledger.add(Buffer::Scratch, extra);
        ledger
    }

    /// The room of a sidecar whose ranks are all like this one.
    pub fn needs(&self, config: &Config, chunks: &[Chunk]) -> Room {
        let (ledger, ranks) = (self.peak(config, chunks), config.room.ranks);
        Room {
            gpu_bytes: ledger.bytes_in(Tier::Gpu, config),
            ram_bytes: ledger.bytes_in(Tier::Host, config).saturating_mul(ranks),
            disk_bytes: ledger.bytes_in(Tier::Disk, config).saturating_mul(ranks),
            ..config.room
        }
    }
}

/// The buffers that `chunks` have once they have trained, each with its bytes in the parts of these members.
fn trained_state(
    config: &Config,
    packing: &Packing,
    chunks: Range<ChunkId>,
    moments: usize,
    parts: &[Member],
) -> impl Iterator<Item = (Buffer, usize)> {
    chunks.flat_map(move |id| {
        let chunk = &packing.chunks[id];
        let elements: usize = parts.iter().map(|&member| packing.part(id, member).len()).sum();
        chunk.fields(moments).map(move |field| {
            (Buffer::State(id, field, 0), elements * config.dtype(chunk.dtype, field).bytes())
        })
    })
}

/// The most that one exchange passes through the host on its way from or to another tier.
fn scratch_bytes(config: &Config, chunks: &[Chunk]) -> usize {
    let field_bytes = |chunk: &Chunk| chunk.len * config.dtype(chunk.dtype, Field::Gradient).bytes();
    let copies = if config.has_gpu || config.grid.size(Role::Replicate) > 1 { 2 } else { 1 };
    match config.offload {
        Offload::Nothing if !config.has_gpu => 0,
        Offload::Optimizer if !config.has_gpu => WINDOW_BYTES,
        _ => chunks
            .iter()
            .filter(|chunk| !chunk.is_deleted)
            .map(|chunk| copies * field_bytes(chunk))
            .fold(WINDOW_BYTES, usize::max),
    }
}
