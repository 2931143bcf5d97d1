//! Order without lockstep: turns what ranks ask for, whenever they ask, into one sequence per group.
//!
//! Requests are pooled on their way up a tree; its root turns them into orders and sends those down. The tree
//! has three levels: the members of a group, the groups of a slice, and the slices of the job.
//!
//! - A *want* rises once the whole subtree shares it, or at once if it is urgent. An NCCL gather reaches every
//!   member, so it also settles the wants that it meets on its way down.
//! - *Offers* rise in rounds. Round `k` holds the `k`th offer of every member that is not yet at the next
//!   meeting, whichever chunk that is. So sums have one order whatever the timing, and a rank needs only one
//!   gradient buffer to make progress. Only `CloseRound` closes a round without a member.
//!   On GPUs a round spans the slice, so that each reduce is summed over the replicas at once.
//! - *Attendance* rises once the whole subtree attends, behind all of its offers.
//! - A *vote* rises once the whole subtree has cast it, or a later one.

mod meeting;
mod message;
mod tree;

use std::collections::{BTreeMap, VecDeque};

pub(crate) use meeting::{Attendance, Deletions, Tally, Topic};
pub use message::Message;
pub(crate) use message::{Kind, Offer, Order, Round};

use self::meeting::Arrival;
use self::tree::Branch;
use crate::{ChunkId, Error, Grid, IdSet, Parked, Rank, Role, Serial};

pub(crate) enum Output {
    Send(Rank, Message),
    Order(Order),
    Parked(Parked),
    Urge(Serial),
    /// On rank 0: every rank has voted for this.
    Agreed(Serial),
    Commit {
        serial: Serial,
        saves: bool,
    },
}

/// What has come from this rank itself, or from one child in its group.
#[derive(Debug, Default)]
struct Source {
    rounds: VecDeque<Round>,
    /// Rounds close without it until it is heard from again.
    late: bool,
}

/// One rank's node in the tree.
pub(crate) struct Sequencer {
    rank: Rank,
    group: Branch,
    /// Empty unless this rank leads its group.
    slice: Branch,
    /// Empty unless this rank leads its slice.
    job: Branch,
    wants: BTreeMap<ChunkId, IdSet>,
    /// How often each chunk has been gathered through NCCL.
    gathers: BTreeMap<ChunkId, u64>,
    has_gpu: bool,
    has_nccl: bool,
    sources: BTreeMap<Rank, Source>,
    drained: usize,
    attendances: BTreeMap<Rank, Attendance>,
    arrivals: BTreeMap<Rank, Arrival>,
    /// This slice's tally, while it waits for the other slices.
    held: Option<Tally>,
    votes: BTreeMap<Rank, Serial>,
    voted: Serial,
    urged: Serial,
    outputs: VecDeque<Output>,
}

impl Sequencer {
    pub fn new(grid: &Grid, rank: Rank, has_gpu: bool) -> Self {
        let branch = |role, takes_part: bool| match takes_part {
            true => Branch::of(&grid.group(rank, role), grid.index(rank, role)),
            false => Branch::default(),
        };
        let group = branch(Role::Shard, true);
        let slice = branch(Role::Replicate, group.parent.is_none());
        let sources = group.children.iter().chain(slice.children.iter().filter(|_| has_gpu)).chain([&rank]);
        Self {
            rank,
            sources: sources.map(|&from| (from, Source::default())).collect(),
            slice,
            job: branch(Role::Model, grid.data_rank(rank) == 0),
            gathers: BTreeMap::new(),
            has_gpu,
            has_nccl: has_gpu,
            drained: 0,
            group,
            wants: BTreeMap::new(),
            attendances: BTreeMap::new(),
            arrivals: BTreeMap::new(),
            held: None,
            votes: BTreeMap::new(),
            voted: 0,
            urged: 0,
            outputs: VecDeque::new(),
        }
    }

    /// The ranks that this one exchanges messages with.
    pub fn neighbours(&self) -> Vec<Rank> {
        self.children().chain(self.parent()).collect()
    }

    pub fn poll(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// Takes a message from a neighbour, or from this rank's own manager.
    pub fn receive(&mut self, from: Rank, kind: Kind) -> Result<(), Error> {
        let in_group = from == self.rank || self.group.children.contains(&from);
        let is_source = self.sources.contains_key(&from);
        match kind {
            Kind::Want { chunk, gathers, .. } if in_group && gathers < self.gathers_of(chunk) => {}
            Kind::Want { chunk, members, urgent, .. } if in_group => self.want(chunk, &members, urgent),
            Kind::Read(member, access) if in_group => {
                self.raise(Kind::Read(member, access.clone()), Order::Read(member, access));
            }
            Kind::Pull(member, batch) if in_group => {
                self.raise(Kind::Pull(member, batch.clone()), Order::Pull(member, batch));
            }
            Kind::Custom(rank, io) if in_group || self.slice.children.contains(&from) => {
                self.raise(Kind::Custom(rank, io.clone()), Order::Custom(rank, io));
            }
            Kind::Leave if is_source && !self.has_nccl => {}
            Kind::Leave if is_source => self.raise(Kind::Leave, Order::Leave),
            Kind::Drained if is_source => {
                self.drained += 1;
                if self.drained == self.sources.len() {
                    self.raise(Kind::Drained, Order::Drained);
                }
            }
            Kind::Offers(round) if is_source => {
                let source = self.sources.entry(from).or_default();
                source.rounds.push_back(round);
                source.late = false;
                self.close_rounds();
            }
            Kind::CloseRound if is_source => self.close_round_early(),
            Kind::Attend(attendance) if in_group || self.slice.children.contains(&from) => {
                self.attendances.insert(from, *attendance);
                self.close_rounds();
                self.close_attendance()?;
            }
            Kind::Arrive(arrival) if self.job.children.contains(&from) => self.arrive(from, arrival)?,
            Kind::Release(sum) if self.job.parent == Some(from) => self.release(sum)?,
            Kind::Order(order) if self.parent_in_slice() == Some(from) => self.order(order),
            Kind::Parked(parked) => {
                self.spread(from, &Kind::Parked(parked.clone()));
                self.outputs.push_back(Output::Parked(parked));
            }
            Kind::Urge(serial) if serial <= self.urged => {}
            Kind::Urge(serial) => {
                self.urged = serial;
                self.spread(from, &kind);
                self.outputs.push_back(Output::Urge(serial));
            }
            Kind::Vote(serial) if in_group || self.children().any(|child| child == from) => {
                self.vote(from, serial)
            }
            Kind::Commit { serial, saves } if self.parent().unwrap_or(self.rank) == from => {
                self.spread(from, &kind);
                self.outputs.push_back(Output::Commit { serial, saves });
            }
            _ => return Err(Error::BadMessage("a message from the wrong side of the tree")),
        }
        Ok(())
    }

    /// Takes the want of `members`: this rank, or some below it.
    pub fn want(&mut self, chunk: ChunkId, members: &IdSet, urgent: bool) {
        let mut pooled = self.wants.remove(&chunk).unwrap_or_default();
        pooled.merge(members);
        if !urgent && pooled.len() < self.group.span {
            self.wants.insert(chunk, pooled);
        } else if self.group.parent.is_some() || !pooled.is_empty() {
            let want = Kind::Want { chunk, members: pooled.clone(), urgent, gathers: self.gathers_of(chunk) };
            self.raise(want, Order::Gather(chunk, pooled));
        }
    }

    fn gathers_of(&self, chunk: ChunkId) -> u64 {
        self.gathers.get(&chunk).copied().unwrap_or(0)
    }

    fn vote(&mut self, from: Rank, serial: Serial) {
        self.votes.insert(from, serial);
        let least = self.votes.values().min().filter(|_| self.votes.len() > self.children().count());
        if let Some(&least) = least.filter(|&&least| least > self.voted) {
            self.voted = least;
            match self.parent() {
                Some(parent) => self.send(parent, Kind::Vote(least)),
                None => self.outputs.push_back(Output::Agreed(least)),
            }
        }
    }

    fn close_round_early(&mut self) {
        if self.sources.values().any(|source| !source.rounds.is_empty()) {
            self.sources.values_mut().for_each(|source| source.late |= source.rounds.is_empty());
            self.close_rounds();
        }
        if let Some(parent) = self.parent_for(self.has_gpu) {
            self.send(parent, Kind::CloseRound);
        }
    }

    fn close_rounds(&mut self) {
        let awaited = |from, source: &Source, attendances: &BTreeMap<_, _>| {
            source.rounds.is_empty() && !source.late && !attendances.contains_key(&from)
        };
        while !self.sources.iter().any(|(&from, source)| awaited(from, source, &self.attendances)) {
            let mut round = Round::default();
            self.sources
                .values_mut()
                .filter_map(|source| source.rounds.pop_front())
                .for_each(|next| round.merge(next));
            if round.0.is_empty() {
                return;
            }
            self.raise(Kind::Offers(round.clone()), Order::Reduce(round));
        }
    }

    fn close_attendance(&mut self) -> Result<(), Error> {
        let expected = 1 + self.group.children.len() + self.slice.children.len();
        let Some(attendance) = pool(&mut self.attendances, expected, Attendance::merge)? else {
            return Ok(());
        };
        self.sources.values_mut().for_each(|source| source.late = false);
        match self.parent_in_slice() {
            Some(parent) => self.send(parent, Kind::Attend(Box::new(attendance))),
            None if attendance.topic.spans_slices() => {
                let arrival = attendance.arrival();
                self.held = Some(attendance.tally);
                self.arrive(self.rank, arrival)?;
            }
            None => self.order(Order::Meet(attendance.tally)),
        }
        Ok(())
    }

    fn arrive(&mut self, from: Rank, arrival: Arrival) -> Result<(), Error> {
        self.arrivals.insert(from, arrival);
        match (pool(&mut self.arrivals, 1 + self.job.children.len(), Arrival::merge)?, self.job.parent) {
            (Some(arrival), Some(parent)) => self.send(parent, Kind::Arrive(arrival)),
            (Some(arrival), None) => self.release(arrival.sum)?,
            (None, _) => {}
        }
        Ok(())
    }

    fn release(&mut self, sum: f64) -> Result<(), Error> {
        let tally = self.held.take().ok_or(Error::BadMessage("a release from no meeting"))?;
        self.outputs
            .extend(self.job.children.iter().map(|&to| Output::Send(to, Message(Kind::Release(sum)))));
        self.order(Order::Meet(Tally { sum, ..tally }));
        Ok(())
    }

    /// Passes a request up the tree or, at its root, makes it an order.
    fn raise(&mut self, request: Kind, order: Order) {
        match self.parent_for(self.spans_slice(&order)) {
            Some(parent) => self.send(parent, request),
            None => self.order(order),
        }
    }

    fn order(&mut self, order: Order) {
        match order {
            Order::Gather(chunk, _) if self.has_nccl => {
                self.wants.remove(&chunk);
                *self.gathers.entry(chunk).or_default() += 1;
            }
            Order::Leave => self.has_nccl = false,
            _ => {}
        }
        let replicas = if self.spans_slice(&order) { self.slice.children.as_slice() } else { &[] };
        let children = self.group.children.iter().chain(replicas);
        self.outputs.extend(children.map(|&to| Output::Send(to, Message(Kind::Order(order.clone())))));
        self.outputs.push_back(Output::Order(order));
    }

    fn spans_slice(&self, order: &Order) -> bool {
        match order {
            Order::Meet(_) | Order::Custom(..) | Order::Leave | Order::Drained => true,
            Order::Reduce(_) => self.has_gpu,
            Order::Gather(..) | Order::Read(..) | Order::Pull(..) => false,
        }
    }

    fn parent_for(&self, spans_slice: bool) -> Option<Rank> {
        if spans_slice { self.parent_in_slice() } else { self.group.parent }
    }

    fn parent_in_slice(&self) -> Option<Rank> {
        self.group.parent.or(self.slice.parent)
    }

    fn parent(&self) -> Option<Rank> {
        self.parent_in_slice().or(self.job.parent)
    }

    fn children(&self) -> impl Iterator<Item = Rank> {
        [&self.group, &self.slice, &self.job].into_iter().flat_map(|branch| &branch.children).copied()
    }

    fn spread(&mut self, from: Rank, kind: &Kind) {
        for to in self.neighbours().into_iter().filter(|&to| to != from) {
            self.send(to, kind.clone());
        }
    }

    fn send(&mut self, to: Rank, kind: Kind) {
        self.outputs.push_back(Output::Send(to, Message(kind)));
    }
}

/// Once `expected` items are in, takes them and merges them in order of rank, so that sums are repeatable.
fn pool<T>(
    items: &mut BTreeMap<Rank, T>,
    expected: usize,
    merge: impl Fn(T, T) -> Result<T, Error>,
) -> Result<Option<T>, Error> {
    if items.len() < expected {
        return Ok(None);
    }
    let mut items = std::mem::take(items).into_values();
    items.next().map(|first| items.try_fold(first, merge)).transpose()
}
