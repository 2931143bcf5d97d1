//! The chunk manager: takes a trainer's requests and its group's orders, and plans the work that they need.
//!
//! This file is the loop. Each of the others adds one job to [`Manager`].

mod access;
mod checkpoint;
mod commit;
mod copies;
mod gather;
mod history;
mod meet;
mod nccl;
mod profile;
mod reduce;
mod resume;
mod state;
mod step;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

pub use resume::{Origin, neighbours};

use crate::layout::packing::Packing;
use crate::memory::budget::Budget;
use crate::memory::cache::Cache;
use crate::memory::forecast::Forecast;
use crate::memory::pools::Pools;
use crate::order::{Kind, Order, Output, Sequencer};
use crate::update::gradients::{Contribution, Sum};
use crate::update::optimizer::LossScale;
use crate::work::detour::Detour;
use crate::{
    Answer, Buffer, Call, Choice, ChunkId, Clock, Config, Error, Field, LoopState, Manifest, Member, Message,
    OptimizerId, Parked, Pins, Place, Placement, Rank, Request, Retained, Role, SavedModel, Snapshot, Span,
    Stats, TensorId, Tier, Work,
};

/// Something that happens to a manager.
#[derive(Debug)]
pub enum Event {
    /// The trainer asks for something.
    Request(Request),
    /// The trainer has exited with success.
    Exited,
    /// A neighbour has sent a message.
    Message(Rank, Message),
    /// The oldest item of work is done, with what it measured.
    Done(Vec<f64>),
    /// The time of [`Manager::alarm`] has come, or chunks have been unpinned.
    Alarm,
    /// The last commit is wanted as [`Action::Save`].
    Save,
}

/// Something that a manager needs done, in the order given.
#[derive(Debug)]
pub enum Action {
    /// Allocate so many bytes.
    Allocate(Buffer, usize),
    /// Give this back, once the work before it is done.
    Free(Buffer),
    /// Queue this, and report [`Event::Done`].
    Run(Work),
    /// The same, but it must be done even if the attempt ends. It needs no other rank.
    Commit(Work),
    /// Time the next exchange as this. It comes only [when asked for](Manager::set_profiled).
    Label(Box<Span>),
    /// Training has come this far for good.
    Committed(Clock),
    /// Write this, as it is after the work so far, into a checkpoint.
    Save(Snapshot),
    /// Send this to a neighbour.
    Send(Rank, Message),
    /// Answer the trainer.
    Answer(Answer),
    /// Every trainer of the job has exited with success.
    Finish,
}

/// What the trainer is blocked on.
#[derive(Debug)]
enum Wait {
    Chunks(Vec<ChunkId>),
    GradientBuffer(ChunkId),
    Read,
    /// The offset of a slot.
    Pull(usize),
    Leave,
    /// A page of it.
    LoopState(usize),
    Meeting(meet::Meeting),
}

/// What follows an item of work.
#[derive(Debug)]
enum Then {
    Nothing,
    Publish(ChunkId),
    Release(Place),
    Report(Vec<TensorId>),
    Pulled(usize),
    /// The whole of this member's part has arrived.
    Received(Member),
    /// An update, which started as the item before it ended.
    Updated,
    /// The gathers that were queued before these chunks changed are done, so their blocks can be dropped.
    Outdate(Vec<ChunkId>, Answer),
}

/// The chunk manager of one rank.
pub struct Manager {
    config: Config,
    rank: Rank,
    /// The ranks of this one's group, and its index among them.
    group: Vec<Rank>,
    member: Member,
    sequencer: Sequencer,

    placement: Arc<Placement>,
    /// The members whose parts it keeps up to date, itself first.
    parts: Vec<Member>,
    retained: Retained,
    commits: commit::Commits,
    guard: copies::Guard,
    /// What the trainer goes on from, once it is here.
    first_loop_state: Option<LoopState>,
    wants_snapshot: bool,
    /// The buffers that can outlive the attempt.
    lasting: BTreeSet<Buffer>,

    models: Vec<Arc<Manifest>>,
    /// The sizes of each.
    choices: Vec<Choice>,
    /// How many of them the trainer has registered.
    attached: usize,
    /// Those of a checkpoint that it has yet to.
    unloaded: VecDeque<SavedModel>,
    packing: Packing,
    allocated: BTreeSet<(ChunkId, Field)>,
    budget: Budget,
    /// Whether the budget must be checked before the actions are let out.
    has_grown: bool,
    scratch_bytes: usize,
    /// Where NCCL makes sums, and how many bytes there are.
    sums_place: Option<(Place, usize)>,
    /// Whether any trainer of the group has.
    trainer_has_left: bool,
    tables: history::Tables,
    pools: Pools,
    cache: Cache,
    forecast: Forecast,
    /// Whether the group is expected to want the same chunks, so that it pays to wait for it.
    in_step: bool,
    /// Whether the trainer is loading weights, each of which would outdate a prefetched chunk.
    loading: bool,

    buffers: reduce::Buffers,
    contributions: Vec<Contribution>,
    sums: Vec<Sum>,
    non_finite: BTreeSet<ChunkId>,
    updates: BTreeMap<(OptimizerId, TensorId), u64>,
    loss_scale: LossScale,
    clock: Clock,

    now: Duration,
    last_done: Duration,
    wait: Option<Wait>,
    alarm: Option<Duration>,
    /// The latest report from each of the user's process groups.
    parked: BTreeMap<String, Parked>,
    /// That of the exchanges being planned, while the trainer is being profiled.
    purpose: Option<profile::Purpose>,
    running: VecDeque<Then>,
    actions: VecDeque<Action>,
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
            rank,
            parts: placement.parts(rank),
            placement,
            retained: Retained::default(),
            commits: commit::Commits::default(),
            guard: copies::Guard::default(),
            first_loop_state: None,
            wants_snapshot: false,
            lasting,
            models: Vec::new(),
            choices: Vec::new(),
            attached: 0,
            unloaded: VecDeque::new(),
            group: config.grid.group(rank, Role::Shard),
            member: config.grid.index(rank, Role::Shard),
            sequencer: Sequencer::new(&config.grid, rank),
            packing: Packing::new(&config),
            allocated: BTreeSet::new(),
            budget: Budget::default(),
            has_grown: false,
            scratch_bytes: 0,
            sums_place: None,
            trainer_has_left: false,
            tables: history::Tables::default(),
            pools: Pools::default(),
            cache: Cache::default(),
            forecast: Forecast::default(),
            in_step: true,
            loading: true,
            buffers: reduce::Buffers::default(),
            contributions: Vec::new(),
            sums: Vec::new(),
            non_finite: BTreeSet::new(),
            updates: BTreeMap::new(),
            loss_scale: LossScale::new(config.precision),
            clock: Clock::default(),
            now: Duration::ZERO,
            last_done: Duration::ZERO,
            wait: None,
            alarm: None,
            parked: BTreeMap::new(),
            purpose: None,
            running: VecDeque::new(),
            actions: VecDeque::new(),
            stats: Stats::default(),
            config,
        }
    }

    /// Takes one event, at `now` since any fixed moment. Unless it fails, call [`poll`](Self::poll) afterwards.
    pub fn handle(&mut self, event: Event, now: Duration, pins: Pins<'_>) -> Result<(), Error> {
        self.pass_time(now);
        match self.must_hold(&event) {
            true => self.hold(event)?,
            false => self.take(event, pins)?,
        }
        self.follow_orders()?;
        if self.pending_step().is_none() {
            for event in std::mem::take(&mut self.commits.held) {
                self.take(event, pins)?;
            }
            self.follow_orders()?;
            self.serve_gradient_buffer()?;
            self.serve_chunks(pins)?;
            self.follow_orders()?;
        }
        self.check_budget()?;
        self.check_for_deadlock()
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When to report [`Event::Alarm`].
    pub fn alarm(&self) -> Option<Duration> {
        self.alarm
    }

    /// Has every rank write a checkpoint every so many steps; zero for never. Only rank 0 is heeded.
    pub fn save_every(&mut self, steps: u64) {
        self.commits.save_period = steps;
    }

    /// How far training has come.
    pub fn clock(&self) -> Clock {
        Clock { loss_scale: self.loss_scale.value, ..self.clock }
    }

    /// What the trainer is blocked on, to complete "rank 0 ...".
    pub fn waiting(&self) -> Option<&'static str> {
        Some(match self.wait.as_ref()? {
            Wait::Chunks(_) | Wait::Read => "is fetching weights",
            Wait::Leave => "is exiting",
            Wait::LoopState(_) => "is fetching its loop state",
            Wait::Pull(_) => "is pulling History rows",
            Wait::GradientBuffer(_) => "is sending gradients",
            Wait::Meeting(meeting) => meeting.topic.describe(),
        })
    }

    fn pass_time(&mut self, now: Duration) {
        let seconds = now.saturating_sub(std::mem::replace(&mut self.now, now)).as_secs_f64();
        match self.wait {
            Some(Wait::GradientBuffer(_)) => self.stats.waits.gradients += seconds,
            Some(Wait::Meeting(_) | Wait::Leave) => self.stats.waits.ranks += seconds,
            Some(_) => self.stats.waits.weights += seconds,
            None if self.commits.held.is_empty() => {}
            None => self.stats.waits.ranks += seconds,
        }
    }

    fn take(&mut self, event: Event, pins: Pins<'_>) -> Result<(), Error> {
        match event {
            Event::Request(request) => self.request(request),
            Event::Exited => self.exit(),
            Event::Message(from, Message(kind)) => self.receive(from, kind),
            Event::Done(measured) => self.done(&measured, pins),
            Event::Alarm => self.ring(),
            Event::Save => {
                self.wants_snapshot = true;
                self.take_snapshot();
                Ok(())
            }
        }
    }

    fn request(&mut self, request: Request) -> Result<(), Error> {
        if self.wait.is_some() {
            return Err(Error::BadRequest("a request before the last was answered"));
        }
        match request {
            Request::Use(chunks) => self.note_use(&chunks).map(|()| self.stats.cache_hits += 1),
            Request::Need(chunks) => self.need(chunks).map(|()| self.stats.cache_misses += 1),
            Request::Open(chunk) => self.open(chunk),
            Request::Offer(chunk, tensors) => self.offer(chunk, &tensors),
            Request::Discard(tensors) => self.discard(&tensors),
            Request::Read(access) => self.ask_to_read(access),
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
            Request::Stats => {
                self.answer(Answer::Stats(self.stats()));
                Ok(())
            }
        }
    }

    fn follow_orders(&mut self) -> Result<(), Error> {
        while let Some(output) = self.sequencer.poll() {
            if let (Some(_), Output::Order(order)) = (self.purpose, &output) {
                self.intend(self.purpose_of(order));
            }
            match output {
                Output::Send(to, message) => self.actions.push_back(Action::Send(to, message)),
                Output::Order(Order::Gather(chunk, members)) => self.gather(chunk, &members)?,
                Output::Order(Order::Reduce(round)) => self.reduce(&round)?,
                Output::Order(Order::Read(member, access)) => self.read(member, &access)?,
                Output::Order(Order::Pull(member, batch)) => self.pull(member, &batch)?,
                Output::Order(Order::Leave(member)) => self.leave(member)?,
                Output::Order(Order::Meet(tally)) => self.meet(&tally)?,
                Output::Parked(parked) => self.note_parked(parked),
                Output::Urge(serial) => self.note_urge(serial)?,
                Output::Agreed(serial) => self.order_commit(serial)?,
                Output::Commit { serial, saves } => self.commit(serial, saves)?,
            }
        }
        Ok(())
    }

    fn done(&mut self, measured: &[f64], pins: Pins<'_>) -> Result<(), Error> {
        let took = self.now.saturating_sub(std::mem::replace(&mut self.last_done, self.now));
        match self.running.pop_front() {
            Some(Then::Updated) => self.stats.update_seconds += took.as_secs_f64(),
            Some(Then::Publish(chunk)) => self.publish(chunk, pins),
            Some(Then::Release(place)) => self.release(place),
            Some(Then::Report(tensors)) => self.report(&tensors, measured)?,
            Some(Then::Received(member)) => _ = self.retained.parts.insert(member),
            Some(Then::Pulled(offset)) => self.pulled(offset),
            Some(Then::Outdate(chunks, answer)) => {
                chunks.into_iter().try_for_each(|chunk| self.outdate(chunk, pins))?;
                self.answer(answer);
            }
            Some(Then::Nothing) | None => {}
        }
        Ok(())
    }

    fn ring(&mut self) -> Result<(), Error> {
        match (self.alarm.take_if(|alarm| *alarm <= self.now), &self.wait) {
            (Some(_), Some(Wait::Chunks(_))) => self.in_step = false,
            (Some(_), Some(Wait::GradientBuffer(_))) => self.close_round_early()?,
            (Some(_), None) if !self.commits.held.is_empty() => self.urge_commit()?,
            _ => {}
        }
        Ok(())
    }

    fn submit(&mut self, kind: Kind) -> Result<(), Error> {
        self.sequencer.receive(self.rank, kind)
    }

    fn run(&mut self, work: Work, then: Then) {
        self.label(&work);
        let Work::Exchange(mut exchange) = work else { return self.enqueue(work, then) };
        let to_others = exchange.sends.iter().filter(|send| send.to != self.rank);
        self.stats.sent_bytes += to_others.map(|send| send.source.bytes().len() as u64).sum::<u64>();
        let Detour { before, after, scratch_bytes } =
            Detour::around(&mut exchange, |buffer| self.config.tier(buffer) != Tier::Host);
        self.grow_scratch(scratch_bytes);
        if !before.is_empty() {
            self.enqueue(Work::Combine(before), Then::Nothing);
        }
        if after.is_empty() {
            return self.enqueue(Work::Exchange(exchange), then);
        }
        self.enqueue(Work::Exchange(exchange), Then::Nothing);
        self.enqueue(Work::Combine(after), then);
    }

    fn enqueue(&mut self, work: Work, then: Then) {
        if let Work::CollectiveOp(op) = &work {
            self.stats.nccl_calls += 1;
            self.stats.nccl_bytes += op.array.bytes().len() as u64;
        }
        self.running.push_back(then);
        self.actions.push_back(Action::Run(work));
    }

    /// Answers once the work so far is done, and the blocks of the chunks that are about to change are gone.
    fn answer_after_work(&mut self, changed: Vec<ChunkId>, answer: Answer) {
        self.enqueue(Work::Combine(Vec::new()), Then::Outdate(changed, answer));
    }

    fn answer(&mut self, answer: Answer) {
        (self.wait, self.alarm) = (None, None);
        self.actions.push_back(Action::Answer(answer));
    }
}

/// `(to, from)` for each turn of an exchange among `size` members, as seen by `member`. It starts with itself.
pub(crate) fn turns(member: usize, size: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..size).map(move |turn| ((member + turn) % size, (member + size - turn) % size))
}
