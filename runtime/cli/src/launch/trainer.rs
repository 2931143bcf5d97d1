//! One trainer process, and the variables that it is given.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io, path, thread};

use rustix::process::Pid;
use shardkeep_pod::{Failure, reason};
use shardkeep_protocol::{Assignment, EXIT_VARIABLE, FromLauncher, IMPORTS_VARIABLE, SOCKET_VARIABLE};

use super::args::Args;
use super::command::Script;
use super::exit_file::{self, Wrapped};
use super::output::{Label, Output};
use super::report::trainer_failed;
use super::standby::Standby;
use crate::family::Exit;
use crate::{Error, Result, family};

/// How long a wrapper has to pass on its trainer's failure, with the exit code that it knows best.
const WRAPPER_TIME: Duration = Duration::from_secs(5);

/// What every trainer of an attempt is started from.
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub args: &'a Args,
    pub script: &'a Script,
    pub assignment: &'a Assignment,
}

pub struct Trainer {
    local: usize,
    rank: usize,
    /// `None` once its end has been reported.
    pub pid: Option<Pid>,
    pub output: Output,
    exit_file: PathBuf,
    /// When it was first seen to have failed behind a wrapper that still runs.
    failed_at: Option<Instant>,
}

impl Trainer {
    pub fn start(launch: Launch<'_>, local: usize) -> std::result::Result<Self, Failure> {
        let (rank, exit_file) = (rank(launch.assignment, local), fresh_exit_file(launch.args, local));
        let (pid, output) = spawn(launch, local)
            .map_err(|error| Failure::new(reason::TRAINER_FAILED, format!("rank {rank}: {error}")))?;
        Ok(Self { local, rank, pid: Some(pid), output, exit_file, failed_at: None })
    }

    /// `None` if the standby is of no use.
    pub fn fork(
        standby: &Standby,
        launch: Launch<'_>,
        local: usize,
        is_interrupted: impl Fn() -> bool,
    ) -> Option<Self> {
        let (rank, exit_file) = (rank(launch.assignment, local), fresh_exit_file(launch.args, local));
        let (output, pipes) = Output::new(label(launch, local)).ok()?;
        let variables = [
            &torchrun_variables(launch.assignment, local)[..],
            &[(EXIT_VARIABLE, exit_file.to_str()?.into())],
        ];
        let pid = standby.fork(&variables.concat(), &pipes, is_interrupted).ok()?;
        Some(Self { local, rank, pid: Some(pid), output, exit_file, failed_at: None })
    }

    /// What to tell the sidecar, once it has ended. `exit` is that of the launcher's child, if it has exited.
    pub fn news(&mut self, exit: Option<Exit>, fatal_codes: &[u8]) -> Option<FromLauncher> {
        let (exit, how) = match (exit, exit_file::read(&self.exit_file, self.pid?)) {
            (Some(exit), _) if exit != Exit::Code(0) => (Some(exit), exit.to_string()),
            (Some(_), None | Some(Wrapped::Exited(Exit::Code(0)))) => {
                self.pid = None;
                return Some(FromLauncher::Finished(self.local));
            }
            (None, None | Some(Wrapped::Running | Wrapped::Exited(Exit::Code(0)))) => return None,
            (None, _) if self.failed_at.get_or_insert_with(Instant::now).elapsed() < WRAPPER_TIME => {
                return None;
            }
            (_, Some(Wrapped::Exited(exit))) => (Some(exit), format!("{exit} behind a shell or pipe")),
            (_, Some(Wrapped::Vanished)) => {
                (None, "was killed, or called os._exit(), behind a shell or pipe".into())
            }
            (_, Some(Wrapped::Running)) => (None, "was still running when its command exited".into()),
        };
        self.pid = None;
        let failure = trainer_failed(self.rank, &how, &self.output.tail());
        Some(
            match fatal_codes.iter().any(|&code| exit.is_some_and(|exit| exit.status() == i32::from(code))) {
                true => FromLauncher::Failed(Failure::new(reason::POD_FAILURE_POLICY, failure.message)),
                false => FromLauncher::Crashed(failure),
            },
        )
    }
}

fn exit_file(args: &Args, local: usize) -> PathBuf {
    absolute(&args.socket).with_extension(format!("{local}.exit"))
}

fn fresh_exit_file(args: &Args, local: usize) -> PathBuf {
    let path = exit_file(args, local);
    _ = fs::remove_file(&path);
    path
}

/// Where the pod's first trainer lists what it has imported.
pub fn imports_file(args: &Args) -> PathBuf {
    absolute(&args.socket).with_extension("imports")
}

/// A trainer may change its folder.
fn absolute(path: &path::Path) -> PathBuf {
    path::absolute(path).unwrap_or_else(|_| path.to_owned())
}

/// Gives `command` the variables of a trainer.
pub fn prepare(command: &mut Command, Launch { args, script, assignment }: Launch<'_>, local: usize) {
    command.envs(torchrun_variables(assignment, local)).env(EXIT_VARIABLE, exit_file(args, local));
    command.env(SOCKET_VARIABLE, absolute(&args.socket)).env("PYTHONUNBUFFERED", "1");
    if let Some(threads) = threads_per_rank(assignment.ranks_per_pod) {
        command.env("OMP_NUM_THREADS", threads);
    }
    let compile_cache = absolute(&args.socket).with_extension("inductor").to_string_lossy().into_owned();
    let defaults = [
        // In a pod, /tmp is lost when the container restarts, and the socket's volume is not.
        ("TORCHINDUCTOR_CACHE_DIR", &*compile_cache, args.supervisor.is_none()),
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1", true),
        // Otherwise glibc keeps freed tensors in its heap, between what each layer has saved.
        ("MALLOC_MMAP_THRESHOLD_", "131072", assignment.is_short_of_memory),
        // Aligning a tensor leaves scraps beside it. While a thread caches those, the freed tensor cannot merge with
        // its neighbours, and is too small for the next one of its size, so the heap grows.
        ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0", !assignment.has_gpu),
        // Loading a kernel at its first use holds up launches until the GPU is idle. Two ranks that do so, one
        // inside a collective of ours and one inside the script's own, wait for each other for ever.
        ("CUDA_MODULE_LOADING", "EAGER", assignment.has_gpu && assignment.world_size > 1),
        // Otherwise Accelerate takes each rank for the only one.
        ("ACCELERATE_USE_CPU", "true", script.is_for_accelerate && !assignment.has_gpu),
    ];
    for (name, value, _) in
        defaults.into_iter().filter(|(name, _, applies)| *applies && env::var_os(name).is_none())
    {
        command.env(name, value);
    }
    if let Some(folder) = &args.python_path {
        command.env("PYTHONPATH", prepend(absolute(folder).as_os_str(), env::var_os("PYTHONPATH")));
    }
}

fn spawn(launch: Launch<'_>, local: usize) -> Result<(Pid, Output)> {
    let Launch { args, script, assignment } = launch;
    let [program, arguments @ ..] = &script.words[..] else {
        return Err(Error::Input("the command is empty".to_owned()));
    };
    let mut command = Command::new(program);
    prepare(command.args(arguments), launch, local);
    if assignment.holds_standby && local == 0 {
        command.env(IMPORTS_VARIABLE, imports_file(args));
    }
    let (output, [stdout, stderr]) = Output::new(label(launch, local))?;
    match command.stdin(Stdio::null()).stdout(stdout).stderr(stderr).spawn() {
        Ok(child) => Ok((family::release(child), output)),
        Err(error) => {
            let advice = match error.kind() {
                io::ErrorKind::NotFound => {
                    "; give a program that the image has on PATH, and each argument by itself"
                }
                io::ErrorKind::PermissionDenied => "; if it is a script, put python before it",
                _ => "",
            };
            Err(Error::Input(format!("cannot start {program:?}: {error}{advice}")))
        }
    }
}

/// `OMP_NUM_THREADS` for each of `ranks` that share this process's CPUs, unless the user has set it.
///
/// Torch would give every rank a thread for each CPU of the node, whatever the container's limit.
pub fn threads_per_rank(ranks: usize) -> Option<String> {
    let cpus = thread::available_parallelism().map_or(1, usize::from);
    let unset = env::var_os("OMP_NUM_THREADS").is_none_or(|value| value.is_empty());
    unset.then(|| (cpus / ranks.max(1)).max(1).to_string())
}

/// Puts `first` before a list like PATH. An empty entry would mean the current folder.
pub fn prepend(first: &OsStr, list: Option<OsString>) -> OsString {
    match list.filter(|list| !list.is_empty()) {
        Some(list) => [first, &list].join(OsStr::new(":")),
        None => first.to_owned(),
    }
}

fn label(Launch { args, assignment, .. }: Launch<'_>, local: usize) -> Label {
    match (args.supervisor, assignment.ranks_per_pod) {
        (Some(_), _) => Label::Frame(rank(assignment, local)),
        (None, 1) => Label::None,
        (None, _) => Label::Prefix(rank(assignment, local)),
    }
}

fn rank(assignment: &Assignment, local: usize) -> usize {
    assignment.pod * assignment.ranks_per_pod + local
}

fn torchrun_variables(assignment: &Assignment, local: usize) -> [(&'static str, String); 15] {
    let Assignment { pod, ranks_per_pod, world_size, master, restarts, max_restarts, run_id, .. } =
        assignment;
    let rank = rank(assignment, local);
    [
        ("RANK", rank.to_string()),
        ("WORLD_SIZE", world_size.to_string()),
        ("LOCAL_RANK", local.to_string()),
        ("LOCAL_WORLD_SIZE", ranks_per_pod.to_string()),
        ("GROUP_RANK", pod.to_string()),
        ("GROUP_WORLD_SIZE", (world_size / ranks_per_pod).to_string()),
        ("ROLE_NAME", "default".to_owned()),
        ("ROLE_RANK", rank.to_string()),
        ("ROLE_WORLD_SIZE", world_size.to_string()),
        ("MASTER_ADDR", master.ip().to_string()),
        ("MASTER_PORT", master.port().to_string()),
        ("TORCHELASTIC_RESTART_COUNT", restarts.to_string()),
        ("TORCHELASTIC_MAX_RESTARTS", max_restarts.to_string()),
        ("TORCHELASTIC_RUN_ID", run_id.clone()),
        // Rank 0 serves the store, not the launcher.
        ("TORCHELASTIC_USE_AGENT_STORE", "False".to_owned()),
    ]
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn ranks_count_through_the_pods_and_an_ipv6_master_has_no_brackets() {
        let master = "[fd00::1]:29500".parse().unwrap();
        let assignment = Assignment {
            pod: 2,
            ranks_per_pod: 4,
            world_size: 12,
            master,
            is_short_of_memory: false,
            restarts: 0,
            max_restarts: 3,
            is_first: true,
            run_id: String::new(),
            precision: shardkeep_core::Dtype::Fp32,
            has_gpu: false,
            holds_standby: false,
            fatal_codes: Vec::new(),
        };
        let variables = BTreeMap::from(torchrun_variables(&assignment, 1));
        let values = ["RANK", "LOCAL_RANK", "GROUP_WORLD_SIZE", "MASTER_ADDR"].map(|name| &variables[name]);
        assert_eq!(values, ["9", "1", "3", "fd00::1"]);
    }

    #[test]
    fn prepending_never_adds_an_empty_entry() {
        let prepend = |list: Option<&str>| prepend("/a".as_ref(), list.map(Into::into));
        assert_eq!([prepend(None), prepend(Some("")), prepend(Some("/b"))], ["/a", "/a", "/a:/b"]);
    }
}
