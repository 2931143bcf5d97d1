//! The processes and files of a local run.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, process};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use shardkeep_crds::{Device, Settings};
use shardkeep_pod::{Outcome, Past, Policy, Roster};
use tempfile::TempDir;

use super::containers::Containers;
use super::relay::Relay;
use super::{debugger, gpus};
use crate::console::Stream;
use crate::events::Events;
use crate::sidecar::Addresses;
use crate::{Error, Result, cannot, family, launch};

/// The path of a Unix socket has at most 107 bytes, and ours add about 30 to their folder's.
const MAX_TEMP_DIR_BYTES: usize = 70;

const ANY_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Process {
    Sidecar,
    Launcher,
}

pub struct Pods<'a> {
    program: &'a [OsString],
    settings: Settings,
    pub policy: Policy,
    /// As far as lost pods have told it.
    pub past: Past,
    generation: u64,
    /// The last that was published.
    roster: Option<Roster>,
    relay: &'a mut Relay,
    /// Each pod's, which tells it from those that it replaces.
    names: Vec<String>,
    containers: Containers,
    /// What gives each pod its own GPUs.
    gpu_variables: Vec<Vec<(&'static str, String)>>,
    /// Holds the sockets, secret, roster and outcomes, and is removed on drop.
    folder: TempDir,
    master: (SocketAddr, OwnedFd),
    addresses: Vec<Option<Addresses>>,
    running: HashMap<Pid, (usize, Process)>,
}

impl<'a> Pods<'a> {
    pub fn new(
        program: &'a [OsString],
        settings: Settings,
        policy: Policy,
        containers: Containers,
        relay: &'a mut Relay,
    ) -> Result<Self> {
        let visible = containers.env.get(gpus::VISIBLE).cloned().or_else(|| env::var(gpus::VISIBLE).ok());
        let gpu_variables = (settings.device == Device::Cuda).then(|| {
            gpus::variables(visible.as_deref(), settings.replicas as usize, settings.ranks_per_pod as usize)
        });
        let pods = Self {
            program,
            policy,
            past: Past::default(),
            generation: 0,
            roster: None,
            relay,
            names: vec![String::new(); settings.replicas as usize],
            gpu_variables: gpu_variables.transpose()?.unwrap_or_default(),
            addresses: vec![None; settings.replicas as usize],
            settings,
            containers,
            folder: private_folder()
                .map_err(cannot("make a temporary folder; set TMPDIR to a short path"))?,
            master: reserve_port().map_err(cannot("find a free port on 127.0.0.1"))?,
            running: HashMap::new(),
        };
        let mut secret = [0; 32];
        getrandom::fill(&mut secret)
            .map_err(|error| cannot("make a secret")(io::Error::other(error.to_string())))?;
        fs::write(pods.path("secret"), secret).map_err(cannot("write the job's secret"))?;
        Ok(pods)
    }

    pub fn count(&self) -> usize {
        self.names.len()
    }

    /// Starts a pod's sidecar, in the place of any that it had. Its addresses arrive as an event.
    pub fn start_sidecar(&mut self, pod: usize, events: &Events<(usize, Addresses)>) -> Result<()> {
        let is_old = |_: &Pid, known: &mut (usize, Process)| *known == (pod, Process::Sidecar);
        self.running.extract_if(is_old).for_each(|(pid, _)| _ = kill_process(pid, Signal::KILL));
        _ = fs::remove_file(self.socket(pod));
        (self.names[pod], self.addresses[pod]) = (format!("{pod}-{}", self.generation + 1), None);

        let settings = serde_json::to_string(&self.settings).map_err(cannot("write the job's settings"))?;
        let (mut command, any_port) = (self.command("sidecar", pod)?, ANY_PORT.to_string());
        command.args(["--settings", &settings, "--pod", &pod.to_string(), "--name", &self.names[pod]]);
        command.args(["--peer-listen", &any_port, "--status-listen", &any_port]);
        command.arg("--roster").arg(self.path("roster")).arg("--secret-file").arg(self.path("secret"));
        command.args(self.containers.offload_path.iter().map(|path| format!("--offload-folder={path}")));
        let (reader, writer) = io::pipe().map_err(cannot("make a pipe"))?;
        command.envs(&self.containers.sidecar_env).stdout(writer);
        self.spawn(command, pod, Process::Sidecar)?;
        events.feed(move |tell| {
            let lines = BufReader::new(reader).lines().map_while(io::Result::ok);
            // Python's start-up hooks may print too.
            lines.filter_map(|line| serde_json::from_str(&line).ok()).for_each(|found| tell((pod, found)));
        })
    }

    /// Notes where a sidecar listens. If it is the last, returns where they all do.
    pub fn listening(&mut self, pod: usize, addresses: Addresses) -> Option<Vec<Addresses>> {
        let is_news = self.addresses[pod].replace(addresses).is_none();
        self.addresses.iter().copied().collect::<Option<_>>().filter(|_| is_news)
    }

    /// Publishes a roster of these sidecars, and starts the launchers that are missing.
    pub fn start_generation(&mut self, sidecars: &[Addresses]) -> Result<()> {
        self.past.restarts = self.past.restarts.saturating_add(u32::from(self.generation > 0));
        self.generation += 1;
        self.roster = Some(Roster {
            generation: self.generation,
            peers: sidecars.iter().map(|sidecar| sidecar.peer).collect(),
            master: self.master.0,
            names: self.names.clone(),
            nodes: Vec::new(),
            status_token: None,
            past: self.past.clone(),
            policy: self.policy.clone(),
        });
        self.publish().map_err(cannot("write the roster"))?;
        (0..self.count())
            .try_for_each(|pod| if self.has_launcher(pod) { Ok(()) } else { self.start_launcher(pod) })
    }

    /// Tells the sidecars whether a rank is in the debugger.
    pub fn set_paused(&mut self, is_paused: bool) -> Result<()> {
        if std::mem::replace(&mut self.policy.is_paused, is_paused) == is_paused {
            return Ok(());
        }
        self.roster.iter_mut().for_each(|roster| roster.policy.is_paused = is_paused);
        self.publish().map_err(cannot("write the roster"))
    }

    pub fn debugger_socket(&self) -> PathBuf {
        self.path("debugger")
    }

    pub fn start_launcher(&mut self, pod: usize) -> Result<()> {
        let mut command = self.command("launch", pod)?;
        command.arg("--outcome").arg(self.outcome_path(pod)).arg("--").args(&self.containers.command);
        command.envs(self.local_variables()).envs(&self.containers.env);
        command.stdout(self.relay.pipe(pod, Stream::Out)?);
        if let Some(folder) = &self.containers.folder {
            command.current_dir(folder);
        }
        self.spawn(command, pod, Process::Launcher)
    }

    /// Asks every launcher to end its trainers and exit.
    pub fn stop_launchers(&self) {
        self.launchers().for_each(|pid| _ = kill_process(pid, Signal::TERM));
    }

    pub fn has_launchers(&self) -> bool {
        self.launchers().next().is_some()
    }

    pub fn has_launcher(&self, pod: usize) -> bool {
        self.running.values().any(|known| *known == (pod, Process::Launcher))
    }

    /// Notes that `pid` has exited, and says what it was, unless it was an orphan.
    pub fn exited(&mut self, pid: Pid) -> Option<(usize, Process)> {
        // As in a container, a launcher's trainers end with it.
        let known = self.running.remove(&pid)?;
        _ = kill_process_group(pid, Signal::KILL);
        Some(known)
    }

    /// What the process has written, if it is a launcher.
    pub fn take_outcome(&self, pod: usize, process: Process) -> Option<Outcome> {
        let path = Some(self.outcome_path(pod)).filter(|_| process == Process::Launcher)?;
        let json = fs::read(&path).ok()?;
        _ = fs::remove_file(path);
        serde_json::from_slice(&json).ok()
    }

    fn socket(&self, pod: usize) -> PathBuf {
        self.path(&format!("{pod}.sock"))
    }

    fn launchers(&self) -> impl Iterator<Item = Pid> {
        self.running.iter().filter(|(_, (_, process))| *process == Process::Launcher).map(|(&pid, _)| pid)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn outcome_path(&self, pod: usize) -> PathBuf {
        self.path(&format!("{pod}.outcome"))
    }

    /// By rename, so that no sidecar reads half of it.
    fn publish(&self) -> io::Result<()> {
        fs::write(self.path("roster.new"), serde_json::to_vec(&self.roster)?)?;
        fs::rename(self.path("roster.new"), self.path("roster"))
    }

    /// What trainers need because they share a machine, and have no image.
    fn local_variables(&self) -> Vec<(&'static str, OsString)> {
        let threads = launch::threads_per_rank(self.settings.world_size() as usize);
        // Gloo would look up the host's name, which need not resolve.
        let interface = env::var_os("GLOO_SOCKET_IFNAME").is_none().then(|| "lo".into());
        let bin = self.program.first().and_then(|program| Path::new(program).parent());
        let path = (bin.filter(|bin| bin.with_file_name("pyvenv.cfg").exists()))
            .map(|bin| launch::prepend(bin.as_os_str(), env::var_os("PATH")));
        let hook =
            env::var_os("PYTHONBREAKPOINT").is_none_or(|hook| hook.is_empty()).then(|| debugger::HOOK.into());
        [
            ("OMP_NUM_THREADS", threads.map(Into::into)),
            ("GLOO_SOCKET_IFNAME", interface),
            ("PATH", path),
            ("PYTHONBREAKPOINT", hook),
            (debugger::VARIABLE, Some(self.debugger_socket().into())),
        ]
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)))
        .collect()
    }

    fn command(&self, subcommand: &str, pod: usize) -> Result<Command> {
        let [program, arguments @ ..] = self.program else {
            return Err(Error::Input("this command does not know how to run itself".to_owned()));
        };
        let mut command = Command::new(program);
        command.args(arguments).args([subcommand, "--supervisor", &process::id().to_string()]);
        command.arg("--socket").arg(self.socket(pod));
        // In a group of its own it misses the terminal's Ctrl-C, so the job is stopped in order.
        command.process_group(0).stdin(Stdio::null());
        Ok(command)
    }

    fn spawn(&mut self, mut command: Command, pod: usize, process: Process) -> Result<()> {
        command.envs(self.gpu_variables.get(pod).into_iter().flatten().cloned());
        command.stderr(self.relay.pipe(pod, Stream::Err)?);
        let child = command.spawn().map_err(cannot(format_args!("start pod {pod}")))?;
        self.running.insert(family::release(child), (pod, process));
        Ok(())
    }
}

fn private_folder() -> io::Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    builder.prefix("shardkeep-").permissions(Permissions::from_mode(0o700));
    let usual =
        path::absolute(env::temp_dir()).ok().filter(|path| path.as_os_str().len() <= MAX_TEMP_DIR_BYTES);
    match usual.map(|path| builder.tempdir_in(path)) {
        Some(Ok(folder)) => Ok(folder),
        _ => builder.tempdir_in("/tmp"),
    }
}

/// A port for `torch.distributed`. While the socket is open the kernel gives the port to nobody else,
/// yet rank 0 may bind it, because both ask for SO_REUSEADDR and this one never listens.
fn reserve_port() -> io::Result<(SocketAddr, OwnedFd)> {
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &ANY_PORT)?;
    Ok((net::getsockname(&socket)?.try_into()?, socket))
}
