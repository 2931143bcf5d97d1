//! Which chunks have a block, and which of them should lose it first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::iter;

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

#[derive(Debug, Default)]
pub(crate) struct Cache {
    pub blocks: BTreeMap<ChunkId, Block>,
    /// The chunks of the trainer's latest operator, which are never evicted.
    pub current: Vec<ChunkId>,
}

impl Cache {
    pub fn state(&self, chunk: ChunkId) -> Option<State> {
        self.blocks.get(&chunk).map(|block| block.state)
    }

    /// The chunks of `pool` that may be evicted now or once they are ready, farthest next use first.
    pub fn victims(&self, pool: Pool, forecast: &Forecast) -> impl Iterator<Item = ChunkId> + use<> {
        let in_pool = self.blocks.iter().filter(|(_, block)| block.pool == pool).map(|(&chunk, _)| chunk);
        let idle = in_pool.filter(|chunk| self.current.binary_search(chunk).is_err());
        // Callers mostly take only the first, so the rest are left unsorted.
        let mut heap = BinaryHeap::from_iter(idle.map(|chunk| (forecast.distance(chunk), Reverse(chunk))));
        iter::from_fn(move || heap.pop().map(|(_, Reverse(chunk))| chunk))
    }
}
