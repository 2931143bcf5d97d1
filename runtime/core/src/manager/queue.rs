//! The actions that a manager has yet to hand out, and the work that has yet to be reported done.

use std::collections::VecDeque;
use std::time::Duration;

use super::events::Action;
use super::profile::Purpose;
use crate::work::detour::Detour;
use crate::{Answer, Buffer, ChunkId, Config, Member, Place, Rank, Stats, TensorId, Tier, Work};

/// What follows an item of work.
#[derive(Debug)]
pub(super) enum Then {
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

#[derive(Debug)]
pub(super) struct Queue {
    config: Config,
    rank: Rank,
    actions: VecDeque<Action>,
    running: VecDeque<Then>,
    last_done: Duration,
    scratch_bytes: usize,
    /// That of the exchanges being planned, while the trainer is being profiled.
    purpose: Option<Purpose>,
    /// Only the counts of work are kept here.
    stats: Stats,
}

impl Queue {
    pub fn new(config: Config, rank: Rank) -> Self {
        Self {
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
        self.actions.push_back(action);
    }

    pub fn poll(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Queues `work`. An exchange goes through scratch memory where it would touch a GPU or the disk.
    pub fn run(&mut self, work: Work, then: Then) {
        let label = self.purpose.and_then(|purpose| purpose.label(&work, &self.config));
        self.actions.extend(label.map(|span| Action::Label(Box::new(span))));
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

    /// Has `then` follow the work so far.
    pub fn then(&mut self, then: Then) {
        self.enqueue(Work::Combine(Vec::new()), then);
    }

    /// Queues work that is done even if the attempt ends.
    pub fn commit(&mut self, work: Vec<Work>) {
        // This gives the time at which the update starts.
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

    fn enqueue(&mut self, work: Work, then: Then) {
        if let Work::CollectiveOp(op) = &work {
            self.stats.nccl_calls += 1;
            self.stats.nccl_bytes += op.array.bytes().len() as u64;
        }
        self.running.push_back(then);
        self.push(Action::Run(work));
    }
}
