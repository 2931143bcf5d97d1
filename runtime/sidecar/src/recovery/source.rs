//! What an attempt starts from.

use std::sync::Arc;

use shardkeep_checkpoint::{Checkpoint, Error};
use shardkeep_core::{Grid, LoopState, Metadata, Origin, Plan, Rank, Retained, Role};
use shardkeep_pod::{Failure, reason};

/// Where the state of all ranks comes from.
pub(crate) enum Source {
    Nothing,
    /// With the metadata of each slice.
    Memory(Plan, Vec<Metadata>),
    Checkpoint(Arc<Checkpoint>),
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
            Self::Checkpoint(checkpoint) => {
                (checkpoint.name.step, checkpoint.manifest.slices[0].contents.skipped_steps)
            }
        }
    }

    pub fn origin(&self, grid: &Grid, rank: Rank, retained: Retained) -> Result<Origin<'_>, Failure> {
        let (slice, data_rank) = (grid.index(rank, Role::Model), grid.data_rank(rank));
        Ok(match self {
            Self::Nothing => Origin::Nothing,
            Self::Memory(plan, metadata) => Origin::Memory(Box::new(retained), plan, &metadata[slice]),
            Self::Checkpoint(checkpoint) => {
                let bytes = checkpoint.loop_state(slice, data_rank).map_err(unusable)?;
                Origin::Checkpoint(
                    checkpoint.manifest.slices[slice].contents.clone(),
                    LoopState::from(&bytes[..]),
                )
            }
        })
    }
}

pub(super) fn unusable(error: Error) -> Failure {
    Failure::new(reason::CHECKPOINT_FAILED, error.to_string())
}
