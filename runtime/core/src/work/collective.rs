//! Movements that take a whole group, in place, as NCCL does them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::layout::packing::split;
use crate::work::exchange::turns;
use crate::{Exchange, Incoming, Outgoing, Rank, Region};

/// What becomes of an array of which each member has a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pattern {
    /// Every member gets every part: an all-gather, or a broadcast from the owner.
    Gather,
    /// Each member gets the sum of its own part: a reduce-scatter, or a reduce to the owner.
    Reduce,
    /// Every member gets the whole sum.
    AllReduce,
}

/// One member's share of such a movement.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CollectiveOp {
    /// What happens.
    pub pattern: Pattern,
    /// The members, in order.
    pub ranks: Arc<[Rank]>,
    /// This rank's index among them.
    pub member: usize,
    /// The member whose part is the whole array. Otherwise a gather's or reduce's parts are equal and aligned.
    pub owner: Option<usize>,
    /// The array.
    pub array: Region,
}

impl CollectiveOp {
    /// The same result from exchanges.
    pub fn exchanges(&self) -> Vec<Exchange> {
        let (own, size, dtype, len) =
            (self.member, self.ranks.len(), self.array.dtype, self.array.range.len());
        let part = |member| {
            let range = match self.owner {
                Some(owner) => 0..if owner == member { len } else { 0 },
                None => split(0..len, size, member),
            };
            (!range.is_empty()).then(|| self.array.slice(range))
        };
        let exchange = |sums: bool| {
            let mut exchange = Exchange::default();
            for (to, from) in turns(own, size).skip(1) {
                let (sent, received, keep) = if sums { (to, own, 1.0) } else { (own, from, 0.0) };
                let (to, from) = (self.ranks[to], self.ranks[from]);
                exchange.sends.extend(part(sent).map(|source| Outgoing { to, source }));
                exchange.receives.extend(part(received).map(|target| Incoming { from, dtype, target, keep }));
            }
            exchange
        };
        match self.pattern {
            Pattern::Gather => vec![exchange(false)],
            Pattern::Reduce => vec![exchange(true)],
            Pattern::AllReduce => vec![exchange(true), exchange(false)],
        }
    }
}
