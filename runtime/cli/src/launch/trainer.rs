//! One trainer process, and the variables that it is given.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, io, path, thread};

use rustix::process::Pid;
use shardkeep_pod::{Failure, reason};
use shardkeep_protocol::{Assignment, IMPORTS_VARIABLE, SOCKET_VARIABLE};

use super::args::Args;
use super::output::Output;
use super::standby::Standby;
use crate::{Error, Result, family};

const MMAP_THRESHOLD: &str = "MALLOC_MMAP_THRESHOLD_";

pub struct Trainer {
    pub rank: usize,
    /// `None` once it has exited.
    pub pid: Option<Pid>,
    pub output: Output,
}

impl Trainer {
    pub fn start(args: &Args, assignment: &Assignment, local: usize) -> std::result::Result<Self, Failure> {
        let rank = rank(assignment, local);
        let (pid, output) = spawn(args, assignment, local)
            .map_err(|error| Failure::new(reason::TRAINER_FAILED, format!("rank {rank}: {error}")))?;
        Ok(Self { rank, pid: Some(pid), output })
    }

    /// `None` if the standby is of no use.
    pub fn fork(
        standby: &Standby,
        assignment: &Assignment,
        local: usize,
        is_interrupted: impl Fn() -> bool,
    ) -> Option<Self> {
        let (output, pipes) = Output::new().ok()?;
        let pid = standby.fork(&torchrun_variables(assignment, local), &pipes, is_interrupted).ok()?;
        Some(Self { rank: rank(assignment, local), pid: Some(pid), output })
    }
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
pub fn prepare(command: &mut Command, args: &Args, assignment: &Assignment, local: usize) {
    command.envs(torchrun_variables(assignment, local));
    command.env(SOCKET_VARIABLE, absolute(&args.socket)).env("PYTHONUNBUFFERED", "1");
    if let Some(threads) = threads_per_rank(assignment.ranks_per_pod) {
        command.env("OMP_NUM_THREADS", threads);
    }
    // Otherwise glibc keeps freed tensors in its heap, between what each layer has saved.
    if assignment.is_short_of_memory && env::var_os(MMAP_THRESHOLD).is_none() {
        command.env(MMAP_THRESHOLD, (128 << 10).to_string());
    }
    if let Some(folder) = &args.python_path {
        command.env("PYTHONPATH", prepend(absolute(folder).as_os_str(), env::var_os("PYTHONPATH")));
    }
}

fn spawn(args: &Args, assignment: &Assignment, local: usize) -> Result<(Pid, Output)> {
    let [program, arguments @ ..] = &args.command[..] else {
        return Err(Error::Input("the command is empty".to_owned()));
    };
    let mut command = Command::new(program);
    prepare(command.args(arguments), args, assignment, local);
    if assignment.holds_standby && local == 0 {
        command.env(IMPORTS_VARIABLE, imports_file(args));
    }
    let (output, [stdout, stderr]) = Output::new()?;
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

fn rank(assignment: &Assignment, local: usize) -> usize {
    assignment.pod * assignment.ranks_per_pod + local
}

fn torchrun_variables(assignment: &Assignment, local: usize) -> [(&'static str, String); 13] {
    let Assignment { pod, ranks_per_pod, world_size, master, restarts, .. } = assignment;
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
