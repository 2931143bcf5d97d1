//! The trainer's side of a backward pass: collects gradients chunk by chunk, and says when to offer them.

use std::collections::{BTreeSet, VecDeque};

use crate::{ChunkId, Place, Position, Request, TensorId};

/// The most buffers that a trainer fills at once. A chunk with an unused tensor never completes, so without a
/// limit a sparse model would hold all of its gradients. It is fixed, so that sums do not depend on any setting.
pub(crate) const MAX_OPEN: usize = 3;

#[derive(Debug)]
struct Open {
    chunk: ChunkId,
    place: Place,
    /// The tensors that are ready for the reduce.
    ready: BTreeSet<TensorId>,
}

/// Where to put a gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    /// The start of the chunk's buffer.
    pub place: Place,
    /// Whether the tensor already has a gradient there, to be added to.
    pub occupied: bool,
}

/// The gradient buffers that a trainer has open.
#[derive(Debug, Default)]
pub struct Outbox {
    chunk_of: Vec<ChunkId>,
    tensors_in: Vec<usize>,
    /// Least recently written first.
    open: VecDeque<Open>,
}

impl Outbox {
    /// Learns of the tensors in an [`Answer::Registered`](crate::Answer::Registered).
    pub fn register(&mut self, positions: &[Position]) {
        for &Position { chunk, .. } in positions {
            self.chunk_of.push(chunk);
            self.tensors_in.resize(self.tensors_in.len().max(chunk + 1), 0);
            self.tensors_in[chunk] += 1;
        }
    }

    /// The chunk of `tensor`.
    pub fn chunk_of(&self, tensor: TensorId) -> Option<ChunkId> {
        self.chunk_of.get(tensor).copied()
    }

    /// Where the gradient of `tensor` goes, unless its chunk must be opened first.
    pub fn slot(&self, tensor: TensorId) -> Option<Slot> {
        let open = &self.open[self.index_of(tensor)?];
        Some(Slot { place: open.place, occupied: open.ready.contains(&tensor) })
    }

    /// The offer to make before another buffer is opened, if any.
    pub fn make_room(&mut self) -> Option<Request> {
        if self.open.len() < MAX_OPEN { None } else { self.flush() }
    }

    /// Takes the buffer that [`Request::Open`] was answered with.
    pub fn opened(&mut self, chunk: ChunkId, place: Place) {
        self.open.push_back(Open { chunk, place, ready: BTreeSet::new() });
    }

    /// Notes that the gradient of `tensor` is in its slot. Returns the offer to make if its chunk is complete.
    pub fn written(&mut self, tensor: TensorId) -> Option<Request> {
        let mut open = self.open.remove(self.index_of(tensor)?)?;
        open.ready.insert(tensor);
        if open.ready.len() == self.tensors_in[open.chunk] {
            return Some(offer(open));
        }
        self.open.push_back(open);
        None
    }

    /// Offers one of the open buffers. Call it until none is left when backward ends.
    pub fn flush(&mut self) -> Option<Request> {
        self.open.pop_front().map(offer)
    }

    fn index_of(&self, tensor: TensorId) -> Option<usize> {
        let chunk = self.chunk_of(tensor)?;
        self.open.iter().position(|open| open.chunk == chunk)
    }
}

fn offer(open: Open) -> Request {
    Request::Offer(open.chunk, open.ready.into_iter().collect())
}
