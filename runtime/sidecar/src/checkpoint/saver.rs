//! Feeds a rank's state to a writer, straight from where it is kept.
//!
//! The state holds still from one commit to the next, so nothing on the host is copied aside unless the writer is
//! still busy when the next comes. Then the rest goes to spare memory, and only without that does training wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{io, thread};

use shardkeep_checkpoint::{Error, Name, Upload};
use shardkeep_core::{Lane, Rank, Snapshot, Span};
use shardkeep_device::Device;
use shardkeep_protocol::Timer;

use super::feed::{Feed, SEGMENT_BYTES};
use super::share::{Target, Written};
use crate::pod::Pod;
use crate::store::Store;

/// Enough to keep the writer busy.
const READ_AHEAD_BYTES: usize = 4 * SEGMENT_BYTES;

const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The longest that training waits for a writer that takes no bytes.
const STALL_LIMIT: Duration = Duration::from_secs(30);

/// What the writer shows of itself.
#[derive(Default)]
struct Gauge {
    taken_bytes: AtomicUsize,
    is_busy: AtomicBool,
    has_failed: AtomicBool,
}

pub(crate) struct Saver {
    pod: Arc<Pod>,
    rank: Rank,
    feed: Option<Feed>,
    /// How much of its bytes may be copied aside.
    spare_bytes: usize,
    gauge: Arc<Gauge>,
}

impl Saver {
    pub fn new(pod: Arc<Pod>, rank: Rank) -> Self {
        Self { pod, rank, feed: None, spare_bytes: 0, gauge: Arc::default() }
    }

    pub fn start<D: Device>(
        &mut self,
        snapshot: Snapshot,
        target: &Target,
        store: &mut Store<D>,
    ) -> io::Result<()> {
        self.drain(store)?;
        // A store that is slow holds training up. One that fails must not.
        let timer = self.time_stall();
        self.wait(|gauge| !gauge.is_busy.load(SeqCst) || gauge.has_failed.load(SeqCst));
        drop(timer);
        let Some(uri) = self.pod.change(|state| {
            state.shares = (state.shares.0 + 1, state.shares.1 + 1);
            state.checkpoint_uri()
        }) else {
            self.pod.change(|state| state.shares.1 -= 1);
            return Ok(());
        };
        let name = Name { step: snapshot.step, stamp: target.stamp, job: target.job.clone() };
        let share = Err(Error::Failed(format!(
            "{uri} has not taken the last checkpoint, so that of step {} is left out",
            name.step
        )));
        let mut written = Written { uri, name, serial: snapshot.serial, rank: self.rank, share };
        if self.gauge.is_busy.swap(true, SeqCst) {
            self.gauge.has_failed.store(true, SeqCst);
            report(&self.pod, written);
            return Ok(());
        }

        let upload = Upload::new(snapshot, self.rank);
        let spare_bytes = upload.spare_bytes();
        let (feed, segments) = Feed::new(upload.regions(), spare_bytes, store)?;
        (self.feed, self.spare_bytes) = (Some(feed), spare_bytes);
        let gauge = self.gauge.clone();
        self.pod.spawn("writer", move |pod| {
            let _timer = pod.recorder(written.rank).time(|| Span::new(Lane::Checkpoint, "write"));
            let mut lost = None;
            let segments = segments.map_while(|segment| segment.map_err(|error| lost = Some(error)).ok());
            let segments = segments.inspect(|segment| _ = gauge.taken_bytes.fetch_add(segment.len(), SeqCst));
            written.share =
                pod.stores.open(&written.uri).and_then(|store| upload.run(&store, &written.name, segments));
            if let Some(error) = lost {
                written.share = Err(Error::Failed(format!("cannot copy the state from the GPU: {error}")));
            }
            gauge.has_failed.store(written.share.is_err(), SeqCst);
            gauge.is_busy.store(false, SeqCst);
            report(pod, written);
        });
        Ok(())
    }

    /// How long the queue may wait for other work before it calls [`feed`](Self::feed).
    pub fn pause(&self) -> Duration {
        match self.feed.as_ref().filter(|feed| feed.has_more_to_read()) {
            Some(_) if self.has_room(READ_AHEAD_BYTES) => Duration::ZERO,
            Some(_) => POLL_INTERVAL,
            None => Duration::MAX,
        }
    }

    /// Hands over one more segment, if the writer is ready for it.
    pub fn feed<D: Device>(&mut self, store: &mut Store<D>) -> io::Result<()> {
        if self.has_room(READ_AHEAD_BYTES) { self.feed_one(store) } else { Ok(()) }
    }

    /// Hands over all that is left, because the state is about to change.
    pub fn drain<D: Device>(&mut self, store: &mut Store<D>) -> io::Result<()> {
        let is_behind = |feed: &Feed| feed.has_more_to_read() || !feed.downloads_have_started();
        let _timer = self.feed.as_ref().is_some_and(is_behind).then(|| self.time_stall());
        let room = self.spare_bytes.max(READ_AHEAD_BYTES);
        while self.feed.as_ref().is_some_and(Feed::has_more_to_read) {
            match self.wait(|_| self.has_room(room)) {
                true => self.feed_one(store)?,
                false => self.feed = None,
            }
        }
        self.wait(|_| self.feed.as_ref().is_none_or(Feed::downloads_have_started));
        self.feed = None;
        Ok(())
    }

    fn feed_one<D: Device>(&mut self, store: &mut Store<D>) -> io::Result<()> {
        self.feed.as_mut().map_or(Ok(()), |feed| feed.send_next(store))
    }

    /// A writer that has given up takes nothing more, which the next segment will show.
    fn has_room(&self, bytes: usize) -> bool {
        self.feed.as_ref().is_none_or(|feed| feed.queued_bytes() < bytes) || !self.gauge.is_busy.load(SeqCst)
    }

    fn time_stall(&self) -> Timer {
        self.pod.recorder(self.rank).time(|| Span::new(Lane::Kernel, "checkpoint"))
    }

    /// False if the writer has stalled.
    fn wait(&self, is_ready: impl Fn(&Gauge) -> bool) -> bool {
        let mut last = (usize::MAX, Instant::now());
        while !is_ready(&self.gauge) {
            match self.gauge.taken_bytes.load(SeqCst) {
                taken if taken != last.0 => last = (taken, Instant::now()),
                _ if last.1.elapsed() > STALL_LIMIT => return false,
                // One outage holds training up only once.
                _ if self.gauge.has_failed.load(SeqCst) && self.pod.stores.outage().is_some() => {
                    return false;
                }
                _ => thread::sleep(POLL_INTERVAL),
            }
        }
        true
    }
}

fn report(pod: &Pod, written: Written) {
    if let Some(group) = pod.group() {
        group.report(written);
    }
    pod.change(|state| state.shares.1 -= 1);
}
