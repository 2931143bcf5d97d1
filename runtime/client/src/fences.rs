//! What must wait for the script's own collectives: a block's release, and the offer of gradients.
//!
//! An NCCL call of ours waits on the GPU for the kernels that have used its memory, and every rank waits for the
//! call. Kernels behind a collective of the script's may be waiting for one of those ranks. So such a collective
//! leaves an event, and the sidecar hears of nothing that follows until a later call finds the event done.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use shardkeep_core::{ChunkId, Request};
use shardkeep_device::cuda::Event;

pub(crate) enum Deferred {
    Fence(Arc<Event>),
    Unpin(Vec<ChunkId>),
    Offer(Request),
}

/// Each action waits for the fences before it.
#[derive(Default)]
pub(crate) struct Fences(VecDeque<Deferred>);

impl Fences {
    pub fn push(&mut self, deferred: Deferred) {
        self.0.push_back(deferred);
    }

    pub fn actions(&self) -> impl Iterator<Item = &Deferred> {
        self.0.iter().filter(|deferred| !matches!(deferred, Deferred::Fence(_)))
    }

    /// Whether the oldest entry need wait no longer.
    pub fn is_due(&self) -> io::Result<bool> {
        if let Some(Deferred::Fence(event)) = self.0.front() { event.is_done() } else { Ok(true) }
    }

    pub fn pop_due(&mut self) -> io::Result<Option<Deferred>> {
        Ok(if self.is_due()? { self.0.pop_front() } else { None })
    }
}
