//! Picks the sizes of chunks and cache for a model, by trying them on the manager's own metadata.
//!
//! Chunks decide which rank sums which element, and so the last bits of a result. So their size is picked without
//! regard to the cache, the offload or the room, and gives way only if the model would not fit otherwise.

mod choice;
mod draft;
mod estimate;
mod rank;
mod refusal;
mod replay;
#[cfg(test)]
mod tests;

use std::iter::successors;

pub use choice::{Choice, Quantity};
pub use estimate::{Estimate, Workload};
pub(crate) use rank::Planner;
pub use replay::{Links, StepTraffic};

use self::choice::{CacheReason, ChunkReason};
use self::draft::Draft;
use crate::layout::packing::{Chunk, Packing};
use crate::memory::pools::Pool;
use crate::memory::store::ALIGN_BYTES;
use crate::{Config, Error, Manifest, Offload, Room, TensorId};

/// How many sizes below the largest are replayed. Each is at least an eighth smaller than the last.
const SMALLER_SIZES: usize = 8;

/// A size whose traffic takes this much longer than the best is as good.
const TOLERANCE: f64 = 1.01;

/// Chunks that are smaller save next to no memory.
const LEAST_CHUNK_BYTES: usize = 64 << 10;

impl Planner {
    /// The sizes for one more model. If none fit, they are those that it would like.
    pub fn choose(&self, manifest: &Manifest) -> Result<Choice, Error> {
        let config = &self.config;
        let (liked, reason) = match config.chunk_bytes {
            Some(_) => (config.most_chunk_bytes(), ChunkReason::Set),
            None => (
                self.quickest(manifest, &there_and_back(manifest), Links::usual(config))?,
                ChunkReason::Quickest,
            ),
        };
        let most_bytes = self.most_touched_bytes(manifest)?;
        let fitting = |draft: &Draft, reason| {
            let allowed = draft.cache_within(most_bytes).unwrap_or(0);
            let cache_bytes = draft.largest_cache(allowed, |bytes| draft.fits(bytes))?;
            let bound = if cache_bytes < allowed { CacheReason::Room } else { CacheReason::Ceiling };
            Some(draft.choice(cache_bytes, reason, bound))
        };
        let half = |&bytes: &usize| {
            let may_shrink = config.chunk_bytes.is_none() && bytes / 2 >= LEAST_CHUNK_BYTES;
            may_shrink.then(|| self.snug(manifest, bytes / 2))?
        };
        let smaller = || {
            successors(half(&liked), half)
                .find_map(|bytes| fitting(&Draft::new(self, manifest, bytes).ok()?, ChunkReason::Room))
        };
        let draft = Draft::new(self, manifest, liked)?;
        let regardless =
            || draft.choice(draft.cache_within(most_bytes).unwrap_or(0), reason, CacheReason::Ceiling);
        Ok(fitting(&draft, reason).or_else(smaller).unwrap_or_else(regardless))
    }

    /// With one more model, as a job would add it.
    fn with(&self, manifest: &Manifest) -> Result<(Self, Choice), Error> {
        let choice = self.choose(manifest)?;
        Ok((Draft::new(self, manifest, choice.sizes.chunk_bytes)?.finish(choice.sizes.cache_bytes)?, choice))
    }

    /// The chunk size whose traffic takes the least time, when the tensors are used in `order`.
    fn quickest(&self, manifest: &Manifest, order: &[TensorId], links: Links) -> Result<usize, Error> {
        let config = Config {
            chunk_bytes: None,
            cache_bytes: None,
            offload: Offload::Nothing,
            room: Room::ANY,
            ..self.config.clone()
        };
        let alone = Self::new(config, 1);
        let (largest, most_bytes) = (alone.config.most_chunk_bytes(), alone.most_touched_bytes(manifest)?);
        let earlier = Pool::Floating.block_sizes(&self.packing.chunks).max();
        let earlier = earlier.map(|block_bytes| block_bytes - self.config.slack_bytes());

        let trial = |chunk_bytes| {
            let draft = Draft::new(&alone, manifest, chunk_bytes).ok()?;
            let cache_bytes = draft.cache_within(most_bytes)?;
            let planner = draft.finish(cache_bytes).ok()?;
            let seconds = StepTraffic::replay(&planner, order).seconds(&planner.config, links);
            Some((chunk_bytes, seconds, planner.pools.total_capacity()))
        };
        let sizes = [largest].into_iter().chain(earlier).chain(alone.smaller_sizes(manifest));
        let trials: Vec<_> = sizes.filter_map(trial).collect();
        let best = trials.iter().map(|&(_, seconds, _)| seconds).fold(f64::INFINITY, f64::min);
        let as_good = trials.into_iter().filter(|&(_, seconds, _)| seconds <= best * TOLERANCE);
        // Blocks of one size leave no gaps in a cache that several models share.
        let chosen = as_good.min_by_key(|&(size, _, pool_bytes)| (Some(size) != earlier, pool_bytes));
        Ok(chosen.map_or(largest, |(size, ..)| size))
    }

    /// They stop short of fusing another tensor, since fused chunks take room besides the cache's blocks.
    fn smaller_sizes(&self, manifest: &Manifest) -> impl Iterator<Item = usize> {
        let largest = self.config.most_chunk_bytes();
        let tensors =
            manifest.tensors.iter().filter_map(|spec| spec.elements()?.checked_mul(spec.dtype.bytes()));
        let least = tensors.filter(|&bytes| bytes <= largest).max().unwrap_or(largest);
        let next = move |&bytes: &usize| {
            self.snug(manifest, (bytes - bytes / 8).max(least)).filter(|&next| next < bytes)
        };
        successors(self.snug(manifest, largest), next).take(SMALLER_SIZES)
    }

    /// The least chunk size that packs a model just as `bytes` does.
    fn snug(&self, manifest: &Manifest, bytes: usize) -> Option<usize> {
        let (mut packing, bytes) = (Packing::new(&self.config), bytes.next_multiple_of(ALIGN_BYTES));
        packing.add(&manifest.tensors, bytes).ok()?;
        Some(Pool::Floating.among(&packing.chunks).map(Chunk::bytes).max().unwrap_or(bytes))
    }

    /// What the pools would touch at the largest sizes. Less padding is not to cost more memory than that.
    fn most_touched_bytes(&self, manifest: &Manifest) -> Result<usize, Error> {
        let draft = Draft::new(self, manifest, self.config.most_chunk_bytes())?;
        Ok(draft.touched_bytes(self.config.most_cache_bytes()))
    }
}

/// A forward and a backward pass in the order of registration: all that is known before the first step.
fn there_and_back(manifest: &Manifest) -> Vec<TensorId> {
    let forward = 0..manifest.tensors.len();
    forward.clone().chain(forward.rev()).collect()
}
