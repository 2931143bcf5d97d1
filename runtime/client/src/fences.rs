//! What must wait for the trainer's kernels: a block's release, and the offer of gradients that they write.
//!
//! An operator only queues its kernels. So each leaves an event in its stream, and whatever follows from it is put
//! off until a later call finds that event done. On the CPU there are no events, and nothing is put off for long.

use std::collections::VecDeque;
use std::io;

use shardkeep_core::{ChunkId, Request};
use shardkeep_device::cuda::{Context, Event, StreamHandle};

pub(crate) enum Deferred {
    Unpin(Vec<ChunkId>),
    Offer(Request),
}

pub(crate) struct Fences {
    gpu: Option<Context>,
    /// Each action waits for its own event, and for all before it.
    queue: VecDeque<(Option<Event>, Option<Deferred>)>,
    spare: Vec<Event>,
}

impl Fences {
    pub fn new(gpu: Option<Context>) -> Self {
        Self { gpu, queue: VecDeque::new(), spare: Vec::new() }
    }

    /// Puts `action` off until what `stream` has now is done.
    pub fn after(&mut self, stream: StreamHandle, action: Option<Deferred>) -> io::Result<()> {
        let event = self.gpu.map(|gpu| self.spare.pop().map_or_else(|| Event::new(gpu), Ok)).transpose()?;
        event.as_ref().map_or(Ok(()), |event| event.record(stream))?;
        self.queue.push_back((event, action));
        Ok(())
    }

    /// Puts `action` behind all others.
    pub fn last(&mut self, action: Deferred) {
        self.queue.push_back((None, Some(action)));
    }

    pub fn actions(&self) -> impl Iterator<Item = &Deferred> {
        self.queue.iter().filter_map(|(_, action)| action.as_ref())
    }

    /// Whether the oldest event is done, or there is none.
    pub fn is_due(&self) -> io::Result<bool> {
        self.queue.front().and_then(|(event, _)| event.as_ref()).map_or(Ok(true), Event::is_done)
    }

    /// The next action that need wait no longer.
    pub fn pop_due(&mut self) -> io::Result<Option<Deferred>> {
        while self.is_due()?
            && let Some((event, action)) = self.queue.pop_front()
        {
            self.spare.extend(event);
            if action.is_some() {
                return Ok(action);
            }
        }
        Ok(None)
    }
}
