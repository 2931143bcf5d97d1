//! What trainers ask for when they compute a step themselves, for an optimizer that has no [`Rule`](super::optimizer::Rule).
//!
//! Such an optimizer's state for one tensor is a *blob*: bytes that only trainers understand. One member keeps it
//! whole. A blob is never changed. A step writes a new one, and the old one goes when that step commits.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::layout::table::words;
use crate::{Buffer, Member, OptimizerId, Region, TensorId};

/// A transfer through the window that one rank makes alone. Writes are drafts, which the next step or
/// [`Call::Install`](crate::Call::Install) puts into effect.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CustomIo {
    /// Reads as much of a blob as the window holds, from this even byte on.
    ReadState(OptimizerId, TensorId, usize),
    /// Writes the same. A start of zero begins a new blob.
    WriteState {
        /// Whose state.
        optimizer: OptimizerId,
        /// For which tensor.
        tensor: TensorId,
        /// The first byte, which is even.
        start: usize,
        /// The blob's size, which is even. With zero the tensor has no state.
        bytes: usize,
    },
    /// Writes these elements of a tensor's new weights, in fp32.
    WriteWeights(TensorId, Range<usize>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Blob {
    /// That of its buffer, on every rank that keeps it.
    pub number: usize,
    pub member: Member,
    pub bytes: usize,
}

impl Blob {
    pub fn region(&self, bytes: Range<usize>) -> Region {
        words(Buffer::Blob(self.number), bytes)
    }
}
