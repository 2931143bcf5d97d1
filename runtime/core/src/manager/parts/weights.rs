//! The cache of gathered weights.

use crate::memory::cache::Cache;
use crate::memory::forecast::Forecast;

/// The gathered weights, and what is known of their next uses.
#[derive(Debug)]
pub struct Weights {
    pub cache: Cache,
    pub forecast: Forecast,
    /// Whether the group is expected to want the same chunks, so that it pays to wait for it.
    pub in_step: bool,
    /// Whether the trainer is loading weights, each of which would outdate a prefetched chunk.
    pub loading: bool,
    /// What the trainer has found free on its GPU, until the next meeting.
    pub room_bytes: Option<usize>,
    /// Whether the cache has grown into that.
    pub has_grown: bool,
    /// Whether every chunk has been asked for since the last change, if they all fit.
    pub has_asked_for_all: bool,
}

impl Default for Weights {
    fn default() -> Self {
        let (cache, forecast) = Default::default();
        Self {
            cache,
            forecast,
            in_step: true,
            loading: true,
            room_bytes: None,
            has_grown: false,
            has_asked_for_all: false,
        }
    }
}
