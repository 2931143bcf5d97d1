//! What takes back the writes since the last commit.

use std::collections::{BTreeMap, BTreeSet};

use crate::memory::budget::Ledger;
use crate::{Buffer, Region, Work};

#[derive(Debug, Default)]
pub(crate) struct Undo {
    /// To be done from the last to the first.
    pub work: Vec<Work>,
    /// The buffer, start and end of each region that is saved.
    pub regions: BTreeSet<(Buffer, usize, usize)>,
    /// How much is saved of each table's part, row by row.
    pub row_bytes: BTreeMap<Buffer, usize>,
    pub bytes: Ledger,
}

impl Undo {
    pub fn covers(&self, region: &Region) -> bool {
        self.regions.contains(&(region.buffer, region.range.start, region.range.end))
    }
}
