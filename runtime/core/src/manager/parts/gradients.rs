//! The gradients of the step that is under way, and the buffers that carry them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use crate::order::Offer;
use crate::update::gradients::{Contribution, Sum};
use crate::{ChunkId, Error, Place, TensorId};

/// How long a trainer that is out of buffers waits for a rank that may only be slow. Going on without it changes
/// the order of summation, and so the last bits of the result.
const PATIENCE: Duration = Duration::from_secs(2);

/// The same, after a step in which ranks took different paths and one had to be left behind.
const SHORT_PATIENCE: Duration = Duration::from_millis(50);

/// The gradients of the step that is under way.
#[derive(Debug, Default)]
pub struct Gradients {
    pub buffers: Buffers,
    /// By tensor.
    pub contributions: Vec<Contribution>,
    pub sums: Vec<Sum>,
    /// The chunks in which the last norm met an infinity or NaN.
    pub non_finite: BTreeSet<ChunkId>,
}

impl Gradients {
    pub fn grow(&mut self, tensors: usize) {
        self.contributions.resize_with(tensors, Default::default);
        self.sums.resize_with(tensors, Default::default);
    }

    /// The tensors of an offer, less those that a faster rank has since discarded.
    pub fn still_wanted(&self, offer: &Offer) -> Vec<TensorId> {
        let current = offer.tensors.iter().filter(|&&(tensor, epoch)| epoch == self.sums[tensor].epoch);
        current.map(|&(tensor, _)| tensor).collect()
    }
}

/// The gradient buffers, from the trainer's hands to the end of their reduce.
#[derive(Debug, Default)]
pub struct Buffers {
    pub open: BTreeMap<ChunkId, Place>,
    /// Offered, in order, and not yet in a round.
    pub offered: VecDeque<(ChunkId, Place)>,
    pub reducing: usize,
    pub with_deadline: bool,
    pub impatient: bool,
}

impl Buffers {
    pub fn end_step(&mut self, same_paths: bool) {
        self.impatient = std::mem::take(&mut self.with_deadline) && !same_paths;
    }

    pub fn any_open(&self) -> bool {
        !self.open.is_empty()
    }

    /// The buffer of this rank's oldest offer.
    pub fn take_offered(&mut self, offer: &Offer) -> Result<Place, Error> {
        let oldest = self.offered.pop_front().filter(|&(chunk, _)| chunk == offer.chunk);
        let (_, place) = oldest.ok_or(Error::BadMessage("a reduce that was not offered"))?;
        self.reducing += 1;
        Ok(place)
    }

    pub fn any_leaving(&self) -> bool {
        !self.offered.is_empty() || self.reducing > 0
    }

    /// When a trainer that waits for them gives up on late ranks. The clock stops while a reduce is under way.
    pub fn deadline(&self, earlier: Option<Duration>, now: Duration) -> Option<Duration> {
        let patience = if self.impatient { SHORT_PATIENCE } else { PATIENCE };
        (self.reducing == 0).then(|| earlier.unwrap_or(now + patience))
    }
}
