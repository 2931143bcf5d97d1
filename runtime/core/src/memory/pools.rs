//! The memory that a rank shares with its trainer, by purpose.

use std::ops::Range;

use crate::client::outbox::MAX_OPEN;
use crate::layout::packing::Chunk;
use crate::memory::pins::{MAX_SLAB_BYTES, MAX_SLABS};
use crate::memory::store::BufferStore;
use crate::{Config, Error, Field, PUSHES, Place, Sizes, SlabId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pool {
    /// The cache's equal blocks.
    Floating,
    /// The cache's room for chunks that are larger than a block.
    Fused,
    /// Chunks that one operator needs beyond what the cache holds.
    Overflow,
    /// Gradients on their way to a reduce.
    Gradients,
    /// Where NCCL makes sums that a gradient buffer cannot hold, and gathers what this rank does not want.
    Spare,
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

impl Chunk {
    /// Where the cache keeps it.
    pub fn pool(&self) -> Pool {
        if self.fused { Pool::Fused } else { Pool::Floating }
    }
}

/// One buffer store per pool. Slabs are added, and never taken away while a trainer may have them mapped.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pools {
    stores: [BufferStore; 5],
    slabs: usize,
    /// The newest slab of [`Pool::Spare`], which is the largest, and its size.
    spare: Option<(SlabId, usize)>,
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
        let widened = Pool::Gradients.among(chunks).filter(|_| config.has_gpu).filter_map(|chunk| {
            let dtype = config.dtype(chunk.dtype, Field::Gradient);
            (dtype != chunk.dtype).then(|| chunk.block_bytes_in(dtype))
        });
        let spare = widened.max().filter(|&bytes| self.spare(bytes).is_none());
        Pool::SIZED.into_iter().filter_map(slab).chain(spare.map(|bytes| (Pool::Spare, bytes))).collect()
    }

    /// The slabs to add so that the cache holds all of `chunks` at once.
    pub fn growth_for_all(&self, chunks: &[Chunk]) -> Vec<(Pool, usize)> {
        let slab = |pool: Pool| {
            let missing = pool.block_sizes(chunks).sum::<usize>().saturating_sub(self.capacity(pool));
            pool.block_sizes(chunks).max().filter(|_| missing > 0).map(|largest| (pool, missing.max(largest)))
        };
        [Pool::Floating, Pool::Fused].into_iter().filter_map(slab).collect()
    }

    /// The start of the spare slab, if that has so many bytes.
    pub fn spare(&self, bytes: usize) -> Option<Place> {
        self.spare.filter(|&(_, room)| bytes <= room).map(|(slab, _)| Place { slab, offset: 0 })
    }

    pub fn slabs(&self) -> Range<SlabId> {
        PUSHES + 1..PUSHES + 1 + self.slabs
    }

    /// Adds a slab, which the caller must have allocated.
    pub fn extend(&mut self, pool: Pool, bytes: usize) -> Result<SlabId, Error> {
        let slab = self.slabs().end;
        if slab >= MAX_SLABS || bytes > MAX_SLAB_BYTES {
            return Err(Error::Limit(format!(
                "a rank can share {MAX_SLABS} allocations of {MAX_SLAB_BYTES} bytes with its trainer; \
                 raise chunks.size or lower chunks.cacheSize"
            )));
        }
        self.slabs += 1;
        if pool == Pool::Spare {
            self.spare = Some((slab, bytes));
        }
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
