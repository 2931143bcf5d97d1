//! One rank's file.

use std::collections::BTreeMap;

use serde::Deserialize;
use shardkeep_core::{Dtype, Lane, Rank, Span};

/// What one rank did during a profile. `_profiling/profile.py` writes it. Times are as in [`Span`].
#[derive(Debug, Deserialize)]
pub struct Recording {
    pub(crate) rank: Rank,
    pub(crate) world_size: usize,
    pub(crate) precision: Dtype,
    pub(crate) start: u64,
    pub(crate) end: u64,
    /// When each step was taken.
    pub(crate) steps: Vec<u64>,
    /// How much these of the rank's counters rose.
    pub(crate) evictions: u64,
    pub(crate) deadlines: u64,
    /// Spans that there was no room for.
    pub(crate) dropped: u64,
    #[serde(rename = "blocks")]
    pub(crate) sections: BTreeMap<String, Section>,
    pub(crate) spans: Vec<Span>,
}

/// A kind of section.
#[derive(Debug, Deserialize)]
pub(crate) struct Section {
    /// How often it ran.
    pub(crate) count: u64,
    /// Those of the first time.
    pub(crate) calls: Vec<Span>,
}

impl Recording {
    pub(crate) fn lane(&self, lane: Lane) -> impl Iterator<Item = &Span> {
        self.spans.iter().filter(move |span| span.lane == lane)
    }

    /// A profile with no step counts as one.
    pub(crate) fn per_step(&self, amount: f64) -> f64 {
        amount / self.steps.len().max(1) as f64
    }

    pub(crate) fn ms_per_step(&self, nanoseconds: u64) -> f64 {
        self.per_step(nanoseconds as f64 / 1e6)
    }
}
