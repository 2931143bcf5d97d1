//! What the planner has picked, and how it is put to the user.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::memory::store::ALIGN_BYTES;
use crate::{Config, Sizes};

/// The sizes for one model, and why. Of two, the lesser takes less memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Choice {
    /// The cache and the gradient buffers.
    pub(super) pool_bytes: usize,
    /// The sizes.
    pub sizes: Sizes,
    /// What the cache comes to, for floating and fused chunks.
    pub(super) cached_bytes: usize,
    pub(super) padding_percent: u8,
    pub(super) chunk_reason: ChunkReason,
    pub(super) cache_reason: CacheReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum ChunkReason {
    Set,
    Quickest,
    Room,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum CacheReason {
    Set,
    Whole,
    Ceiling,
    Room,
}

impl Choice {
    /// Whether a peer can have picked it.
    pub(crate) fn is_sound(&self, config: &Config) -> bool {
        let bytes = self.sizes.chunk_bytes;
        (1..=config.most_chunk_bytes()).contains(&bytes) && bytes.is_multiple_of(ALIGN_BYTES)
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let chunk_reason = match self.chunk_reason {
            ChunkReason::Set => "as set",
            ChunkReason::Quickest => "the quickest in a replay",
            ChunkReason::Room => "made smaller to fit",
        };
        let cache_reason = match self.cache_reason {
            CacheReason::Set => "as set",
            CacheReason::Whole => "it holds every weight",
            CacheReason::Ceiling => "the most that auto takes",
            CacheReason::Room => "the most that fits",
        };
        let (chunk, cache) = (Quantity(self.sizes.chunk_bytes), Quantity(self.cached_bytes));
        let padding = self.padding_percent;
        write!(
            f,
            "chunks of {chunk} ({chunk_reason}, {padding}% padding) and a cache of {cache} ({cache_reason})"
        )
    }
}

/// Shows bytes to a tenth of their unit, such as `13.5Mi`.
#[derive(Clone, Copy, Debug)]
pub struct Quantity(pub usize);

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
        let power = self.0.max(1).ilog2() / 10;
        let number = format!("{:.1}", self.0 as f64 / (1usize << (10 * power)) as f64);
        f.pad(&format!("{}{}", number.trim_end_matches(".0"), UNITS[power as usize]))
    }
}
