//! The state on which the planner tries its sizes.

use crate::layout::packing::Packing;
use crate::memory::budget::Budget;
use crate::memory::pools::Pools;
use crate::{Buffer, Config, Room, WINDOW, WINDOW_BYTES};

/// A copy of what a rank has so far.
#[derive(Clone)]
pub(crate) struct Planner {
    pub config: Config,
    /// How many parts of each chunk it keeps, copies included.
    pub parts: usize,
    pub packing: Packing,
    pub pools: Pools,
    pub budget: Budget,
}

impl Planner {
    pub(super) fn new(config: Config, parts: usize) -> Self {
        let mut budget = Budget::default();
        budget.allocated.add(Buffer::Slab(WINDOW), WINDOW_BYTES);
        Self { packing: Packing::new(&config), pools: Pools::default(), budget, config, parts }
    }

    pub(super) fn needs(&self) -> Room {
        self.budget.needs(&self.config, &self.packing.chunks)
    }
}
