//! Opens the data link between two ranks when they first exchange. Where NCCL does the work, few ever do.

use std::collections::BTreeMap;
use std::io;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use shardkeep_core::Rank;

use crate::dial::{REDIAL_PAUSE, dial, tune};
use crate::handshake::{Channel, Credentials, LinkId};

/// The other pod has answered on this port already, so it is lost if it stays silent for so long.
const DIAL_TIMEOUT: Duration = Duration::from_secs(60);

/// Data links that other sidecars have dialled, until their ranks here come to need them.
#[derive(Debug, Default)]
pub(crate) struct Calls {
    /// By generation and link.
    waiting: Mutex<BTreeMap<(u64, LinkId), TcpStream>>,
    changed: Condvar,
}

impl Calls {
    pub fn add(&self, generation: u64, link: LinkId, stream: TcpStream) {
        lock(&self.waiting).insert((generation, link), stream);
        self.changed.notify_all();
    }
}

/// The data links of a pod's ranks in one attempt.
pub struct DataLinks {
    pub(crate) credentials: Credentials,
    pub(crate) channel: Channel,
    pub(crate) calls: Arc<Calls>,
    /// That of each rank's sidecar.
    pub(crate) addresses: Vec<SocketAddr>,
    /// A handle on each link so far, until the attempt ends.
    pub(crate) opened: Mutex<Option<Vec<TcpStream>>>,
}

impl DataLinks {
    /// Of two ranks the higher dials, which needs nothing of the lower. The lower waits until the other gets here.
    pub(crate) fn open(&self, local: Rank, remote: Rank) -> io::Result<TcpStream> {
        let (link, start) = (LinkId { local, remote, channel: self.channel }, Instant::now());
        let address = self.addresses.get(remote).ok_or(io::ErrorKind::InvalidInput)?;
        let stream = loop {
            lock(&self.opened).as_ref().ok_or(io::ErrorKind::ConnectionAborted)?;
            match (local > remote).then(|| dial(&self.credentials, link, address)) {
                Some(Err(_)) if start.elapsed() < DIAL_TIMEOUT => thread::sleep(REDIAL_PAUSE),
                Some(dialled) => break dialled?,
                None => match self.take_call(link) {
                    Some(stream) => break stream,
                    None => continue,
                },
            }
        };
        tune(&stream)?;
        lock(&self.opened).as_mut().ok_or(io::ErrorKind::ConnectionAborted)?.push(stream.try_clone()?);
        Ok(stream)
    }

    fn take_call(&self, link: LinkId) -> Option<TcpStream> {
        let key = (self.credentials.generation, link);
        let is_missing = |calls: &mut BTreeMap<_, _>| !calls.contains_key(&key);
        let waited =
            self.calls.changed.wait_timeout_while(lock(&self.calls.waiting), REDIAL_PAUSE, is_missing);
        waited.unwrap_or_else(PoisonError::into_inner).0.remove(&key)
    }

    /// Ends the attempt's links, and every wait for one.
    pub fn close(&self) {
        lock(&self.opened).take().iter().flatten().for_each(|stream| _ = stream.shutdown(Shutdown::Both));
        lock(&self.calls.waiting).retain(|(_, link), _| link.channel > self.channel);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
