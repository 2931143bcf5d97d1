//! The sidecar: keeps the state of a pod's ranks, and drives one chunk manager for each.
//!
//! ```text
//! clients ─ trainer's requests ─▶ engine (one per rank) ─ work ─▶ queue (one per rank) ◀─ data ─▶ other ranks
//!    ▲                            ▲    │                           ├─▶ store ─▶ memory, or the IO pool and the disk
//! launcher                  peers ┘    └─▶ pod ─▶ state            └─▶ checkpoint
//!    ▲                                      ▼
//!    └───────── start, stop ─────────── recovery ◀─ group ─▶ other pods
//! ```
//!
//! An engine never blocks on work or on its trainer, so a rank serves its peers whatever its trainer is doing.

mod attempt;
mod bandwidth;
mod checkpoint;
mod clients;
mod engine;
mod group;
mod http;
mod logged;
mod mailbox;
mod metrics;
mod offload;
mod peers;
mod pod;
mod queue;
mod recovery;
mod state;
mod store;

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::net::{Ipv6Addr, SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use shardkeep_collective::Lobby;
use shardkeep_core::{Config, Grid, Placement};
use shardkeep_device::cpu::Cpu;
use shardkeep_device::cuda::Cuda;
use shardkeep_pod::{Failure, reason};

use crate::attempt::{Attempt, Backend, LocalRank};
use crate::checkpoint::share::Target;
use crate::pod::Pod;
use crate::recovery::source::Source;
use crate::state::State;

/// What a sidecar is started with.
pub struct Options {
    /// The job's settings.
    pub config: Config,
    /// How many ranks each pod runs.
    pub ranks_per_pod: usize,
    /// This pod's index.
    pub pod: usize,
    /// Its name in the roster, if that has names.
    pub name: Option<String>,
    /// Where to listen for the launcher and the trainers.
    pub socket: PathBuf,
    /// The file in which the roster will appear.
    pub roster: PathBuf,
    /// Where state goes that the settings put on disk.
    pub offload_folder: PathBuf,
    /// The job's secret.
    pub secret: Vec<u8>,
    /// Where to listen for other sidecars.
    pub peer_listen: SocketAddr,
    /// Where to serve progress.
    pub status_listen: SocketAddr,
}

/// A sidecar that is listening, but not yet serving.
pub struct Sidecar {
    options: Options,
    clients: UnixListener,
    peers: TcpListener,
    status: TcpListener,
    /// Whether an earlier sidecar of this pod left its socket behind, and so took state with it.
    is_successor: bool,
}

impl Sidecar {
    /// Opens the sockets.
    pub fn bind(options: Options) -> io::Result<Self> {
        let Options { config, ranks_per_pod, pod, socket, .. } = &options;
        let world_size = config.grid.world_size();
        if *ranks_per_pod == 0 || world_size % ranks_per_pod != 0 || *pod >= world_size / ranks_per_pod {
            return Err(io::Error::other(format!(
                "{world_size} ranks, {ranks_per_pod} to a pod, leave no pod {pod}"
            )));
        }
        let cannot_listen =
            |on: String, error: io::Error| io::Error::other(format!("cannot listen on {on}: {error}"));
        // A pod's address may be of either family, and IPv6's wildcard serves both where the kernel has it.
        let listen = |address: SocketAddr| {
            let both = address.ip().is_unspecified().then(|| (Ipv6Addr::UNSPECIFIED, address.port()).into());
            TcpListener::bind(&[both.unwrap_or(address), address][..])
                .map_err(|error| cannot_listen(format!("{address}"), error))
        };
        let (peers, status) = (listen(options.peer_listen)?, listen(options.status_listen)?);
        let is_successor = fs::remove_file(socket).is_ok();
        let clients =
            UnixListener::bind(socket).map_err(|error| cannot_listen(socket.display().to_string(), error))?;
        // The trainer may run as any user. Who can reach the socket is up to the folder that it is in.
        fs::set_permissions(socket, Permissions::from_mode(0o666))?;
        Ok(Self { options, clients, peers, status, is_successor })
    }

    /// Where it listens for other sidecars.
    pub fn peer_address(&self) -> io::Result<SocketAddr> {
        self.peers.local_addr()
    }

    /// Where it serves progress.
    pub fn status_address(&self) -> io::Result<SocketAddr> {
        self.status.local_addr()
    }

    /// Serves on threads of its own until the process ends. Even when the job is over, its outcome can be asked for.
    pub fn start(self) -> io::Result<Running> {
        let Self { options, clients, peers, status, is_successor } = self;
        let Options { config, ranks_per_pod, pod: index, name, roster, offload_folder, secret, .. } = options;
        let (pod, lobby) = (Pod::new(config, index, ranks_per_pod), Lobby::open(peers, secret)?);
        if is_successor {
            let message =
                format!("the sidecar of pod {index} was restarted, and its share of the model is gone");
            pod.end(Failure::new(reason::POD_LOST, message));
        } else {
            pod.spawn("roster", move |pod| recovery::roster::follow(pod, &roster, name.as_deref()));
            let supervise = if pod.config.has_gpu { supervise::<Cuda> } else { supervise::<Cpu> };
            pod.spawn("recovery", move |pod| supervise(pod, lobby, &offload_folder));
        }
        pod.spawn("status", move |pod| http::serve(&status, pod.clone()));
        pod.spawn("clients", move |pod| clients::serve(&clients, pod.clone()));
        Ok(Running(pod))
    }
}

/// A sidecar that serves.
pub struct Running(Arc<Pod>);

impl Running {
    /// Takes the pod out of its job, with a checkpoint first if one is due. `why` is for the outcome.
    pub fn leave(&self, why: String) {
        self.0.leave(Failure::new(reason::INTERRUPTED, why));
    }
}

fn supervise<D: Backend>(pod: &Arc<Pod>, lobby: Lobby, offload_folder: &Path) {
    // Before any wait, so that a machine with no GPU says so at once.
    match LocalRank::<D>::all(pod, offload_folder) {
        Ok(ranks) => recovery::supervisor::run(pod, lobby, ranks),
        Err(failure) => pod.fail(failure),
    }
}

/// Starts a runtime of one rank, with the default settings, inside the calling process, and connects to it.
pub fn private() -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    Pod::new(Config::new(Grid::sharded(1)), 0, 1).spawn("runtime", move |pod| {
        let placement = Arc::new(Placement::new(&pod.config.grid, &[()], 0));
        let attempt = Attempt { pod, placement, source: Source::Nothing, target: Target::default() };
        let serve = || {
            pod.spawn("client", move |pod| clients::converse(ours, pod));
            pod.wait(Duration::MAX, State::is_over)
        };
        // If it cannot start, the trainer finds its socket closed.
        _ = LocalRank::<Cpu>::all(pod, Path::new(""))
            .and_then(|mut ranks| attempt.run(&mut ranks, BTreeMap::new(), None, serve));
    });
    Ok(theirs)
}
