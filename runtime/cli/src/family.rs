//! This process's descendants: noticing when they exit, and leaving none behind.

use std::collections::BTreeSet;
use std::process::Child;
use std::time::{Duration, Instant};
use std::{fmt, fs, iter, thread};

use rustix::process::{self, Pid, Signal, WaitOptions};

use crate::events::signal_name;
use crate::{Error, Result, cannot, say};

/// How long a process has between SIGTERM and SIGKILL.
pub const TERM_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a killed process may take to give back its memory.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

const POLL: Duration = Duration::from_millis(10);

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    /// As a shell gives it.
    pub fn status(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(9) => write!(f, "was killed by SIGKILL (signal 9), perhaps for lack of memory"),
            Self::Signal(signal) => write!(f, "was killed by {} (signal {signal})", signal_name(signal)),
        }
    }
}

/// Every process that descends from this one. Orphans are adopted, so a daemon cannot slip away.
pub struct Family {
    /// Children from before `exec`, such as the `tee` of `> >(tee log)`. They are not ours to end.
    inherited: BTreeSet<i32>,
}

impl Family {
    pub fn new() -> Result<Self> {
        fs::metadata("/proc/self/stat").map_err(cannot("read /proc, which must be mounted"))?;
        process::set_child_subreaper(Some(process::getpid())).map_err(cannot("adopt orphans"))?;
        Ok(Self { inherited: Self { inherited: BTreeSet::new() }.members() })
    }

    /// The same family, but for these and their descendants.
    pub fn without(&self, spared: impl IntoIterator<Item = Pid>) -> Self {
        Self { inherited: spared.into_iter().map(Pid::as_raw_pid).chain(self.inherited.clone()).collect() }
    }

    /// The children that have exited since the last call, adopted ones included.
    pub fn reap(&self) -> Vec<(Pid, Exit)> {
        iter::from_fn(|| process::wait(WaitOptions::NOHANG).ok().flatten())
            .map(|(pid, status)| match status.terminating_signal() {
                Some(signal) => (pid, Exit::Signal(signal)),
                None => (pid, Exit::Code(status.exit_status().unwrap_or(1))),
            })
            .collect()
    }

    /// Sends every member SIGTERM.
    pub fn terminate(&self) {
        self.signal(Signal::TERM);
        // A stopped process would not act on it.
        self.signal(Signal::CONT);
    }

    /// Waits until no member is left, `timeout` has passed, or `is_interrupted` says so. True if none is left.
    pub fn wait(&self, timeout: Duration, mut is_interrupted: impl FnMut() -> bool) -> bool {
        let deadline = Instant::now() + timeout;
        loop {
            self.reap();
            let gone = self.members().is_empty();
            if gone || Instant::now() >= deadline || is_interrupted() {
                return gone;
            }
            thread::sleep(POLL);
        }
    }

    /// Kills every member, again and again, since one may fork meanwhile.
    pub fn kill(&self) {
        let again = || {
            self.signal(Signal::KILL);
            false
        };
        if !self.wait(KILL_TIMEOUT, again) {
            say(format_args!("processes {:?} survive SIGKILL; they may be stuck in IO", self.members()));
        }
    }

    pub fn signal(&self, signal: Signal) {
        for pid in self.members().into_iter().filter_map(Pid::from_raw) {
            // It may have exited since the scan.
            _ = process::kill_process(pid, signal);
        }
    }

    fn members(&self) -> BTreeSet<i32> {
        let parents: Vec<_> = (fs::read_dir("/proc").into_iter().flatten().flatten())
            .filter_map(|entry| {
                let pid = entry.file_name().to_str()?.parse().ok()?;
                Some((pid, parent(&fs::read(entry.path().join("stat")).ok()?)?))
            })
            .filter(|(pid, _)| !self.inherited.contains(pid))
            .collect();
        descendants(process::getpid().as_raw_pid(), &parents)
    }
}

/// Leaves `child` to [`Family::reap`].
pub fn release(child: Child) -> Pid {
    Pid::from_child(&child)
}

/// Has the kernel send this process SIGTERM when `supervisor`, its parent, dies in any way.
pub fn follow(supervisor: i32) -> Result<()> {
    process::set_parent_process_death_signal(Some(Signal::TERM)).map_err(cannot("watch the supervisor"))?;
    if Pid::as_raw(process::getppid()) != supervisor {
        return Err(Error::Input(format!("the supervisor, process {supervisor}, is gone")));
    }
    Ok(())
}

/// Reads `pid (name) state parent ...`, in which the name may hold any bytes.
fn parent(stat: &[u8]) -> Option<i32> {
    str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?.split_whitespace().nth(1)?.parse().ok()
}

fn descendants(root: i32, parents: &[(i32, i32)]) -> BTreeSet<i32> {
    let (mut found, mut queue) = (BTreeSet::new(), vec![root]);
    while let Some(next) = queue.pop() {
        for &(pid, parent) in parents {
            if parent == next && pid != root && found.insert(pid) {
                queue.push(pid);
            }
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_name_cannot_pose_as_a_parent() {
        assert_eq!(parent(b"12 (a) S 1 \xff) R 7 12 12"), Some(7));
        assert_eq!(parent(b""), None);
    }

    #[test]
    fn grandchildren_are_descendants_and_siblings_are_not() {
        let parents = [(9, 7), (5, 1), (6, 1), (7, 5), (8, 6)];
        assert_eq!(descendants(5, &parents), BTreeSet::from([7, 9]));
    }
}
