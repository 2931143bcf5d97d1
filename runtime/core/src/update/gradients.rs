//! The metadata on each tensor's gradient: who has contributed, and what the sum is still to be multiplied by.
//!
//! Ranks call `zero_grad()` at different moments, while their gradients are already mixed in one sum. So each
//! rank counts its discards of a tensor, its *epoch*, and stamps its offers with it. A sum belongs to the highest
//! epoch seen: a newer offer replaces it and an older one is left out. If a rank comes to a meeting still holding
//! a gradient of an older epoch, that gradient was wrongly dropped, and the job fails.

use serde::{Deserialize, Serialize};

use crate::Rank;

/// What the ranks at a meeting say about one tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Holding {
    /// The highest epoch, and a rank that is in it.
    newest: (u32, Rank),
    /// The lowest epoch in which a rank has a gradient, and that rank.
    oldest_held: Option<(u32, Rank)>,
    /// Whether any rank has added to the gradient since the last meeting that named it.
    pub grown: bool,
}

impl Holding {
    pub fn merge(&mut self, other: &Self) {
        self.newest = self.newest.max(other.newest);
        self.oldest_held = self.oldest_held.into_iter().chain(other.oldest_held).min();
        self.grown |= other.grown;
    }

    /// Whether any rank has a gradient.
    pub fn is_held(&self) -> bool {
        self.oldest_held.is_some()
    }

    /// A rank that discarded the gradient and one that kept it, if there are both.
    pub fn dispute(&self) -> Option<(Rank, Rank)> {
        self.oldest_held
            .filter(|&(epoch, _)| epoch < self.newest.0)
            .map(|(_, keeper)| (self.newest.1, keeper))
    }
}

/// What this rank has contributed to one tensor's gradient.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Contribution {
    epoch: u32,
    held: bool,
    grown: bool,
}

impl Contribution {
    /// Notes an offer, and returns its stamp.
    pub fn offer(&mut self) -> u32 {
        (self.held, self.grown) = (true, true);
        self.epoch
    }

    pub fn discard(&mut self) {
        *self = Self { epoch: self.epoch.saturating_add(1), ..Self::default() };
    }

    /// A meeting has taken in what it had offered.
    pub fn settle(&mut self) {
        self.grown = false;
    }

    pub fn declare(&self, rank: Rank) -> Holding {
        let stamp = (self.epoch, rank);
        Holding { newest: stamp, oldest_held: self.held.then_some(stamp), grown: self.grown }
    }
}

/// The group's sum of one tensor's gradients. Every member keeps the same metadata, for its own part.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sum {
    pub epoch: u32,
    /// The sum is this times what the buffer holds. So clipping costs no pass over memory, nor does clearing: at
    /// zero the buffer holds nothing of use.
    pub factor: f32,
    /// The squared norm of this member's part of the buffer, if it has not changed since it was measured.
    pub squared_norm: Option<f64>,
}

impl Sum {
    pub fn reach(&mut self, epoch: u32) {
        if epoch > self.epoch {
            *self = Self { epoch, ..Self::default() };
        }
    }

    /// Follows the ranks at a meeting, in case their discards came after their last offers.
    pub fn settle(&mut self, holding: &Holding) {
        self.reach(holding.newest.0);
    }

    /// Returns the factor, which the caller must now apply to the buffer.
    pub fn rewrite(&mut self) -> f32 {
        self.squared_norm = None;
        std::mem::replace(&mut self.factor, 1.0)
    }
}
