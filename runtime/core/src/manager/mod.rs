//! The chunk manager: takes a trainer's requests and its group's orders, and plans the work that they need.
//!
//! This file is the loop, and `parts` is the state. Each of the other files adds one job to [`Manager`].

mod access;
mod checkpoint;
mod commit;
mod copies;
mod custom;
mod deletion;
mod events;
mod gather;
mod history;
mod inspect;
mod lerp;
mod meet;
mod nccl;
mod parts;
mod profile;
mod reduce;
mod resume;
mod state;
mod step;
mod undo;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

pub use events::{Action, Event};
pub use resume::{Origin, neighbours};

use self::parts::queue::{Queue, Then};
use self::parts::trainer::Wait;
use self::parts::{allocator, commits, gradients, guard, models, progress, shards, tables, trainer, weights};
use self::profile::Purpose;
use crate::order::{Kind, Order, Output, Sequencer};
use crate::{
    Answer, Buffer, Call, ChunkId, Clock, Config, Error, LoopState, Message, Pins, Placement, Rank, Request,
    Retained, Stats,
};

/// The chunk manager of one rank.
pub struct Manager {
    shards: shards::Shards,
    memory: allocator::Allocator,
    models: models::Models,
    weights: weights::Weights,
    gradients: gradients::Gradients,
    progress: progress::Progress,
    custom: parts::custom::Custom,
    tables: tables::Tables,
    commits: commits::Commits,
    guard: guard::Guard,
    retained: Retained,
    sequencer: Sequencer,
    trainer: trainer::Trainer,
    queue: Queue,
    stats: Stats,
}

impl Manager {
    /// The manager of `rank`, which must lie in the grid, in a new job that keeps no copies.
    pub fn new(config: Config, rank: Rank) -> Self {
        let placement = Arc::new(Placement::new(&config.grid, &[()], 0));
        let mut manager = Self::blank(config, rank, placement, BTreeSet::new());
        manager.start_afresh(LoopState::default());
        manager
    }

    fn blank(config: Config, rank: Rank, placement: Arc<Placement>, lasting: BTreeSet<Buffer>) -> Self {
        Self {
            memory: allocator::Allocator::new(lasting),
            models: Default::default(),
            weights: Default::default(),
            gradients: Default::default(),
            progress: progress::Progress::new(config.precision),
            custom: Default::default(),
            tables: Default::default(),
            commits: Default::default(),
            guard: Default::default(),
            retained: Retained::default(),
            sequencer: Sequencer::new(&config.grid, rank, config.has_gpu),
            trainer: Default::default(),
            queue: Queue::new(config.clone(), rank),
            stats: Stats::default(),
            shards: shards::Shards::new(config, rank, placement),
        }
    }

    /// Takes one event, at `now` since any fixed moment. Unless it fails, call [`poll`](Self::poll) afterwards.
    pub fn handle(&mut self, event: Event, now: Duration, pins: Pins<'_>) -> Result<(), Error> {
        self.trainer.pass_time(now, !self.commits.held.is_empty());
        match self.must_hold(&event) {
            true => self.hold(event)?,
            false => self.take(event, pins)?,
        }
        self.follow_orders()?;
        if self.pending_step().is_none() {
            for event in self.release_held() {
                self.take(event, pins)?;
            }
            self.follow_orders()?;
            self.serve_gradients()?;
            self.serve_chunks(pins)?;
            self.follow_orders()?;
        }
        self.check_budget()?;
        self.check_for_deadlock()
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<Action> {
        self.queue.poll()
    }

    /// When to report [`Event::Alarm`].
    pub fn alarm(&self) -> Option<Duration> {
        self.trainer.alarm
    }

    /// Has every rank write a checkpoint every so many steps; zero for never. Only rank 0 is heeded.
    pub fn save_every(&mut self, steps: u64) {
        self.commits.save_period = steps;
    }

    /// Starts or stops [`Action::Label`].
    pub fn set_profiled(&mut self, is_profiled: bool) {
        self.queue.set_profiled(is_profiled);
    }

    /// How far training has come.
    pub fn clock(&self) -> Clock {
        Clock { loss_scale: self.progress.loss_scale.value, ..self.progress.clock }
    }

    /// What the trainer is blocked on, to complete "rank 0 ...".
    pub fn waiting(&self) -> Option<&'static str> {
        self.trainer.wait.as_ref().map(Wait::describe)
    }

    fn take(&mut self, event: Event, pins: Pins<'_>) -> Result<(), Error> {
        match event {
            Event::Request(request) => self.request(request),
            Event::Exited => self.exit(),
            Event::Message(from, Message(kind)) => self.receive(from, kind),
            Event::Done(measured) => self.done(&measured, pins),
            Event::Alarm => self.ring(),
            Event::Save => {
                self.commits.wants_snapshot = true;
                self.take_snapshot();
                Ok(())
            }
        }
    }

    fn request(&mut self, request: Request) -> Result<(), Error> {
        if self.trainer.wait.is_some() {
            return Err(Error::BadRequest("a request before the last was answered"));
        }
        match request {
            Request::Use(chunks) => self.note_use(&chunks).map(|()| self.stats.cache_hits += 1),
            Request::Need(chunks) => self.need(chunks).map(|()| self.stats.cache_misses += 1),
            Request::Open(chunk) => self.open(chunk),
            Request::Offer(chunk, tensors) => self.offer(chunk, &tensors),
            Request::AwaitReduces => {
                self.trainer.wait = Some(Wait::Reduces);
                Ok(())
            }
            Request::Room(bytes) => {
                self.weights.room_bytes = Some(bytes);
                Ok(())
            }
            Request::Discard(tensors) => self.discard(&tensors),
            Request::Read(access) => self.ask_to_read(access),
            Request::Custom(io) => self.ask_for_custom_io(io),
            Request::Pull(batch) => self.ask_to_pull(batch),
            Request::AwaitPull(offset) => {
                self.await_pull(offset);
                Ok(())
            }
            Request::Stage(batches) => self.stage(batches),
            Request::Meet(Call::Exit, _) => Err(Error::BadRequest("only a launcher reports an exit")),
            Request::Meet(call, started) => self.attend(call, started),
            Request::Note(note) => self.note(&note),
            Request::EndIteration => self.end_iteration(),
            Request::Recall(page) => {
                self.recall(page);
                Ok(())
            }
            Request::Parked(parked) => self.submit(Kind::Parked(parked)),
            Request::Leave => self.ask_to_leave(),
            Request::Delete(model, deleted) => self.propose_deletion(model, deleted),
            Request::ListDeleted => {
                self.answer(Answer::Deleted(self.models.deleted.clone()));
                Ok(())
            }
            Request::Unsharded(what, checksum) => {
                let so_far = self.progress.unsharded.entry(what).or_default();
                *so_far = so_far.rotate_left(1).wrapping_add(checksum);
                Ok(())
            }
            Request::Stats => {
                self.answer(Answer::Stats(self.stats()));
                Ok(())
            }
        }
    }

    fn follow_orders(&mut self) -> Result<(), Error> {
        while let Some(output) = self.sequencer.poll() {
            if let Output::Order(order) = &output {
                self.queue.intend(Purpose::of(order, &self.shards, self.trainer.call()));
            }
            match output {
                Output::Send(to, message) => self.queue.push(Action::Send(to, message)),
                Output::Order(Order::Gather(chunk, members)) => self.gather(chunk, &members)?,
                Output::Order(Order::Reduce(round)) => self.reduce(&round)?,
                Output::Order(Order::Read(member, access)) => self.read(member, &access)?,
                Output::Order(Order::Pull(member, batch)) => self.pull(member, &batch)?,
                Output::Order(Order::Custom(rank, io)) => self.custom_io(rank, io)?,
                Output::Order(Order::Leave) => self.queue.stop_launching(),
                Output::Order(Order::Drained) => {
                    self.queue.note_all_drained();
                    self.let_trainer_leave();
                }
                Output::Order(Order::Meet(tally)) => self.meet(&tally)?,
                Output::Parked(parked) => self.trainer.note_parked(parked),
                Output::Urge(serial) => self.note_urge(serial)?,
                Output::Agreed(serial) => self.order_commit(serial)?,
                Output::Commit { serial, saves } => self.commit(serial, saves)?,
            }
        }
        Ok(())
    }

    fn done(&mut self, measured: &[f64], pins: Pins<'_>) -> Result<(), Error> {
        match self.queue.done(self.trainer.now) {
            Some(Then::Publish(chunk)) => self.publish(chunk, pins),
            Some(Then::Release(place)) => self.release(place),
            Some(Then::Report(tensors)) => self.report(&tensors, measured)?,
            Some(Then::Received(member)) => _ = self.retained.parts.insert(member),
            Some(Then::Drained) => self.submit(Kind::Drained)?,
            Some(Then::Pulled(offset)) => self.pulled(offset),
            Some(Then::Outdate(chunks, answer)) => {
                chunks.into_iter().for_each(|chunk| self.outdate(chunk, pins));
                self.answer(answer);
            }
            Some(Then::Nothing | Then::Updated) | None => {}
        }
        Ok(())
    }

    fn ring(&mut self) -> Result<(), Error> {
        match (self.trainer.alarm.take_if(|alarm| *alarm <= self.trainer.now), &self.trainer.wait) {
            (Some(_), Some(Wait::Chunks(_))) => self.weights.in_step = false,
            (Some(_), Some(Wait::GradientBuffer(_) | Wait::Reduces)) => self.close_round_early()?,
            (Some(_), None) if !self.commits.held.is_empty() => self.urge_commit()?,
            _ => {}
        }
        Ok(())
    }

    fn submit(&mut self, kind: Kind) -> Result<(), Error> {
        self.sequencer.receive(self.shards.rank, kind)
    }

    /// Answers once the work so far is done, and the blocks of the chunks that are about to change are gone.
    fn answer_after_work(&mut self, changed: Vec<ChunkId>, answer: Answer) {
        self.queue.then(Then::Outdate(changed, answer));
    }

    fn answer(&mut self, answer: Answer) {
        (self.trainer.wait, self.trainer.alarm) = (None, None);
        self.queue.push(Action::Answer(answer));
    }
}
