//! Pins the chunks that an operator reads, and says what the manager must hear of it.

use crate::{ChunkId, Extent, Pins, Place, Position, Request};

/// What came of asking for chunks.
#[derive(Debug, PartialEq)]
pub enum Borrowed {
    /// They are pinned in these places. The request, if any, needs no answer.
    Hit(Vec<Place>, Option<Request>),
    /// None is pinned. The answer to this request pins them.
    Miss(Request),
}

/// A trainer's record of the chunks.
#[derive(Debug, Default)]
pub struct Borrower {
    block_bytes: Vec<usize>,
    /// What the manager last heard was in use. Runs of operators on one chunk cost it one message.
    last_used: Vec<ChunkId>,
}

impl Borrower {
    /// Learns of the tensors in an [`Answer::Registered`](crate::Answer::Registered).
    pub fn register(&mut self, positions: &[Position]) {
        for &Position { chunk, block_bytes, .. } in positions {
            self.block_bytes.resize(self.block_bytes.len().max(chunk + 1), 0);
            self.block_bytes[chunk] = block_bytes;
        }
    }

    /// Pins all of `chunks` or none.
    pub fn borrow(&mut self, chunks: &[ChunkId], pins: Pins<'_>) -> Borrowed {
        let places: Vec<_> = chunks.iter().map_while(|&chunk| pins.pin(chunk)).collect();
        if places.len() < chunks.len() {
            chunks[..places.len()].iter().for_each(|&chunk| pins.unpin(chunk));
            return Borrowed::Miss(Request::Need(chunks.to_vec()));
        }
        Borrowed::Hit(places, self.used(chunks).then(|| Request::Use(chunks.to_vec())))
    }

    /// Notes that the manager knows `chunks` to be in use, and says whether that is news.
    pub fn used(&mut self, chunks: &[ChunkId]) -> bool {
        std::mem::replace(&mut self.last_used, chunks.to_vec()) != chunks
    }

    /// Whether the manager takes these for the chunks that are in use.
    pub fn is_current(&self, chunks: &[ChunkId]) -> bool {
        self.last_used == chunks
    }

    /// The bytes that `chunk`, or its gradients, take at `place`.
    pub fn extent(&self, chunk: ChunkId, place: Place) -> Extent {
        Extent { place, bytes: self.block_bytes.get(chunk).copied().unwrap_or(0) }
    }
}
