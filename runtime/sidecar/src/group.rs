//! The links from every pod to the first, the coordinator. They outlast attempts, until a pod is lost.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use shardkeep_pod::Failure;
use shardkeep_protocol::frame::{self, MAX_FRAME_BYTES};

use crate::checkpoint::share::{ToPublisher, Written};
use crate::state::stop::Stop;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);

/// A pod that is silent for this long is taken for dead.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);

/// Why a group's work stops.
#[derive(Debug)]
pub(crate) enum Abort {
    /// It has lost a pod.
    Regroup,
    /// The job cannot go on.
    Fail(Failure),
}

/// What another pod tells this one unasked.
#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The attempt of this round is over.
    Stopped(u64, Stop),
    Failed(Failure),
    /// From this pod, with what it has to say of a store that is down.
    Heartbeat(usize, Option<String>),
}

#[derive(Serialize, Deserialize)]
enum Message {
    /// One pod's value in an all-gather, as a frame.
    Value(Vec<u8>),
    Notice(Notice),
    Written(Box<Written>),
}

struct Link {
    writer: Mutex<TcpStream>,
    /// Closing must not wait for a write.
    stream: TcpStream,
    values: Mutex<mpsc::Receiver<Vec<u8>>>,
}

/// The receiving half of the link to a pod.
pub(crate) struct Reader(usize, TcpStream, mpsc::Sender<Vec<u8>>);

pub(crate) struct Group {
    pub generation: u64,
    /// The coordinator has one for each other pod in turn, and they have one each.
    links: Vec<Link>,
    is_coordinator: bool,
    pods: usize,
    /// The attempts that this group has made, the current one included.
    round: AtomicU64,
    is_closed: AtomicBool,
    publisher: mpsc::Sender<ToPublisher>,
}

impl Group {
    /// `streams` are by pod. Each reader needs a thread that [listens](Self::listen).
    pub fn new(
        generation: u64,
        pods: usize,
        streams: BTreeMap<usize, TcpStream>,
        publisher: mpsc::Sender<ToPublisher>,
    ) -> io::Result<(Self, Vec<Reader>)> {
        let (is_coordinator, mut links, mut readers) = (!streams.contains_key(&0), Vec::new(), Vec::new());
        for (other, stream) in streams {
            stream.set_read_timeout(Some(SILENCE_LIMIT))?;
            stream.set_write_timeout(Some(SILENCE_LIMIT))?;
            let (sender, values) = mpsc::channel();
            readers.push(Reader(other, stream.try_clone()?, sender));
            links.push(Link { writer: stream.try_clone()?.into(), stream, values: values.into() });
        }
        let (round, is_closed) = Default::default();
        Ok((Self { generation, links, is_coordinator, pods, round, is_closed, publisher }, readers))
    }

    /// Every pod's value, in order. All must call it, with one type.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<Vec<T>, Abort> {
        let broken = |error| Abort::Fail(Failure::runtime(format!("the sidecars cannot agree: {error}")));
        let next = |link: &Link| lock(&link.values).recv().map_err(|_| Abort::Regroup);
        let own = encode(own).map_err(broken)?;
        let values: Vec<_> = if self.is_coordinator {
            let values: Vec<_> =
                [Ok(own)].into_iter().chain(self.links.iter().map(next)).collect::<Result<_, _>>()?;
            let frames: io::Result<Vec<_>> =
                values.iter().map(|value| encode(&Message::Value(value.clone()))).collect();
            self.send(&frames.map_err(broken)?.concat());
            values
        } else {
            self.send(&encode(&Message::Value(own)).map_err(broken)?);
            self.links.iter().cycle().take(self.pods).map(next).collect::<Result<_, _>>()?
        };
        values.iter().map(|value| frame::read(&mut &value[..], MAX_FRAME_BYTES).map_err(broken)).collect()
    }

    /// From now on, news of the last attempt is stale.
    pub fn begin_round(&self) {
        self.round.fetch_add(1, Ordering::SeqCst);
    }

    pub fn round(&self) -> u64 {
        self.round.load(Ordering::SeqCst)
    }

    /// Ends the attempt on the coordinator or, from there, on every other pod.
    pub fn announce_stop(&self, stop: Stop) {
        self.broadcast(&Message::Notice(Notice::Stopped(self.round(), stop)));
    }

    /// The same for the job.
    pub fn announce_failure(&self, failure: &Failure) {
        self.broadcast(&Message::Notice(Notice::Failed(failure.clone())));
    }

    /// Tells the coordinator of a share of a checkpoint.
    pub fn report(&self, written: Written) {
        match self.is_coordinator {
            true => _ = self.publisher.send(ToPublisher::Add(Box::new(written))),
            false => self.broadcast(&Message::Written(Box::new(written))),
        }
    }

    pub fn close(&self) {
        self.mark_closed();
        self.links.iter().for_each(|link| _ = link.stream.shutdown(Shutdown::Both));
    }

    /// Leaves the links up, and says whether the group was open.
    pub fn mark_closed(&self) -> bool {
        !self.is_closed.swap(true, Ordering::SeqCst)
    }

    /// Whether it has lost a pod, or been closed.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }

    /// Until the group is closed.
    pub fn send_heartbeats(&self, pod: usize, outage: impl Fn() -> Option<String>) {
        while !self.is_closed() {
            self.broadcast(&Message::Notice(Notice::Heartbeat(pod, outage())));
            thread::sleep(HEARTBEAT_INTERVAL);
        }
    }

    /// Reads a link until it ends, and returns how it did.
    pub fn listen(&self, Reader(other, stream, values): &Reader, hear: impl Fn(Notice)) -> String {
        let mut stream = BufReader::new(stream);
        let error = loop {
            match frame::read(&mut stream, MAX_FRAME_BYTES) {
                Ok(Message::Value(value)) => _ = values.send(value),
                Ok(Message::Notice(notice)) => hear(notice),
                Ok(Message::Written(written)) => _ = self.publisher.send(ToPublisher::Add(written)),
                Err(error) => break error,
            }
        };
        let how = match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => "stopped answering",
            _ => "was lost",
        };
        // The coordinator also hangs up when it has lost another pod.
        if self.is_coordinator { format!("pod {other} {how}") } else { format!("a pod {how}") }
    }

    fn broadcast(&self, message: &Message) {
        match encode(message) {
            Ok(frame) => self.send(&frame),
            Err(error) => tracing::warn!("cannot tell the other pods: {error}"),
        }
    }

    fn send(&self, frames: &[u8]) {
        // The thread that reads a link reports it, once it has read what the other end said last.
        for link in self.links.iter().filter(|link| lock(&link.writer).write_all(frames).is_err()) {
            _ = link.stream.shutdown(Shutdown::Both);
        }
    }
}

fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    frame::write(&mut bytes, message).map(|()| bytes)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
