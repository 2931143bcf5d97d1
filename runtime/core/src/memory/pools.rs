//! The memory that a rank shares with its trainer, by purpose.

use crate::layout::packing::Chunk;
use crate::memory::pins::{MAX_SLAB_BYTES, MAX_SLABS};
use crate::memory::store::BufferStore;
use crate::update::outbox::MAX_OPEN;
use crate::{Config, Error, PUSHES, Place, Sizes, SlabId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pool {
    /// The cache's equal blocks.
    Floating,
    /// The cache's room for chunks that are larger than a block.
    Fused,
    /// Chunks that one operator needs beyond what the cache holds.
    Overflow,
    /// Gradients on their way to a reduce.
    Gradients,
    /// Sums that NCCL cannot make in a gradient buffer.
    Sums,
}

impl Pool {
    /// Those that are sized when a model arrives.
    pub const SIZED: [Self; 3] = [Self::Floating, Self::Fused, Self::Gradients];

    /// Those of `chunks` that belong here.
    pub fn among(self, chunks: &[Chunk]) -> impl Iterator<Item = &Chunk> + Clone {
        let belongs = move |chunk: &&Chunk| {
            if self == Self::Gradients { chunk.trainable } else { chunk.pool() == self }
        };
        chunks.iter().filter(|chunk| !chunk.is_deleted).filter(belongs)
    }

    /// The room that each of them takes.
    pub fn block_sizes(self, chunks: &[Chunk]) -> impl Iterator<Item = usize> {
        self.among(chunks).map(|chunk| chunk.block_bytes)
    }
}

/// One buffer store per pool. Slabs are added, and never taken away while a trainer may have them mapped.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pools {
    stores: [BufferStore; 5],
    slabs: usize,
}

impl Pools {
    pub fn capacity(&self, pool: Pool) -> usize {
        self.stores[pool as usize].capacity()
    }

    pub fn total_capacity(&self) -> usize {
        self.stores.iter().map(BufferStore::capacity).sum()
    }

    /// The slabs to add so that the pools suit all chunks, of which those from `first_new` have just been added.
    pub fn growth(
        &self,
        config: &Config,
        sizes: Sizes,
        chunks: &[Chunk],
        first_new: usize,
    ) -> Vec<(Pool, usize)> {
        let slab = |pool: Pool| {
            let largest = pool.block_sizes(&chunks[first_new..]).max()?;
            let missing = wanted_bytes(pool, config, sizes, chunks).saturating_sub(self.capacity(pool));
            // The slabs of deleted models may have the room, but only in smaller pieces.
            let is_short = missing > 0 || self.stores[pool as usize].largest_slab() < largest;
            is_short.then_some((pool, missing.max(largest)))
        };
        Pool::SIZED.into_iter().filter_map(slab).collect()
    }

    /// Adds a slab, which the caller must have allocated.
    pub fn extend(&mut self, pool: Pool, bytes: usize) -> Result<SlabId, Error> {
        let slab = PUSHES + 1 + self.slabs;
        if slab >= MAX_SLABS || bytes > MAX_SLAB_BYTES {
            return Err(Error::Limit(format!(
                "a rank can share {MAX_SLABS} allocations of {MAX_SLAB_BYTES} bytes with its trainer; \
                 raise chunks.size or lower chunks.cacheSize"
            )));
        }
        self.slabs += 1;
        self.stores[pool as usize].extend(slab, bytes);
        Ok(slab)
    }

    pub fn insert(&mut self, pool: Pool, bytes: usize) -> Option<Place> {
        self.stores[pool as usize].insert(bytes)
    }

    pub fn erase(&mut self, pool: Pool, place: Place) {
        self.stores[pool as usize].erase(place);
    }
}

/// The size of a pool for these chunks: within its allowance, but at least for the two largest, so that one can be
/// on its way while another is in use.
pub(crate) fn wanted_bytes(pool: Pool, config: &Config, sizes: Sizes, chunks: &[Chunk]) -> usize {
    let mut blocks: Vec<_> = pool.block_sizes(chunks).collect();
    blocks.sort_unstable_by(|a, b| b.cmp(a));
    let block = sizes.chunk_bytes + config.slack_bytes();
    let allowance = match pool {
        Pool::Gradients => MAX_OPEN * block + blocks.first().unwrap_or(&0),
        _ => (sizes.cache_bytes / sizes.chunk_bytes).saturating_mul(block),
    };
    blocks.iter().sum::<usize>().min(allowance.max(blocks.iter().take(2).sum()))
}
