//! Holds a prepared step back until its iteration has ended everywhere, or a trainer needs the new weights.
//!
//! A crash before that undoes the whole iteration, so nothing that follows `optimizer.step()` is half done.

use std::time::Duration;

use super::{Action, Event, Manager};
use crate::order::Kind;
use crate::recovery::{Transaction, is_step};
use crate::{Access, Buffer, Call, CustomIo, Error, Field, Metadata, Request, Serial, TensorId, Work};

/// How long a trainer that has ended its iteration waits for the others to. They may be waiting for it.
const PATIENCE: Duration = Duration::from_secs(2);

impl Manager {
    /// The newest step that is prepared but not committed, if there is one.
    pub(super) fn pending_step(&self) -> Option<Serial> {
        self.retained.prepared.iter().map(|transaction| transaction.serial).rfind(|&serial| is_step(serial))
    }

    pub(super) fn must_hold(&self, event: &Event) -> bool {
        let needs_the_step = match event {
            Event::Request(
                Request::Use(_)
                | Request::Discard(_)
                | Request::Note(_)
                | Request::EndIteration
                | Request::Parked(_)
                | Request::Leave
                | Request::Delete(..)
                | Request::Unsharded(..)
                | Request::Stats,
            ) => !self.commits.held.is_empty(),
            Event::Request(request) if self.can_join(request) => !self.commits.held.is_empty(),
            Event::Request(_) | Event::Exited => true,
            _ => false,
        };
        needs_the_step && self.pending_step().is_some() || self.is_early_write(event)
    }

    /// Optimizers that step one after the other commit together, so that no crash can come between them.
    fn can_join(&self, request: &Request) -> bool {
        let is_unstepped = |tensor: TensorId| !self.commits.stepped.contains(&tensor);
        is_step(self.commits.serial)
            && match request {
                Request::Meet(Call::Step(step), _) => step.tensors().iter().all(is_unstepped),
                Request::Meet(
                    Call::Clip { tensors, .. }
                    | Call::Inspect(tensors)
                    | Call::Scale { tensors, .. }
                    | Call::BeginStep { tensors, .. },
                    _,
                ) => tensors.iter().all(is_unstepped),
                Request::Read(Access { tensor, .. })
                | Request::Custom(
                    CustomIo::ReadState(_, tensor, _)
                    | CustomIo::WriteState { tensor, .. }
                    | CustomIo::WriteWeights(tensor, _),
                ) => is_unstepped(*tensor),
                Request::Meet(Call::Share(_), _) => true,
                _ => false,
            }
    }

    /// A write must not reach the state of an iteration that has ended, before that has committed.
    fn is_early_write(&self, event: &Event) -> bool {
        let Event::Request(Request::Meet(call, _)) = event else { return false };
        matches!(call, Call::Write { .. } | Call::Widen(_) | Call::Lerp(..) | Call::Flush(_) | Call::Install)
            && !self.retained.prepared.is_empty()
    }

    /// What can be taken once no step is pending.
    pub(super) fn release_held(&mut self) -> Vec<Event> {
        let free = self.commits.held.iter().take_while(|event| !self.is_early_write(event)).count();
        self.commits.held.drain(..free).collect()
    }

    pub(super) fn hold(&mut self, event: Event) -> Result<(), Error> {
        self.commits.held.push_back(event);
        if is_step(self.commits.serial) {
            return self.urge_commit();
        }
        self.trainer.alarm = self.trainer.alarm.or(Some(self.trainer.now + PATIENCE));
        Ok(())
    }

    pub(super) fn urge_commit(&mut self) -> Result<(), Error> {
        self.pending_step().map_or(Ok(()), |serial| self.submit(Kind::Urge(serial)))
    }

    pub(super) fn note_urge(&mut self, serial: Serial) -> Result<(), Error> {
        self.commits.urged = serial;
        if serial <= self.commits.serial { self.vote(serial) } else { Ok(()) }
    }

    pub(super) fn prepare(&mut self, serial: Serial, work: Vec<Work>) -> Result<(), Error> {
        let metadata = Metadata {
            models: self.models.manifests.clone(),
            choices: self.models.choices.clone(),
            deleted: self.models.deleted.clone(),
            tables: self.tables.specs.clone(),
            fields: self
                .shards
                .fields
                .iter()
                .copied()
                .filter(|&(_, field)| field != Field::Gradient)
                .collect(),
            blobs: self.custom.blobs.clone(),
            updates: self.progress.updates.clone(),
            loss_scale: self.progress.loss_scale,
            clock: self.progress.clock,
        };
        let parts = self.shards.parts.iter().copied().collect();
        self.retained.prepared.push_back(Transaction { serial, work, parts, metadata });
        self.commits.serial = serial;
        if !is_step(serial) || self.commits.urged == serial { self.vote(serial) } else { Ok(()) }
    }

    pub(super) fn end_iteration(&mut self) -> Result<(), Error> {
        if self.commits.serial == 0 && self.progress.clock.step == 0 {
            return Err(Error::BadRequest("the end of an iteration that took no step"));
        }
        // The iteration has only repeated a step that came from a checkpoint. The next step will commit the rest.
        if !is_step(self.commits.serial) {
            return Ok(());
        }
        self.seal_loop_state(self.commits.serial + 1);
        self.prepare(self.commits.serial + 1, Vec::new())
    }

    fn vote(&mut self, serial: Serial) -> Result<(), Error> {
        if serial <= self.retained.voted {
            return Ok(());
        }
        self.retained.voted = serial;
        self.submit_once_guarded(Kind::Vote(serial))
    }

    /// On rank 0, once every rank has voted.
    pub(super) fn order_commit(&mut self, serial: Serial) -> Result<(), Error> {
        let due = self.retained.prepared.iter().rfind(|transaction| transaction.serial <= serial);
        let step = due.map_or(0, |transaction| transaction.metadata.clock.step);
        let periods = |step: u64| step.checked_div(self.commits.save_period);
        let saves = !is_step(serial) && periods(step) > periods(self.commits.saved_step);
        if !is_step(serial) {
            self.commits.saved_step = step;
        }
        self.submit(Kind::Commit { serial, saves })
    }

    /// From here on the sidecars need no trainer, and no other sidecar.
    pub(super) fn commit(&mut self, serial: Serial, saves: bool) -> Result<(), Error> {
        if serial > self.retained.voted || serial <= self.retained.committed {
            return Err(Error::BadMessage("a commit that was not voted for"));
        }
        let applies_step = self.pending_step().is_some_and(|step| step <= serial);
        self.queue.commit(self.retained.commit(serial));
        if let Some(metadata) = self.retained.metadata() {
            self.queue.push(Action::Committed(metadata.clock()));
        }
        self.commits.wants_snapshot |= saves;
        self.take_snapshot();
        self.memory
            .free_where(&mut self.queue, |buffer| matches!(buffer, Buffer::Old(_) | Buffer::OldRows(_)));
        if applies_step {
            self.trainer.alarm = None;
            self.commits.stepped.clear();
            self.memory.free_where(&mut self.queue, |buffer| match buffer {
                Buffer::State(.., member) | Buffer::Table(_, member) => !self.shards.parts.contains(&member),
                Buffer::Blob(_) => false,
                _ => true,
            });
            self.free_spent_blobs();
            self.free_deleted();
            std::mem::take(&mut self.commits.outdated).into_iter().for_each(|chunk| self.ask_for(chunk));
        }
        Ok(())
    }
}
