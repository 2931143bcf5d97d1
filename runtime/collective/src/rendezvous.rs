//! Opens a pod's links to the other pods. Of two ranks, the higher dials.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rustix::net::sockopt;
use shardkeep_protocol::server::{WithDeadline, serve_strangers};

use crate::handshake::Credentials;
use crate::{Channel, LinkId};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
const REDIAL_PAUSE: Duration = Duration::from_millis(100);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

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
}

impl Lobby {
    /// Listens for as long as the process lives.
    pub fn open(listener: TcpListener, secret: Vec<u8>) -> io::Result<Self> {
        let (arrive, arrivals) = mpsc::channel();
        let lobby = Self { secret: secret.clone(), generation: Arc::default(), arrivals };
        let generation = lobby.generation.clone();
        let vet = move |stream: &TcpStream| {
            let job = Credentials { secret: secret.clone(), generation: generation.load(Ordering::SeqCst) };
            let link = job.accept(&mut WithDeadline::new(stream, HANDSHAKE_TIMEOUT));
            link.map(|link| (job.generation, link))
                .inspect_err(|error| tracing::debug!(%error, "closed a connection"))
        };
        let admit = move |(generation, link), stream| _ = arrive.send((generation, link, stream));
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
                Channel::Group => format!("the sidecar of pod {} at {address}", link.remote),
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

    /// A call that is not wanted is of an attempt that was given up, or its caller will dial again.
    fn next(&self, generation: u64, wanted: &Wanted) -> Option<(LinkId, TcpStream)> {
        let (called_in, link, stream) = self.arrivals.recv_timeout(REDIAL_PAUSE).ok()?;
        (called_in == generation && wanted.contains_key(&link) && link.local < link.remote)
            .then_some((link, stream))
    }
}

fn dial(credentials: &Credentials, link: LinkId, address: &SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(address, CONNECT_TIMEOUT)?;
    credentials.dial(&mut WithDeadline::new(&stream, HANDSHAKE_TIMEOUT), link)?;
    Ok(stream)
}

/// A peer may be busy for as long as it likes, so only keep-alive probes decide that a link is dead.
fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(None)?;
    stream.set_write_timeout(None)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, KEEPALIVE_INTERVAL)?;
    Ok(sockopt::set_tcp_keepintvl(stream, KEEPALIVE_INTERVAL)?)
}
