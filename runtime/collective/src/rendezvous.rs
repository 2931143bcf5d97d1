//! Opens a pod's links to the other pods. Of two ranks, the higher dials.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;

use shardkeep_protocol::server::{WithDeadline, serve_strangers};

use crate::dial::{HANDSHAKE_TIMEOUT, REDIAL_PAUSE, dial, tune};
use crate::handshake::Credentials;
use crate::links::{Calls, DataLinks};
use crate::{Channel, LinkId};

/// Callers that have yet to prove themselves. A member that is closed past it dials again.
const MAX_HANDSHAKES: usize = 64;

/// The links to open, each with the address of the sidecar at its other end.
pub type Wanted = BTreeMap<LinkId, SocketAddr>;

/// Where other sidecars call. It closes whatever does not prove the secret and the current generation.
pub struct Lobby {
    secret: Vec<u8>,
    generation: Arc<AtomicU64>,
    /// Each with its generation.
    arrivals: mpsc::Receiver<(u64, LinkId, TcpStream)>,
    calls: Arc<Calls>,
}

impl Lobby {
    /// Listens for as long as the process lives.
    pub fn open(listener: TcpListener, secret: Vec<u8>) -> io::Result<Self> {
        let (arrive, arrivals) = mpsc::channel();
        let lobby =
            Self { secret: secret.clone(), generation: Arc::default(), arrivals, calls: Arc::default() };
        let (generation, calls) = (lobby.generation.clone(), lobby.calls.clone());
        let vet = move |stream: &TcpStream| {
            let job = Credentials { secret: secret.clone(), generation: generation.load(Ordering::SeqCst) };
            let link = job.accept(&mut WithDeadline::new(stream, HANDSHAKE_TIMEOUT));
            link.map(|link| (job.generation, link))
                .inspect_err(|error| tracing::debug!(%error, "closed a connection"))
        };
        let admit = move |(generation, link): (u64, LinkId), stream| match link.channel {
            Channel::Data(_) => calls.add(generation, link, stream),
            _ => _ = arrive.send((generation, link, stream)),
        };
        thread::Builder::new().name("rendezvous".into()).spawn(move || {
            serve_strangers(&listener, MAX_HANDSHAKES, vet, admit);
        })?;
        Ok(lobby)
    }

    /// A name for the job that no other has.
    pub fn job_name(&self) -> String {
        Credentials { secret: self.secret.clone(), generation: 0 }.job_name()
    }

    /// Opens every link, however late a pod is, unless `keep_waiting` says no to one of the reasons that it is given.
    pub fn rendezvous(
        &self,
        generation: u64,
        wanted: &Wanted,
        keep_waiting: impl Fn(String) -> bool,
    ) -> io::Result<Option<BTreeMap<LinkId, TcpStream>>> {
        self.generation.store(generation, Ordering::SeqCst);
        let credentials = Credentials { secret: self.secret.clone(), generation };
        let mut links = BTreeMap::new();
        for (&link, address) in wanted {
            let peer = match link.channel {
                Channel::Group | Channel::Survivors(_) => {
                    format!("the sidecar of pod {} at {address}", link.remote)
                }
                _ => format!("the sidecar of rank {} at {address}", link.remote),
            };
            while !links.contains_key(&link) {
                let found = match link.local > link.remote {
                    true => dial(&credentials, link, address).map(|stream| (link, stream)).map_err(|error| {
                        thread::sleep(REDIAL_PAUSE);
                        format!("cannot reach {peer}: {error}")
                    }),
                    false => self.next(generation, wanted).ok_or_else(|| format!("{peer} has not called")),
                };
                if found.map(|(link, stream)| links.insert(link, stream)).is_err_and(|why| !keep_waiting(why))
                {
                    return Ok(None);
                }
            }
        }
        links.values().try_for_each(tune)?;
        Ok(Some(links))
    }

    /// The data links of the attempt with this `stamp`. `addresses` has that of each rank's sidecar.
    pub fn data_links(&self, generation: u64, stamp: u64, addresses: Vec<SocketAddr>) -> Arc<DataLinks> {
        Arc::new(DataLinks {
            credentials: Credentials { secret: self.secret.clone(), generation },
            channel: Channel::Data(stamp),
            calls: self.calls.clone(),
            addresses,
            opened: Some(Vec::new()).into(),
        })
    }

    /// A call that is not wanted is of an attempt that was given up, or its caller will dial again.
    fn next(&self, generation: u64, wanted: &Wanted) -> Option<(LinkId, TcpStream)> {
        let (called_in, link, stream) = self.arrivals.recv_timeout(REDIAL_PAUSE).ok()?;
        (called_in == generation && wanted.contains_key(&link) && link.local < link.remote)
            .then_some((link, stream))
    }
}
