//! The History tables, and the pulls and pushes that are under way.

use std::collections::BTreeSet;

use crate::{Batch, Rank, TableId, TableSpec, Work};

#[derive(Debug, Default)]
pub struct Tables {
    pub specs: Vec<TableSpec>,
    /// What writes the rows in [`Buffer::Staged`] into their tables.
    pub puts: Vec<Work>,
    /// The offsets of the slots that are being filled.
    pub pulling: BTreeSet<usize>,
    /// What the trainer will bring to its next step or flush.
    pub staged: Vec<Batch>,
}

impl Tables {
    pub fn has(&self, table: TableId) -> bool {
        table < self.specs.len()
    }

    pub fn pushes(&self, rank: Rank) -> Vec<(Rank, Batch)> {
        self.staged.iter().map(|batch| (rank, batch.clone())).collect()
    }
}
