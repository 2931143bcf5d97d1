//! Which chunks have a block, and which of them should lose it first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::memory::forecast::Forecast;
use crate::memory::pools::Pool;
use crate::{ChunkId, Place};

/// The life of a chunk that has a block: `Wanted → (Urged →) Loading → Ready`, and then it is evicted.
///
/// Whether a ready chunk is in use is not a state but a count, in the pin table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// Asked for, to be gathered when all members want it.
    Wanted,
    /// Asked for, to be gathered at once.
    Urged,
    /// Its gather is in the queue.
    Loading,
    /// In the pin table.
    Ready,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub pool: Pool,
    pub place: Place,
    pub state: State,
}

/// A chunk's next use, and the chunk. The greatest is evicted first.
pub(crate) type Victim = (usize, Reverse<ChunkId>);

#[derive(Debug, Default)]
pub(crate) struct Cache {
    /// Each with the next use under which it is in `by_next_use`.
    blocks: BTreeMap<ChunkId, (Block, usize)>,
    by_next_use: BTreeMap<Pool, BTreeSet<Victim>>,
    /// The forecast's rewinds when that was last sorted.
    rewinds: u64,
    /// The chunks of the trainer's latest operator, which are never evicted.
    pub current: Vec<ChunkId>,
}

impl Cache {
    pub fn state(&self, chunk: ChunkId) -> Option<State> {
        self.blocks.get(&chunk).map(|(block, _)| block.state)
    }

    pub fn has_any(&self, state: State) -> bool {
        self.blocks.values().any(|(block, _)| block.state == state)
    }

    pub fn block(&mut self, chunk: ChunkId) -> Option<&mut Block> {
        self.blocks.get_mut(&chunk).map(|(block, _)| block)
    }

    pub fn insert(&mut self, chunk: ChunkId, block: Block, forecast: &Forecast) {
        self.remove(chunk);
        let next_use = forecast.next_use(chunk);
        self.blocks.insert(chunk, (block, next_use));
        self.by_next_use.entry(block.pool).or_default().insert((next_use, Reverse(chunk)));
    }

    pub fn remove(&mut self, chunk: ChunkId) -> Option<Block> {
        let (block, next_use) = self.blocks.remove(&chunk)?;
        self.by_next_use.get_mut(&block.pool)?.remove(&(next_use, Reverse(chunk)));
        Some(block)
    }

    /// Of the chunks of `pool` that may be evicted now or once they are ready, the one with the farthest next use, or
    /// the one that follows `after`.
    pub fn victim(&mut self, pool: Pool, forecast: &Forecast, after: Option<Victim>) -> Option<Victim> {
        self.sort(pool, forecast);
        let sorted = self.by_next_use.get(&pool)?;
        let mut rest = after.map_or(sorted.range(..), |after| sorted.range(..after));
        rest.rfind(|(_, Reverse(chunk))| self.current.binary_search(chunk).is_err()).copied()
    }

    /// Moves the chunks whose next use has passed, or all of them if the forecast has gone back.
    fn sort(&mut self, pool: Pool, forecast: &Forecast) {
        let (rewinds, now) = forecast.position();
        let outdated: Vec<_> = if std::mem::replace(&mut self.rewinds, rewinds) == rewinds {
            let sorted = self.by_next_use.get(&pool).into_iter().flatten();
            sorted.take_while(|(next_use, _)| *next_use < now).map(|(_, Reverse(chunk))| *chunk).collect()
        } else {
            self.blocks.keys().copied().collect()
        };
        for chunk in outdated {
            if let Some(block) = self.remove(chunk) {
                self.insert(chunk, block, forecast);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    #[test]
    fn victims_come_in_the_order_of_a_scan_whatever_the_trainer_does() {
        const CHUNKS: usize = 12;
        let (mut cache, mut forecast) = (Cache::default(), Forecast::default());
        forecast.reset(0..CHUNKS);
        let block = Block { pool: Pool::Floating, place: Place { slab: 0, offset: 0 }, state: State::Ready };
        for turn in 0..2000_usize {
            // Mostly in order, with jumps both ways.
            let chunk = (turn + turn * turn / 97 * usize::from(turn.is_multiple_of(7))) % CHUNKS;
            forecast.observe(chunk);
            cache.insert(chunk, block, &forecast);
            cache.current = vec![chunk];
            if turn.is_multiple_of(41) {
                forecast.stepped(0);
            }
            let mut scanned = Vec::from_iter(cache.blocks.keys().copied().filter(|&other| other != chunk));
            scanned.sort_by_key(|&chunk| Reverse(forecast.distance(chunk)));
            let first = cache.victim(block.pool, &forecast, None);
            let victims = iter::successors(first, |&last| cache.victim(block.pool, &forecast, Some(last)));
            assert_eq!(Vec::from_iter(victims.map(|(_, Reverse(chunk))| chunk)), scanned);
            if scanned.len() > 6 {
                cache.remove(scanned[turn % 3]);
            }
        }
    }
}
