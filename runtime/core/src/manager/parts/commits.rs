//! The transactions that are prepared, and what waits for them.

use std::collections::{BTreeSet, VecDeque};

use crate::{ChunkId, Event, Serial, TensorId};

#[derive(Debug, Default)]
pub struct Commits {
    /// The newest transaction that is prepared.
    pub serial: Serial,
    /// The newest step that some trainer cannot do without.
    pub urged: Serial,
    /// What the trainer has done since the step, if that must wait for it.
    pub held: VecDeque<Event>,
    /// The tensors of the steps that are prepared.
    pub stepped: BTreeSet<TensorId>,
    /// Chunks to gather again once it has committed.
    pub outdated: Vec<ChunkId>,
    /// The steps between checkpoints, or zero. Only rank 0's counts.
    pub save_period: u64,
    /// The step at which a checkpoint was last considered.
    pub saved_step: u64,
    /// Whether the last commit is to be written into a checkpoint.
    pub wants_snapshot: bool,
}

impl Commits {
    pub fn next_step(&self) -> Serial {
        (self.serial + 1) | 1
    }
}
