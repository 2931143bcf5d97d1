//! What chunk managers tell each other.

use serde::{Deserialize, Serialize};

use super::meeting::{Arrival, Attendance, Tally};
use crate::{Access, Batch, ChunkId, CustomIo, IdSet, Note, Parked, Rank, Serial, TensorId};

/// A message between neighbours. It must arrive once, and in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message(pub(crate) Kind);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Kind {
    /// Up: these members have set a block aside for a chunk. If it is urgent, no one else is waited for.
    /// The sender had seen so many `gathers` of the chunk that reach every member.
    Want { chunk: ChunkId, members: IdSet, urgent: bool, gathers: u64 },
    /// Up: the next offer of each member below that has one.
    Offers(Round),
    /// Up: a member is out of gradient buffers, so go on without the ranks that are late.
    CloseRound,
    /// Up: this member wants to read.
    Read(usize, Access),
    /// Up: this member wants rows.
    Pull(usize, Batch),
    /// Up, through the slice: this rank moves a custom optimizer's state or results.
    Custom(Rank, CustomIo),
    /// Up, through the slice: a trainer is about to exit.
    Leave,
    /// Up, through the slice: every rank below has finished its NCCL calls.
    Drained,
    /// Up: every rank below is at a meeting, and has made its last offer before it.
    Attend(Box<Attendance>),
    /// Up, between slices: every slice below is at a meeting of the whole job.
    Arrive(Arrival),
    /// Down, between slices: all have arrived, with this sum.
    Release(f64),
    /// Down.
    Order(Order),
    /// To everyone.
    Parked(Parked),
    /// To everyone: a trainer cannot wait for the iteration of this step to end.
    Urge(Serial),
    /// Up, through the whole job: every rank below agrees to this transaction, and so to those before it.
    Vote(Serial),
    /// Down, through the whole job. If it `saves`, a checkpoint follows.
    Commit { serial: Serial, saves: bool },
    /// To a guardian, or from one before `Return`: a page of a loop state.
    Note(Note),
    /// To a guardian: the notes so far are the sender's loop state at this transaction.
    Seal(Serial),
    /// From a guardian: it has that.
    Sealed,
    /// From a guardian: the notes so far are the loop state that the receiver has lost.
    Return,
}

/// What all members of a group do next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Order {
    /// Send a chunk's weights to these members.
    Gather(ChunkId, IdSet),
    /// Send these gradients to the members that keep their parts.
    Reduce(Round),
    /// Send these elements to this member.
    Read(usize, Access),
    /// Send these rows to this member.
    Pull(usize, Batch),
    /// Do this for this rank.
    Custom(Rank, CustomIo),
    /// Use NCCL no more, since a trainer is about to exit.
    Leave,
    /// Every rank has finished its NCCL calls.
    Drained,
    /// Carry out the call that everyone made.
    Meet(Tally),
}

/// Gradients that are ready to be reduced.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub chunk: ChunkId,
    /// The tensors that have one, rising, each with the offering rank's epoch for it.
    pub tensors: Vec<(TensorId, u32)>,
}

/// At most one offer from each member. In a steady step it is a single entry that lists them all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Round(pub Vec<(Offer, IdSet)>);

impl Round {
    pub fn merge(&mut self, other: Self) {
        for (offer, members) in other.0 {
            match self.0.iter_mut().find(|(known, _)| *known == offer) {
                Some((_, known)) => known.merge(&members),
                None => self.0.push((offer, members)),
            }
        }
    }

    pub fn offer_of(&self, member: usize) -> Option<&Offer> {
        self.0.iter().find(|(_, members)| members.contains(member)).map(|(offer, _)| offer)
    }
}
