//! The two streams of every GPU. An item's time is worked out as soon as all that it waits for is known.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use shardkeep_core::Rank;

pub const SCRIPT: usize = 0;
pub const OURS: usize = 1;

/// When a stream reaches a point, once that is known.
pub type Event = Rc<Cell<Option<f64>>>;

pub enum Item {
    Kernel(f64),
    /// It starts once all of these ranks have reached it.
    Collective(Arc<[Rank]>, f64),
    Record(Event),
    Wait(Event),
}

#[derive(Default)]
struct Stream {
    /// Each with the time at which it was queued.
    items: VecDeque<(f64, Item)>,
    /// When the items before those end.
    free_at: f64,
    is_in_collective: bool,
}

pub struct Gpus {
    streams: Vec<[Stream; 2]>,
    /// By a communicator's first and last rank: how many have reached its next call, and when the last did.
    arrivals: BTreeMap<(Rank, Rank), (usize, f64)>,
    /// The ranks whose streams have moved on.
    pub moved: Vec<Rank>,
}

impl Gpus {
    pub fn new(ranks: usize) -> Self {
        Self {
            streams: (0..ranks).map(|_| Default::default()).collect(),
            arrivals: BTreeMap::new(),
            moved: Vec::new(),
        }
    }

    pub fn push(&mut self, rank: Rank, stream: usize, now: f64, item: Item) {
        self.streams[rank][stream].items.push_back((now, item));
        let mut stirred = vec![rank];
        while let Some(rank) = stirred.pop() {
            while self.advance(rank, SCRIPT, &mut stirred) | self.advance(rank, OURS, &mut stirred) {}
            self.moved.push(rank);
        }
    }

    pub fn record(&mut self, rank: Rank, stream: usize, now: f64) -> Event {
        let event = Event::default();
        self.push(rank, stream, now, Item::Record(event.clone()));
        event
    }

    /// When the stream is empty, if that is known yet.
    pub fn end(&self, rank: Rank, stream: usize) -> Option<f64> {
        let stream = &self.streams[rank][stream];
        stream.items.is_empty().then_some(stream.free_at)
    }

    pub fn is_busy(&self, rank: Rank, now: f64) -> bool {
        [SCRIPT, OURS].iter().any(|&stream| self.end(rank, stream).is_none_or(|end| end > now))
    }

    fn advance(&mut self, rank: Rank, stream: usize, stirred: &mut Vec<Rank>) -> bool {
        let stream = &mut self.streams[rank][stream];
        let Some((queued, item)) = stream.items.front().filter(|_| !stream.is_in_collective) else {
            return false;
        };
        let start = stream.free_at.max(*queued);
        stream.free_at = match item {
            Item::Kernel(seconds) => start + seconds,
            Item::Record(event) => {
                event.set(Some(start));
                start
            }
            Item::Wait(event) => match event.get() {
                Some(reached) => start.max(reached),
                None => return false,
            },
            Item::Collective(ranks, seconds) => {
                stream.is_in_collective = true;
                let (ranks, seconds) = (ranks.clone(), *seconds);
                self.arrive(&ranks, start, seconds, stirred);
                return false;
            }
        };
        stream.items.pop_front().is_some()
    }

    fn arrive(&mut self, ranks: &[Rank], time: f64, seconds: f64, stirred: &mut Vec<Rank>) {
        let (count, latest) = self.arrivals.entry((ranks[0], ranks[ranks.len() - 1])).or_default();
        (*count, *latest) = ((*count + 1) % ranks.len(), latest.max(time));
        for &rank in ranks.iter().filter(|_| *count == 0) {
            let stream = &mut self.streams[rank][OURS];
            (stream.free_at, stream.is_in_collective) = (*latest + seconds, false);
            stream.items.pop_front();
            stirred.push(rank);
        }
    }
}
