//! Takes a trainer's call to a meeting, and carries it out once every rank has made it.

use super::parts::trainer::{Meeting, Stage};
use super::{Action, Manager, Then, Wait};
use crate::order::{Attendance, Kind, Tally, Topic};
use crate::{Answer, Buffer, Call, Error, Field, IdSet, Parked, Started, TensorId, WINDOW_BYTES, Work};

/// The tensors whose gradients a call is about.
fn named_tensors(call: &Call) -> IdSet {
    match call {
        Call::Clip { tensors, .. } | Call::Scale { tensors, .. } | Call::Inspect(tensors) => tensors.clone(),
        Call::BeginStep { tensors, .. } => tensors.clone(),
        Call::Step(step) => step.tensors(),
        _ => IdSet::default(),
    }
}

impl Manager {
    pub(super) fn attend(&mut self, call: Call, started: Vec<Started>) -> Result<(), Error> {
        let tensors = named_tensors(&call);
        if !tensors.iter().all(|tensor| self.shards.packing.live_tensor(tensor).is_some())
            || !self.is_sound(&call, &tensors)
        {
            return Err(Error::BadRequest(
                "a call that names no such tensor, or one twice, or comes mid-backward",
            ));
        }
        if let Call::Step(_) = call {
            self.check_all_attached()?;
            self.seal_loop_state(self.commits.next_step());
        }
        let trace = matches!(call, Call::Step(_)).then(|| self.weights.forecast.digest());
        self.weights.loading =
            matches!(call, Call::Register(_) | Call::Write { .. } | Call::Widen(_) | Call::Share(_));
        let commits = matches!(call, Call::Step(_) | Call::Flush(_));
        let pushes = if commits { self.tables.pushes(self.shards.rank) } else { Vec::new() };
        let choice = if let Call::Register(manifest) = &call { self.propose(manifest)? } else { None };
        let may_delete = matches!(call, Call::Step(_) | Call::Register(_));
        let unused = if may_delete { self.models.unused.clone() } else { Default::default() };
        let compares = matches!(call, Call::Step(_) | Call::Exit);
        let unsharded =
            if compares { std::mem::take(&mut self.progress.unsharded) } else { Default::default() };
        let room_bytes =
            self.weights.room_bytes.take().map(|bytes| bytes.saturating_sub(self.gpu_bytes_to_come()));
        let factor = if let Call::Scale { factor, .. } = call { factor } else { 1.0 };
        let tally =
            Tally { factor, trace, pushes, choice, unused, unsharded, room_bytes, ..Tally::default() };
        self.join(Meeting {
            topic: Topic::Call(call),
            started,
            stage: Stage::Attending,
            tally: Box::new(tally),
        })
    }

    /// Waits in `meeting`, and tells the other ranks.
    pub(super) fn join(&mut self, meeting: Meeting) -> Result<(), Error> {
        let tensors =
            if let Topic::Call(call) = &meeting.topic { named_tensors(call) } else { IdSet::default() };
        let declare = |tensor: TensorId| self.gradients.contributions[tensor].declare(self.shards.rank);
        let tally = Tally { holdings: tensors.iter().map(declare).collect(), ..*meeting.tally.clone() };
        let topic = meeting.topic.clone();
        self.trainer.wait = Some(Wait::Meeting(meeting));
        self.bring(topic, tally)
    }

    fn is_sound(&self, call: &Call, tensors: &IdSet) -> bool {
        match call {
            Call::Register(_) | Call::Install | Call::Exit => true,
            Call::Write { access, .. } => access.field != Field::Gradient && self.locate(access).is_some(),
            Call::Widen(tensors) => tensors.iter().all(|id| self.shards.packing.live_tensor(id).is_some()),
            Call::Lerp(pairs, _) => pairs.iter().all(|&(target, source)| self.can_lerp(target, source)),
            Call::Share(bytes) => *bytes <= WINDOW_BYTES,
            Call::CreateTable(spec) => spec.is_sound(),
            Call::Flush(table) => self.tables.has(*table),
            Call::Clip { .. } | Call::Scale { .. } | Call::Inspect(_) | Call::BeginStep { .. } => {
                !self.gradients.buffers.any_open()
            }
            Call::Step(step) => {
                let in_groups: usize = step.groups.iter().map(|group| group.tensors.len()).sum();
                in_groups == tensors.len() && !self.gradients.buffers.any_open()
            }
        }
    }

    /// The sidecar attends in the trainer's place, and serves its peers until they have all finished too.
    pub(super) fn exit(&mut self) -> Result<(), Error> {
        if let Some(doing) = self.waiting() {
            return Err(Error::UnevenSteps(format!("rank {} has exited, but it {doing}", self.shards.rank)));
        }
        self.attend(Call::Exit, Vec::new())
    }

    pub(super) fn meet(&mut self, tally: &Tally) -> Result<(), Error> {
        if let Some(tensors) = &tally.inspected {
            return self.interrupt(tensors);
        }
        let Some(Wait::Meeting(Meeting { topic: Topic::Call(call), stage, .. })) = &mut self.trainer.wait
        else {
            return Err(Error::BadMessage("a meeting that was not attended"));
        };
        self.progress.non_finite = tally.non_finite.or(self.progress.non_finite);
        match (std::mem::replace(stage, Stage::Finishing), call.clone()) {
            (Stage::Attending, Call::Register(manifest)) => {
                self.delete_uncommitted(&tally.unused);
                self.register(manifest, tally.choice)?;
            }
            (Stage::Attending, Call::Write { access, steps }) => self.write(&access, steps)?,
            (Stage::Attending, Call::Widen(tensors)) => {
                for tensor in tensors.iter() {
                    self.give_master(self.shards.packing.tensors[tensor].chunk);
                }
                self.answer_after_work(Vec::new(), Answer::Done);
            }
            (Stage::Attending, Call::Lerp(pairs, weight)) => self.lerp(&pairs, weight)?,
            (Stage::Attending, Call::Share(bytes)) => self.share(bytes),
            (Stage::Attending, Call::CreateTable(spec)) => self.create_table(spec)?,
            (Stage::Attending, Call::Flush(_)) => {
                self.deliver_pushes(&tally.pushes)?;
                for put in std::mem::take(&mut self.tables.puts) {
                    if let Work::Put(rows) = &put {
                        self.save_rows(rows)?;
                    }
                    self.queue.run(put, Then::Nothing);
                }
                self.memory.free_where(&mut self.queue, |buffer| buffer == Buffer::Staged);
                self.answer_after_work(Vec::new(), Answer::Done);
            }
            (Stage::Attending, Call::Install) => {
                self.custom.install();
                self.answer_after_work(Vec::new(), Answer::Done);
            }
            (Stage::Attending, Call::Exit) => {
                self.retained.is_finished = true;
                self.queue.push(Action::Finish);
            }
            (Stage::Attending, call) => {
                let is_step = matches!(call, Call::Step(_));
                if is_step {
                    self.deliver_pushes(&tally.pushes)?;
                    self.delete(&tally.unused);
                    self.grow_cache(tally.room_bytes)?;
                    self.weights.in_step = tally.trace.is_some();
                    self.gradients.buffers.end_step(self.weights.in_step);
                }
                // Copies are sent the results of a step that the trainers compute, and need no gradients.
                let is_fused =
                    matches!(&call, Call::Step(step) if step.groups.iter().any(|group| group.rule.is_some()));
                let held = self.measure(&named_tensors(&call), &tally.holdings, is_fused)?;
                if let Call::Scale { .. } = call {
                    held.iter().for_each(|&tensor| self.gradients.sums[tensor].factor *= tally.factor);
                }
                if let Some(Wait::Meeting(meeting)) = &mut self.trainer.wait {
                    meeting.stage = Stage::Summing(held);
                }
            }
            (Stage::Summing(_), Call::Scale { .. }) => self.answer(Answer::Done),
            (Stage::Summing(held), Call::Inspect(_)) => self.finish_inspection(&held, tally)?,
            (Stage::Summing(held), Call::Clip { max_norm, .. }) => self.clip(&held, max_norm, tally.sum),
            (Stage::Summing(held), Call::BeginStep { .. }) => self.begin_step(&held, tally.sum),
            (Stage::Summing(held), Call::Step(step)) => self.prepare_step(&step, &held, tally.sum)?,
            _ => return Err(Error::BadMessage("a meeting that is already over")),
        }
        Ok(())
    }

    /// Takes what was measured to the second half of the meeting.
    pub(super) fn report(&mut self, tensors: &[TensorId], squared_norms: &[f64]) -> Result<(), Error> {
        for (&tensor, &squared_norm) in tensors.iter().zip(squared_norms) {
            self.gradients.sums[tensor].squared_norm = Some(squared_norm);
        }
        let Some(Wait::Meeting(Meeting { stage: Stage::Summing(held), .. })) = &self.trainer.wait else {
            return Ok(());
        };
        let is_not_finite = |&tensor: &TensorId| {
            self.gradients.sums[tensor].squared_norm.is_some_and(|norm| !norm.is_finite())
        };
        let non_finite = held.iter().copied().find(is_not_finite);
        if let Some(Call::Inspect(_) | Call::Scale { .. }) = self.trainer.call() {
            let squared_norms = self.own_squared_norms(held);
            return self.bring(Topic::Norms, Tally { squared_norms, non_finite, ..Tally::default() });
        }
        let mut counted = held.clone();
        if let Some(Call::Clip { replicated, .. }) = self.trainer.call() {
            counted.retain(|&tensor| !replicated.contains(tensor));
        }
        let sum = self.own_squared_norm(&counted);
        self.bring(Topic::Sum, Tally { sum, non_finite, ..Tally::default() })
    }

    fn bring(&mut self, topic: Topic, tally: Tally) -> Result<(), Error> {
        let attendance = Attendance { rank: self.shards.rank, step: self.progress.clock.step, topic, tally };
        self.submit_once_guarded(Kind::Attend(Box::new(attendance)))
    }

    /// Fails if a rank is blocked in a collective that this one has yet to start, while this one waits for it here.
    pub(super) fn check_for_deadlock(&self) -> Result<(), Error> {
        let Some(Wait::Meeting(Meeting { topic, started, stage: Stage::Attending, .. })) = &self.trainer.wait
        else {
            return Ok(());
        };
        let grid = &self.shards.config.grid;
        let is_awaited = |rank| topic.spans_slices() || grid.slice(self.shards.rank).contains(&rank);
        let ahead = |own: &Started| {
            self.trainer.parked.get(&own.group).filter(|other| other.at.collectives > own.collectives)
        };
        match started.iter().filter_map(ahead).find(|parked| is_awaited(parked.rank)) {
            Some(Parked { rank, function, .. }) => Err(Error::UnevenSteps(format!(
                "after {} steps, rank {} {} but rank {rank} is in torch.distributed.{function}(), and each waits for \
                 the other; every rank must make these calls equally often and in the same order",
                self.progress.clock.step,
                self.shards.rank,
                topic.describe()
            ))),
            None => Ok(()),
        }
    }
}
