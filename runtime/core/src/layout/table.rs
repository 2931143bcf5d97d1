//! History tables: rows that are split across a group, and batches of them in shared memory.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::memory::store::ALIGN_BYTES;
use crate::{Buffer, Dtype, Region, TableId};

/// Rows and their numbers are only ever copied, so they travel as 16-bit words of any type.
pub(crate) const WORD: Dtype = Dtype::Bf16;

/// The size of a row's number.
pub const INDEX_BYTES: usize = size_of::<u64>();

/// A table, as its creator describes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableSpec {
    /// What a restarted trainer knows it by.
    pub name: String,
    /// Its name, shape and type, which all ranks must agree on.
    pub description: String,
    /// The number of rows.
    pub rows: usize,
    /// The size of one, which is even.
    pub row_bytes: usize,
}

impl TableSpec {
    pub(crate) fn is_sound(&self) -> bool {
        self.rows > 0 && self.row_bytes > 0 && self.row_bytes.is_multiple_of(WORD.bytes())
    }

    /// Member `m` keeps the rows from `m` times this.
    pub(crate) fn rows_per_member(&self, members: usize) -> usize {
        self.rows.div_ceil(members)
    }

    pub(crate) fn bytes_of(&self, member: usize, members: usize) -> usize {
        let rows = self.rows_per_member(members);
        self.rows.saturating_sub(member * rows).min(rows).saturating_mul(self.row_bytes)
    }
}

/// What a trainer must know to use a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableLayout {
    /// Tables are numbered in order of creation.
    pub table: TableId,
    /// Member `m` keeps the rows from `m` times this.
    pub rows_per_member: usize,
    /// How many slots lie end to end in [`SLOTS`](crate::SLOTS).
    pub slots: usize,
    /// The size of each, which bounds every [`Batch`].
    pub slot_bytes: usize,
}

/// Rows to pull or push, sorted by the member that keeps them.
///
/// ```text
/// offset ─▶ │ each row's number within its member's part │ padding to 64 bytes │ each row │
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    /// Whose rows.
    pub table: TableId,
    /// Where it starts in its slab: a multiple of 64.
    pub offset: usize,
    /// How many rows each member keeps. Members past the end keep none.
    pub counts: Vec<usize>,
}

/// One member's rows, in bytes from the start of their batch.
pub(crate) struct Share {
    pub member: usize,
    index: Range<usize>,
    values: Range<usize>,
}

impl Batch {
    /// Its size, unless that overflows.
    pub(crate) fn bytes(&self, row_bytes: usize) -> Option<usize> {
        let rows = self.counts.iter().try_fold(0usize, |rows, &count| rows.checked_add(count))?;
        let index_bytes = rows.checked_mul(INDEX_BYTES)?.checked_next_multiple_of(ALIGN_BYTES)?;
        rows.checked_mul(row_bytes)?.checked_add(index_bytes)
    }

    /// The shares that are not empty. Its size must not overflow.
    pub(crate) fn shares(&self, row_bytes: usize) -> Vec<Share> {
        let values = (self.counts.iter().sum::<usize>() * INDEX_BYTES).next_multiple_of(ALIGN_BYTES);
        let mut end = 0;
        let shares =
            self.counts.iter().enumerate().filter(|(_, count)| **count > 0).map(|(member, count)| {
                let start = end;
                end += count;
                Share {
                    member,
                    index: start * INDEX_BYTES..end * INDEX_BYTES,
                    values: values + start * row_bytes..values + end * row_bytes,
                }
            });
        shares.collect()
    }
}

impl Share {
    /// Its row numbers and its rows, in a batch at `offset` of `buffer`.
    pub fn at(&self, buffer: Buffer, offset: usize) -> [Region; 2] {
        [&self.index, &self.values].map(|bytes| words(buffer, offset + bytes.start..offset + bytes.end))
    }

    /// The same, with no room left for other shares. `end` moves past them.
    pub fn appended(&self, buffer: Buffer, end: &mut usize) -> [Region; 2] {
        [&self.index, &self.values].map(|bytes| {
            let start = std::mem::replace(end, *end + bytes.len().next_multiple_of(ALIGN_BYTES));
            words(buffer, start..start + bytes.len())
        })
    }
}

pub(crate) fn words(buffer: Buffer, bytes: Range<usize>) -> Region {
    Region { buffer, dtype: WORD, range: bytes.start / WORD.bytes()..bytes.end / WORD.bytes() }
}
