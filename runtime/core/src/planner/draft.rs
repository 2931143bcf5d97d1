//! A model that is packed on trial, and what a cache of any size would then cost.

use super::Planner;
use super::choice::{CacheReason, Choice, ChunkReason};
use crate::layout::packing::Chunk;
use crate::memory::pools::{Pool, wanted_bytes};
use crate::{ChunkId, Error, Manifest, Sizes};

pub(super) struct Draft {
    /// It has the model's chunks and state, but no pools for them.
    planner: Planner,
    first_new: ChunkId,
    chunk_bytes: usize,
}

impl Draft {
    pub fn new(planner: &Planner, manifest: &Manifest, chunk_bytes: usize) -> Result<Self, Error> {
        let mut planner = planner.clone();
        let Planner { config, parts, packing, budget, .. } = &mut planner;
        let chunks = packing.add(&manifest.tensors, chunk_bytes)?;
        let first_new = chunks.start;
        budget.foresee(config, packing, chunks, manifest.moments, &vec![packing.busiest(); *parts]);
        Ok(Self { planner, first_new, chunk_bytes })
    }

    pub fn finish(mut self, cache_bytes: usize) -> Result<Planner, Error> {
        for (pool, bytes) in self.growth(cache_bytes) {
            self.planner.pools.extend(pool, bytes)?;
            self.planner.budget.add_slab(bytes);
        }
        Ok(self.planner)
    }

    pub fn fits(&self, cache_bytes: usize) -> bool {
        let Planner { config, packing, .. } = &self.planner;
        let mut budget = self.planner.budget;
        self.growth(cache_bytes).into_iter().for_each(|(_, bytes)| budget.add_slab(bytes));
        config.room.has_memory_for(budget.needs(config, &packing.chunks))
    }

    /// How much of the pools is ever written to: of each block, no more than the longest chunk.
    pub fn touched_bytes(&self, cache_bytes: usize) -> usize {
        let Planner { config, packing, .. } = &self.planner;
        let touched = |pool: Pool| {
            let chunks = pool.among(&packing.chunks);
            let longest = chunks.clone().map(Chunk::bytes).max().unwrap_or(0);
            let reach: usize = chunks.clone().map(|chunk| chunk.block_bytes.min(longest)).sum();
            let blocks: usize = pool.block_sizes(&packing.chunks).sum();
            let wanted = wanted_bytes(pool, config, self.sizes(cache_bytes), &packing.chunks);
            let share = wanted as u128 * reach as u128 / blocks.max(1) as u128;
            chunks.map(Chunk::bytes).sum::<usize>().min(share as usize)
        };
        Pool::SIZED.into_iter().map(touched).sum()
    }

    /// The cache that is set, or else the largest with which the pools touch no more than `most_bytes`.
    pub fn cache_within(&self, most_bytes: usize) -> Option<usize> {
        let config = &self.planner.config;
        let is_modest = |bytes| self.touched_bytes(bytes) <= most_bytes;
        config.cache_bytes.or_else(|| self.largest_cache(config.most_cache_bytes(), is_modest))
    }

    /// The largest cache up to `most_bytes` that passes a test, which all smaller ones then pass too. One that is
    /// set is not made smaller.
    pub fn largest_cache(&self, most_bytes: usize, passes: impl Fn(usize) -> bool) -> Option<usize> {
        if passes(most_bytes) {
            return Some(most_bytes);
        }
        if self.planner.config.cache_bytes.is_some() || !passes(0) {
            return None;
        }
        let (mut good, mut bad) = (0, most_bytes.div_ceil(self.chunk_bytes));
        while bad - good > 1 {
            let blocks = good.midpoint(bad);
            *(if passes(blocks * self.chunk_bytes) { &mut good } else { &mut bad }) = blocks;
        }
        Some(good * self.chunk_bytes)
    }

    /// `bound` is what keeps an `auto` cache from growing, should it not hold every weight.
    pub fn choice(&self, cache_bytes: usize, chunk_reason: ChunkReason, bound: CacheReason) -> Choice {
        let Planner { config, packing, .. } = &self.planner;
        let sizes = self.sizes(cache_bytes);
        let wanted = |pool| wanted_bytes(pool, config, sizes, &packing.chunks);
        let cached_bytes = wanted(Pool::Floating) + wanted(Pool::Fused);
        let all_blocks: usize = packing.live_chunks().map(|chunk| packing.chunks[chunk].block_bytes).sum();
        let new = &packing.chunks[self.first_new..];
        let blocks: usize = new.iter().map(|chunk| chunk.block_bytes).sum();
        let padding = blocks - new.iter().map(Chunk::bytes).sum::<usize>();
        Choice {
            pool_bytes: cached_bytes + wanted(Pool::Gradients),
            sizes,
            cached_bytes,
            padding_percent: (100.0 * padding as f64 / blocks.max(1) as f64).round() as u8,
            chunk_reason,
            cache_reason: match config.cache_bytes {
                Some(_) => CacheReason::Set,
                None if cached_bytes == all_blocks => CacheReason::Whole,
                None => bound,
            },
        }
    }

    fn sizes(&self, cache_bytes: usize) -> Sizes {
        Sizes { chunk_bytes: self.chunk_bytes, cache_bytes }
    }

    fn growth(&self, cache_bytes: usize) -> Vec<(Pool, usize)> {
        let Planner { config, packing, pools, .. } = &self.planner;
        pools.growth(config, self.sizes(cache_bytes), &packing.chunks, self.first_new)
    }
}
