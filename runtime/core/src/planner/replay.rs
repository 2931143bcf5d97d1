//! Plays a step through the cache, and counts what moves.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::Planner;
use crate::layout::packing::Chunk;
use crate::memory::cache::{Block, Cache, State};
use crate::memory::forecast::Forecast;
use crate::memory::pools::{Pool, Pools};
use crate::{ChunkId, Config, Role, TensorId};

/// How fast ranks reach each other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Links {
    /// What one rank can send.
    pub bytes_per_second: f64,
    /// The time of one hop.
    pub latency_seconds: f64,
}

impl Links {
    /// What a job assumes. If it measured them, two runs might pick different chunks, and differ in their last bits.
    pub fn usual(config: &Config) -> Self {
        match config.has_gpu {
            true => Self { bytes_per_second: 100e9, latency_seconds: 1e-4 },
            false => Self { bytes_per_second: 2e9, latency_seconds: 1e-4 },
        }
    }
}

/// What a shard group exchanges in a steady step of one forward and one backward pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StepTraffic {
    /// How many chunks are gathered.
    pub gathers: usize,
    /// Their size.
    pub gathered_bytes: usize,
    /// How many chunks of gradients are reduced.
    pub reduces: usize,
    /// Their size.
    pub reduced_bytes: usize,
    /// Those of both that the trainer must sit and wait for.
    exposed_bytes: usize,
}

impl StepTraffic {
    /// The planner's pools must be empty.
    pub(super) fn replay(planner: &Planner, order: &[TensorId]) -> Self {
        let Planner { packing, pools, .. } = planner;
        let mut trace: Vec<_> = order.iter().filter_map(|&id| Some(packing.tensors.get(id)?.chunk)).collect();
        trace.dedup();
        let gathered = misses(&packing.chunks, pools.clone(), &trace);
        let reduced = by_last_use(&packing.chunks, &trace);

        // A reduce overlaps the next gradients only if both have buffers. A floating one stays open past fused ones.
        let floating = reduced.iter().find(|chunk| !chunk.fused).map_or(0, |chunk| chunk.block_bytes);
        let stalls = reduced.windows(2).filter(|pair| {
            let open = if pair[0].fused && pair[1].fused { floating } else { 0 };
            pair[0].block_bytes + pair[1].block_bytes + open > pools.capacity(Pool::Gradients)
        });
        let exposed = stalls.map(|pair| &pair[0]).chain(gathered.first()).chain(reduced.last());
        Self {
            gathers: gathered.len(),
            gathered_bytes: gathered.iter().map(|chunk| chunk.bytes()).sum(),
            reduces: reduced.len(),
            reduced_bytes: reduced.iter().map(|chunk| chunk.bytes()).sum(),
            exposed_bytes: exposed.map(|chunk| chunk.bytes()).sum(),
        }
    }

    /// What a member sends of it, on average.
    pub(super) fn sent_bytes(&self, config: &Config) -> usize {
        for_others(self.gathered_bytes + self.reduced_bytes, config.grid.size(Role::Shard))
    }

    /// A cost by which to compare sizes: the time on the links, with what compute cannot hide counted twice.
    pub(super) fn seconds(&self, config: &Config, links: Links) -> f64 {
        let members = config.grid.size(Role::Shard);
        let bytes = self.sent_bytes(config) + for_others(self.exposed_bytes, members);
        // An exchange is ordered along a tree.
        let hops = (self.gathers + self.reduces) * (1 + members.ilog2() as usize);
        bytes as f64 / links.bytes_per_second + hops as f64 * links.latency_seconds
    }
}

/// All but one of so many equal parts.
pub(super) fn for_others(bytes: usize, parts: usize) -> usize {
    bytes - bytes / parts
}

/// The chunks that the second of two steps must gather. By then the cache has what frozen ones it can keep.
fn misses<'a>(chunks: &'a [Chunk], mut pools: Pools, trace: &[ChunkId]) -> Vec<&'a Chunk> {
    let (mut cache, mut forecast, mut missed) = (Cache::default(), Forecast::default(), Vec::new());
    forecast.reset(0..chunks.len());
    trace.iter().for_each(|&chunk| forecast.observe(chunk));
    for _ in 0..2 {
        forecast.stepped(0);
        missed.clear();
        let trained = (0..chunks.len()).filter(|&chunk| chunks[chunk].trainable);
        for block in trained.filter_map(|chunk| cache.remove(chunk)) {
            pools.erase(block.pool, block.place);
        }
        for &chunk in trace {
            forecast.observe(chunk);
            if cache.state(chunk).is_some() {
                continue;
            }
            missed.push(&chunks[chunk]);
            let (pool, bytes) = (chunks[chunk].pool(), chunks[chunk].block_bytes);
            let mut place = pools.insert(pool, bytes);
            while place.is_none()
                && let Some((_, Reverse(victim))) = cache.victim(pool, &forecast, None)
                && let Some(block) = cache.remove(victim)
            {
                pools.erase(pool, block.place);
                place = pools.insert(pool, bytes);
            }
            if let Some(place) = place {
                cache.insert(chunk, Block { pool, place, state: State::Ready }, &forecast);
            }
        }
    }
    missed
}

/// The trained chunks, in the order in which their gradients are complete.
fn by_last_use<'a>(chunks: &'a [Chunk], trace: &[ChunkId]) -> Vec<&'a Chunk> {
    let mut seen = BTreeSet::new();
    let last_uses = trace.iter().rev().filter(|&&chunk| chunks[chunk].trainable && seen.insert(chunk));
    let mut ordered: Vec<_> = last_uses.map(|&chunk| &chunks[chunk]).collect();
    ordered.reverse();
    ordered
}
