//! Makes the script's streams and the NCCL thread's wait for each other's events, so that the host waits for neither.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shardkeep_core::{Extent, Hazards};
use shardkeep_device::cuda::{Context, Event, StreamHandle};

/// The [`Hazards`] of one GPU, which the script's threads and the NCCL thread share.
#[derive(Debug)]
pub struct Streams {
    context: Context,
    hazards: Mutex<Hazards<Arc<Event>>>,
}

impl Streams {
    /// For the streams of `context`.
    pub fn new(context: Context) -> Self {
        Self { context, hazards: Mutex::default() }
    }

    /// Call it before the script queues kernels that use `extents` on `stream`.
    pub fn before_operator(&self, stream: StreamHandle, extents: &[Extent]) -> io::Result<()> {
        let event = self.hazards().before_operator(stream.0, extents);
        event.map_or(Ok(()), |event| event.hold(stream))
    }

    /// Call it after them, and before the sidecar can hear that the script is done with `extents`.
    pub fn after_operator(&self, stream: StreamHandle, extents: &[Extent]) -> io::Result<()> {
        self.record(stream).map(|event| self.hazards().after_operator(stream.0, extents, &event))
    }

    /// Has the script's `stream` wait for all that the NCCL thread has launched.
    pub fn join(&self, stream: StreamHandle) -> io::Result<()> {
        let event = self.hazards().before_all(stream.0);
        event.map_or(Ok(()), |event| event.hold(stream))
    }

    pub(super) fn before_launch(&self, stream: StreamHandle, extents: &[Extent]) -> io::Result<()> {
        let events = self.hazards().before_launch(extents);
        events.iter().try_for_each(|event| event.hold(stream))
    }

    pub(super) fn after_launch(&self, stream: StreamHandle, extents: &[Extent]) -> io::Result<()> {
        self.record(stream).map(|event| self.hazards().after_launch(extents, &event))
    }

    /// An event at the present end of `stream`.
    pub fn record(&self, stream: StreamHandle) -> io::Result<Arc<Event>> {
        let event = Event::new(self.context)?;
        event.record(stream).map(|()| Arc::new(event))
    }

    fn hazards(&self) -> MutexGuard<'_, Hazards<Arc<Event>>> {
        self.hazards.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
