//! Names for a rank's allocations, and for runs of elements within them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{ChunkId, Dtype, Member, OptimizerId, Place, SlabId, TableId};

/// The slab through which whole values pass to and from the trainer.
pub const WINDOW: SlabId = 0;

/// The size of [`WINDOW`].
pub const WINDOW_BYTES: usize = 4 << 20;

/// The slab in which pulled rows reach the trainer.
pub const SLOTS: SlabId = 1;

/// The slab in which the trainer hands over the rows that it has pushed.
pub const PUSHES: SlabId = 2;

/// One of the arrays that a rank keeps for its part of a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Field {
    /// The weights as the trainer sees them.
    Working,
    /// The weights in fp32, where the working ones are narrower and trained.
    Master,
    /// The sum of the gradients that have been reduced.
    Gradient,
    /// An optimizer's first (0) or second (1) moment.
    Moment(OptimizerId, usize),
}

/// An allocation on the device. It is zero at first, unless it is a slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Buffer {
    /// Memory that the trainer maps too.
    Slab(SlabId),
    /// A member's part of a chunk: this rank's own, or a copy.
    State(ChunkId, Field, Member),
    /// A member's rows of a History table.
    Table(TableId, Member),
    /// A custom optimizer's state for one tensor, or new weights that it has computed, until they commit.
    Blob(usize),
    /// Pushed rows that have reached this rank, until they commit.
    Staged,
    /// What a write has overwritten, until the next commit.
    Old(usize),
    /// The same for a flush: row numbers, and their rows.
    OldRows(usize),
    /// Host memory for what an exchange cannot send from, or receive into, its final place.
    Scratch,
}

/// Consecutive elements of a buffer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    /// The allocation.
    pub buffer: Buffer,
    /// The type in which to count and read.
    pub dtype: Dtype,
    /// The elements.
    pub range: Range<usize>,
}

impl Region {
    /// The elements `range` of the array that starts at `place`.
    pub(crate) fn at(place: Place, dtype: Dtype, range: Range<usize>) -> Self {
        let base = place.offset / dtype.bytes();
        Self { buffer: Buffer::Slab(place.slab), dtype, range: base + range.start..base + range.end }
    }

    /// Its elements `range`.
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self { range: self.range.start + range.start..self.range.start + range.end, ..*self }
    }

    /// The bytes of the buffer that it covers.
    pub fn bytes(&self) -> Range<usize> {
        self.range.start * self.dtype.bytes()..self.range.end * self.dtype.bytes()
    }

    /// Takes in `next` if it follows without a gap.
    pub(crate) fn absorb(&mut self, next: &Self) -> bool {
        let follows =
            (self.buffer, self.dtype, self.range.end) == (next.buffer, next.dtype, next.range.start);
        if follows {
            self.range.end = next.range.end;
        }
        follows
    }
}
