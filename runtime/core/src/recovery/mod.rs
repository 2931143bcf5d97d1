//! What outlives the trainers, and how a job goes on from it.
//!
//! An *attempt* is one life of the trainers, the links and the managers. However it ends, each rank is left with
//! its [`Retained`]. From a [`Report`] of each, [`Plan`] picks the commit to go on from, and says who fetches what.
//!
//! A step is a transaction in two phases. It is *prepared* once a rank has all that it needs to apply it alone,
//! to its copies of other ranks' parts too. It *commits* once every rank has voted for it. So if any rank has
//! committed, all the others can, whichever have died. Writes take effect at once, and are undone unless a later
//! transaction commits.

pub(crate) mod contents;
mod loop_state;
mod placement;
mod plan;
mod serial;
mod undo;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

pub use loop_state::{LoopState, Note};
pub use placement::Placement;
pub use plan::{Plan, Report, Transfer};
use serde::{Deserialize, Serialize};
pub use serial::Serial;
pub(crate) use serial::is_step;
use serial::step_of;

use crate::update::custom::Blob;
use crate::update::optimizer::LossScale;
use crate::{
    Choice, ChunkId, Clock, Deleted, Field, Manifest, Member, OptimizerId, Rank, TableSpec, TensorId, Work,
};

/// All that gives a slice's buffers their meaning. Its ranks keep the same.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Metadata {
    pub(crate) models: Vec<Arc<Manifest>>,
    /// The sizes of each. A new pod may have other room, and so must not choose again.
    pub(crate) choices: Vec<Choice>,
    /// Those that have been deleted, by number.
    pub(crate) deleted: BTreeMap<usize, Deleted>,
    pub(crate) tables: Vec<TableSpec>,
    /// The weights and moments that exist.
    pub(crate) fields: BTreeSet<(ChunkId, Field)>,
    /// How often each pair of moments has been updated.
    pub(crate) updates: BTreeMap<(OptimizerId, TensorId), u64>,
    pub(crate) blobs: BTreeMap<(OptimizerId, TensorId), Blob>,
    pub(crate) loss_scale: LossScale,
    pub(crate) clock: Clock,
}

impl Metadata {
    /// How far training has come.
    pub fn clock(&self) -> Clock {
        Clock { loss_scale: self.loss_scale.value, ..self.clock }
    }
}

#[derive(Debug)]
pub(crate) struct Transaction {
    pub serial: Serial,
    /// It needs no other rank.
    pub work: Vec<Work>,
    /// The parts that the work brings up to date.
    pub parts: BTreeSet<Member>,
    /// As they are after it.
    pub metadata: Metadata,
}

/// What a rank keeps from one attempt to the next, besides its buffers.
#[derive(Debug, Default)]
pub struct Retained {
    pub(crate) committed: Serial,
    /// As of that commit.
    pub(crate) metadata: Option<Metadata>,
    pub(crate) prepared: VecDeque<Transaction>,
    pub(crate) voted: Serial,
    /// The members whose parts it has in full.
    pub(crate) parts: BTreeSet<Member>,
    /// Its own loop states, and those that it guards for other ranks.
    pub(crate) loops: BTreeMap<(Rank, Serial), LoopState>,
    pub(crate) undo: undo::Undo,
    /// Whether every trainer has exited with success.
    pub(crate) is_finished: bool,
}

impl Retained {
    /// What to tell the other ranks.
    pub fn report(&self) -> Report {
        Report {
            committed: self.committed,
            voted: self.voted,
            parts: self.parts.iter().copied().collect(),
            loops: self.loops.keys().copied().collect(),
            is_finished: self.is_finished,
        }
    }

    /// As of the last commit.
    pub fn metadata(&self) -> Option<&Metadata> {
        self.metadata.as_ref()
    }

    /// Goes forward or back to the plan's commit. Returns the work that must then be done, before anything else.
    pub fn settle(&mut self, plan: &Plan) -> Vec<Work> {
        if self.voted < plan.serial {
            *self = Self::default();
            return Vec::new();
        }
        let undo = std::mem::take(&mut self.undo).work.into_iter().rev();
        let goes_back = plan.serial == self.committed && !plan.is_finished;
        let work = undo.filter(|_| goes_back).chain(self.commit(plan.serial)).collect();
        self.prepared.clear();
        self.loops.retain(|&(_, serial), _| serial <= plan.serial);
        self.voted = plan.serial;
        work
    }

    pub(crate) fn commit(&mut self, serial: Serial) -> Vec<Work> {
        let mut work = Vec::new();
        while let Some(transaction) = self.prepared.pop_front_if(|next| next.serial <= serial) {
            work.extend(transaction.work);
            (self.parts, self.metadata) = (transaction.parts, Some(transaction.metadata));
        }
        (self.committed, self.undo) = (serial, undo::Undo::default());
        self.loops.retain(|&(_, kept), _| kept >= step_of(serial));
        work
    }

    /// The loop state of `rank` at the last commit.
    pub fn loop_state(&self, rank: Rank) -> Option<&LoopState> {
        let candidates = (rank, step_of(self.committed))..=(rank, self.committed);
        self.loops.range(candidates).next_back().map(|(_, state)| state)
    }
}
