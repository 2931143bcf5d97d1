//! Movements of elements between the host memories of ranks.

use serde::{Deserialize, Serialize};

use crate::{Dtype, Rank, Region};

/// Elements to send.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outgoing<R = Region> {
    /// The receiver, which may be the sender.
    pub to: Rank,
    /// What to send.
    pub source: R,
}

/// Elements to receive: `target = keep * target + received`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incoming<R = Region> {
    /// The sender.
    pub from: Rank,
    /// The type in which they travel.
    pub dtype: Dtype,
    /// Where they go.
    pub target: R,
    /// How much of the target's value stays. With zero it is not read, so it may hold anything.
    pub keep: f32,
}

/// One rank's share of a gather, a reduce or any other movement between ranks.
///
/// What one rank sends to another is one stream, however each of them cuts it into regions. Rank `i` of a
/// group sends to `i, i + 1, ...` and receives from `i, i - 1, ...`, so no link is asked for twice at once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exchange<R = Region> {
    /// In order; those to one rank are adjacent.
    pub sends: Vec<Outgoing<R>>,
    /// In order, which is the order of summation; those from one rank are adjacent.
    pub receives: Vec<Incoming<R>>,
}

impl<R> Default for Exchange<R> {
    fn default() -> Self {
        Self { sends: Vec::new(), receives: Vec::new() }
    }
}

impl Exchange {
    pub(crate) fn send(&mut self, to: Rank, source: Region) {
        let joined = self.sends.last_mut().is_some_and(|last| last.to == to && last.source.absorb(&source));
        if !joined && !source.range.is_empty() {
            self.sends.push(Outgoing { to, source });
        }
    }

    pub(crate) fn receive(&mut self, from: Rank, dtype: Dtype, target: Region, keep: f32) {
        let joined = self.receives.last_mut().is_some_and(|last| {
            (last.from, last.dtype, last.keep) == (from, dtype, keep) && last.target.absorb(&target)
        });
        if !joined && !target.range.is_empty() {
            self.receives.push(Incoming { from, dtype, target, keep });
        }
    }
}

/// `(to, from)` for each turn of an exchange among `size` members, as seen by `member`. It starts with itself.
pub(crate) fn turns(member: usize, size: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..size).map(move |turn| ((member + turn) % size, (member + size - turn) % size))
}
