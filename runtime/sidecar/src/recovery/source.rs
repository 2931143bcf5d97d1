//! What an attempt starts from.

use std::collections::BTreeMap;

use shardkeep_checkpoint::Checkpoint;
use shardkeep_core::{Grid, LoopState, Metadata, Origin, Plan, Rank, Retained, Role};

/// Where the state of all ranks comes from.
pub(crate) enum Source {
    Nothing,
    /// With the metadata of each slice.
    Memory(Plan, Vec<Metadata>),
    /// With the loop state of each of this pod's ranks.
    Checkpoint(Box<Checkpoint>, BTreeMap<Rank, LoopState>),
}

impl Source {
    pub fn plan(&self) -> &Plan {
        static EMPTY: Plan = Plan {
            serial: 0,
            metadata_holders: Vec::new(),
            parts: Vec::new(),
            loops: Vec::new(),
            is_finished: false,
        };
        if let Self::Memory(plan, _) = self { plan } else { &EMPTY }
    }

    /// The steps that were taken, and those that were skipped.
    pub fn steps(&self) -> (u64, u64) {
        match self {
            Self::Nothing => (0, 0),
            Self::Memory(_, metadata) => (metadata[0].clock().step, metadata[0].clock().skipped_steps),
            Self::Checkpoint(checkpoint, _) => {
                (checkpoint.name.step, checkpoint.manifest.slices[0].contents.skipped_steps)
            }
        }
    }

    pub fn origin(&self, grid: &Grid, rank: Rank, retained: Retained) -> Origin<'_> {
        let slice = grid.index(rank, Role::Model);
        match self {
            Self::Nothing => Origin::Nothing,
            Self::Memory(plan, metadata) => Origin::Memory(Box::new(retained), plan, &metadata[slice]),
            Self::Checkpoint(checkpoint, loops) => {
                Origin::Checkpoint(checkpoint.manifest.slices[slice].contents.clone(), loops[&rank].clone())
            }
        }
    }
}
