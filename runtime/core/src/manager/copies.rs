//! Keeps other ranks able to stand in for this one: they get its gradients and its loop state before it votes.

use std::collections::BTreeMap;

use super::profile::Purpose;
use super::{Action, Manager, Then, Wait};
use crate::order::{Kind, Message};
use crate::work::exchange::turns;
use crate::{Answer, ChunkId, Error, Exchange, Field, LoopState, Note, Rank, Serial, TensorId, Work};

impl Manager {
    /// Gives the holders of copies this rank's part of the summed gradients. They then run the same update, which
    /// costs far less than sending them its result.
    pub(super) fn copy_gradients(&mut self, tensors: &[TensorId]) {
        self.queue.intend(Purpose::PeerCopy);
        let placement = self.shards.placement.clone();
        let (holders, primaries) =
            (placement.holders(self.shards.rank), placement.primaries(self.shards.rank));
        let mut by_chunk: BTreeMap<ChunkId, Vec<_>> = BTreeMap::new();
        for tensor in tensors.iter().filter(|_| !holders.is_empty() || !primaries.is_empty()) {
            let tensor = &self.shards.packing.tensors[*tensor];
            by_chunk.entry(tensor.chunk).or_default().push(tensor.extent());
        }
        for (chunk, extents) in by_chunk {
            let mut exchange = Exchange::default();
            let regions = |member| {
                Vec::from_iter(
                    extents.iter().filter_map(|at| self.shards.kept_for(member, chunk, Field::Gradient, at)),
                )
            };
            for (to, from) in turns(self.shards.member, self.shards.group.len()) {
                if holders.contains(&self.shards.group[to]) {
                    regions(self.shards.member)
                        .into_iter()
                        .for_each(|source| exchange.send(self.shards.group[to], source));
                }
                if primaries.contains(&self.shards.group[from]) {
                    for target in regions(from) {
                        exchange.receive(self.shards.group[from], target.dtype, target, 0.0);
                    }
                }
            }
            self.queue.run(Work::Exchange(exchange), Then::Nothing);
        }
    }

    pub(super) fn note(&mut self, note: &Note) -> Result<(), Error> {
        if !self.guard.drafts.entry(self.shards.rank).or_default().apply(note) {
            return Err(Error::BadRequest("a note of no such page"));
        }
        self.tell_guardians(&Kind::Note(note.clone()));
        Ok(())
    }

    /// Makes the trainer's notes so far its loop state at `serial`.
    pub(super) fn seal_loop_state(&mut self, serial: Serial) {
        let state = self.guard.drafts.get(&self.shards.rank).cloned().unwrap_or_default();
        self.retained.loops.insert((self.shards.rank, serial), state);
        self.tell_guardians(&Kind::Seal(serial));
    }

    pub(super) fn submit_once_guarded(&mut self, kind: Kind) -> Result<(), Error> {
        self.guard.waiting.push_back(kind);
        self.submit_waiting()
    }

    pub(super) fn receive(&mut self, from: Rank, kind: Kind) -> Result<(), Error> {
        match kind {
            Kind::Note(note) => {
                let is_sound = self.guard.drafts.entry(from).or_default().apply(&note);
                is_sound.then_some(()).ok_or(Error::BadMessage("a note of no such page"))?;
            }
            Kind::Seal(serial) => {
                let state = self.guard.drafts.get(&from).cloned().unwrap_or_default();
                self.retained.loops.insert((from, serial), state);
                self.send(from, Kind::Sealed);
            }
            Kind::Sealed => {
                let left = self.guard.unanswered.checked_sub(1);
                self.guard.unanswered = left.ok_or(Error::BadMessage("an answer to no seal"))?;
                self.submit_waiting()?;
            }
            Kind::Return => {
                let state = self.guard.drafts.remove(&from).unwrap_or_default();
                self.adopt_loop_state(state);
            }
            other => self.sequencer.receive(from, other)?,
        }
        Ok(())
    }

    /// Hands a loop state to a rank that has lost its own.
    pub(super) fn return_loop_state(&mut self, to: Rank, state: &LoopState) {
        state.notes().for_each(|note| self.send(to, Kind::Note(note)));
        self.send(to, Kind::Return);
    }

    /// Takes the loop state that the trainer goes on from. The guardians may be new ones.
    pub(super) fn adopt_loop_state(&mut self, state: LoopState) {
        let serial = self.retained.committed;
        if serial > 0 {
            state.notes().for_each(|note| self.tell_guardians(&Kind::Note(note)));
            self.tell_guardians(&Kind::Seal(serial));
            self.retained.loops.insert((self.shards.rank, serial), state.clone());
        }
        self.guard.first_loop_state = Some(state);
        self.take_snapshot();
        if let Some(Wait::LoopState(page)) = self.trainer.wait {
            self.recall(page);
        }
    }

    pub(super) fn recall(&mut self, page: usize) {
        match &self.guard.first_loop_state {
            Some(state) => self.answer(Answer::Recalled(state.note(page))),
            None => self.trainer.wait = Some(Wait::LoopState(page)),
        }
    }

    fn tell_guardians(&mut self, kind: &Kind) {
        for to in self.shards.placement.clone().guardians(self.shards.rank) {
            self.guard.unanswered += usize::from(matches!(kind, Kind::Seal(_)));
            self.send(to, kind.clone());
        }
    }

    fn submit_waiting(&mut self) -> Result<(), Error> {
        while let Some(kind) = self.guard.waiting.pop_front_if(|_| self.guard.unanswered == 0) {
            self.submit(kind)?;
        }
        Ok(())
    }

    fn send(&mut self, to: Rank, kind: Kind) {
        self.queue.push(Action::Send(to, Message(kind)));
    }
}
