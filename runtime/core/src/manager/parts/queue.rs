//! The actions that a manager has yet to hand out, and the work that has yet to be reported done.
//!
//! On a GPU the trainer launches every kernel that needs only the memory that it maps. A kernel of the sidecar would
//! have to wait for a turn on the GPU, and could overlap nothing.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Action;
use crate::manager::profile::{Moved, Purpose, moved_by_exchange, moved_by_launch};
use crate::work::detour::Detour;
use crate::{
    Answer, Buffer, ChunkId, Config, Launch, Member, Place, Rank, Region, Stats, TensorId, Tier, Use, Work,
};

/// What follows an item of work.
#[derive(Debug)]
pub enum Then {
    Nothing,
    Publish(ChunkId),
    Release(Place),
    Report(Vec<TensorId>),
    Pulled(usize),
    /// The whole of this member's part has arrived.
    Received(Member),
    /// The trainer's last launch has ended.
    Drained,
    /// An update, which started as the item before it ended.
    Updated,
    /// The gathers that were queued before these chunks changed are done, so their blocks can be dropped.
    Outdate(Vec<ChunkId>, Answer),
}

/// What the trainer does for its manager. On a GPU it goes through these in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Launcher {
    /// It launches kernels and NCCL calls.
    Launching,
    /// Some trainer is about to exit, and waits for the calls that it has a part in.
    Draining,
    /// It only says when its own kernels are done with a slab.
    Drained,
    /// Nothing: it is gone, or has no GPU.
    Absent,
}

#[derive(Debug)]
pub struct Queue {
    config: Config,
    rank: Rank,
    actions: VecDeque<Action>,
    running: VecDeque<Then>,
    last_done: Duration,
    scratch_bytes: usize,
    launcher: Launcher,
    /// Whether the trainer's launches may still be running.
    is_stream_busy: bool,
    /// That of the exchanges being planned, while the trainer is being profiled.
    purpose: Option<Purpose>,
    /// Only the counts of work are kept here.
    stats: Stats,
}

impl Queue {
    pub fn new(config: Config, rank: Rank) -> Self {
        Self {
            launcher: if config.has_gpu { Launcher::Launching } else { Launcher::Absent },
            is_stream_busy: false,
            config,
            rank,
            actions: VecDeque::new(),
            running: VecDeque::new(),
            last_done: Duration::ZERO,
            scratch_bytes: 0,
            purpose: None,
            stats: Stats::default(),
        }
    }

    pub fn push(&mut self, action: Action) {
        if matches!(action, Action::Free(buffer) if self.config.is_mapped(buffer)) {
            self.drain(Vec::new());
        }
        self.actions.push_back(action);
    }

    pub fn poll(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Queues `work`. An exchange goes through scratch memory where it would touch a GPU or the disk.
    pub fn run(&mut self, work: Work, then: Then) {
        let Work::Exchange(mut exchange) = work else { return self.enqueue(work, then) };
        self.label(moved_by_exchange(&exchange));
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

    /// Has `then` follow the work so far.
    pub fn then(&mut self, then: Then) {
        self.enqueue(Work::Combine(Vec::new()), then);
    }

    /// Queues work that is done even if the attempt ends.
    pub fn commit(&mut self, work: Vec<Work>) {
        // This gives the time at which the update starts.
        self.drain(Vec::new());
        self.then(Then::Nothing);
        for work in work {
            self.running.push_back(Then::Updated);
            self.push(Action::Commit(work));
        }
    }

    /// Notes that the oldest item of work is done, and returns what follows it.
    pub fn done(&mut self, now: Duration) -> Option<Then> {
        let took = now.saturating_sub(std::mem::replace(&mut self.last_done, now));
        if let Some(Then::Updated) = self.running.front() {
            self.stats.update_seconds += took.as_secs_f64();
        }
        self.running.pop_front()
    }

    /// Work that is already queued keeps the smaller one. The budget has allowed for the largest.
    pub fn grow_scratch(&mut self, bytes: usize) {
        if bytes > self.scratch_bytes {
            self.actions.extend((self.scratch_bytes > 0).then_some(Action::Free(Buffer::Scratch)));
            self.push(Action::Allocate(Buffer::Scratch, bytes));
            self.scratch_bytes = bytes;
        }
    }

    pub fn set_profiled(&mut self, is_profiled: bool) {
        self.purpose = is_profiled.then_some(Purpose::Other);
    }

    /// Sets the purpose of the exchanges that follow.
    pub fn intend(&mut self, purpose: Purpose) {
        self.purpose = self.purpose.and(Some(purpose));
    }

    /// Fills in the counts of work.
    pub fn count_into(&self, stats: Stats) -> Stats {
        let Stats { update_seconds, nccl_calls, nccl_bytes, sent_bytes, .. } = self.stats;
        Stats { update_seconds, nccl_calls, nccl_bytes, sent_bytes, ..stats }
    }

    /// Whether the slice's trainers launch its gathers and reduces.
    pub fn trainers_launch(&self) -> bool {
        self.launcher == Launcher::Launching
    }

    pub fn stop_launching(&mut self) {
        if self.trainers_launch() {
            self.drain(Vec::new());
            self.then(Then::Drained);
            self.launcher = Launcher::Draining;
        }
    }

    pub fn note_all_drained(&mut self) {
        if self.launcher == Launcher::Draining {
            self.launcher = Launcher::Drained;
        }
    }

    /// Asks no more of the trainer, unless other ranks still count on it. Says whether it may exit.
    pub fn release_trainer(&mut self) -> bool {
        if self.launcher == Launcher::Drained {
            self.launcher = Launcher::Absent;
        }
        self.launcher == Launcher::Absent
    }

    pub fn launch(&mut self, launch: Launch) {
        let moved = moved_by_launch(&launch);
        if let Some((dtype, given, got)) = moved {
            self.stats.nccl_calls += 1;
            self.stats.nccl_bytes += (given.max(got) * dtype.bytes()) as u64;
        }
        // A profile times each call alone, from when its operands are ready to its end.
        let is_timed = self.purpose.is_some() && moved.is_some();
        if is_timed {
            self.drain(launch.operands().into_iter().map(|(region, _)| region.clone()).collect());
            self.label(moved);
        }
        self.is_stream_busy = !launch.waits();
        match self.open_launches() {
            Some((launches, _)) => launches.push(launch),
            None => self.append(Work::Launch(vec![launch]), Then::Nothing),
        }
        if is_timed {
            self.drain(Vec::new());
        }
    }

    /// Lets the sidecar use what the trainer maps: waits for its launches, and its own kernels on `blocks`.
    pub fn drain(&mut self, blocks: Vec<Region>) {
        if self.launcher != Launcher::Absent && (self.is_stream_busy || !blocks.is_empty()) {
            self.launch(Launch::Drain(blocks));
        }
    }

    fn label(&mut self, moved: Option<Moved>) {
        let span = self.purpose.zip(moved).map(|(purpose, moved)| purpose.label(moved, &self.config));
        self.actions.extend(span.map(|span| Action::Label(Box::new(span))));
    }

    fn enqueue(&mut self, work: Work, then: Then) {
        if self.config.has_gpu {
            if let Some(launches) = self.as_launches(&work) {
                launches.into_iter().for_each(|launch| self.launch(launch));
                return match self.open_launches() {
                    Some((_, last)) => *last = then,
                    None => self.append(Work::Combine(Vec::new()), then),
                };
            }
            let mut mapped = Vec::from_iter(work.operands().into_iter().map(|(region, _)| region.clone()));
            mapped.retain(|region| self.config.is_mapped(region.buffer));
            if !mapped.is_empty() {
                mapped.retain(|region| matches!(region.buffer, Buffer::Slab(_)));
                self.drain(mapped);
            }
        }
        self.append(work, then);
    }

    /// The same kernels for the trainer to launch, if it can.
    fn as_launches(&self, work: &Work) -> Option<Vec<Launch>> {
        let is_in_reach = |(region, how): &(&Region, Use)| match how {
            Use::Read => self.config.is_mapped(region.buffer),
            Use::Overwrite | Use::Change => self.config.is_writable(region.buffer),
        };
        match work {
            _ if !self.trainers_launch() || !work.operands().iter().all(is_in_reach) => None,
            Work::Combine(combines) => Some(combines.iter().cloned().map(Launch::Combine).collect()),
            Work::Scale(all) => {
                Some(all.iter().map(|(region, by)| Launch::Scale(region.clone(), *by)).collect())
            }
            Work::Measure(regions) if !regions.is_empty() => Some(vec![Launch::Measure(regions.clone())]),
            _ => None,
        }
    }

    /// The newest action and what follows it, if more launches can join it and so save a round trip to the trainer.
    fn open_launches(&mut self) -> Option<(&mut Vec<Launch>, &mut Then)> {
        match (self.actions.back_mut()?, self.running.back_mut()?) {
            (Action::Run(Work::Launch(launches)), then @ Then::Nothing) => Some((launches, then)),
            _ => None,
        }
    }

    fn append(&mut self, work: Work, then: Then) {
        self.running.push_back(then);
        self.push(Action::Run(work));
    }
}
