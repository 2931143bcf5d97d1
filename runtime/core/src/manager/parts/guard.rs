//! The loop states that are on their way to the ranks that guard them.

use std::collections::{BTreeMap, VecDeque};

use crate::order::Kind;
use crate::{LoopState, Rank};

#[derive(Debug, Default)]
pub struct Guard {
    /// The loop state that each rank is writing, this one included.
    pub drafts: BTreeMap<Rank, LoopState>,
    /// Seals that guardians have yet to answer.
    pub unanswered: usize,
    /// What is submitted once they have.
    pub waiting: VecDeque<Kind>,
    /// What the trainer goes on from, once it is here.
    pub first_loop_state: Option<LoopState>,
}
