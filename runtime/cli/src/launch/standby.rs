//! An interpreter that has done a trainer's slow imports, and forks its successors. See `_runtime/standby.py`.

use std::ffi::OsString;
use std::io::{self, IoSlice, PipeWriter, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::Pid;
use serde::Deserialize;

use crate::family;

/// A standby that is still importing is ahead of a new interpreter. One that takes this long is stuck.
const FORK_TIMEOUT: Duration = Duration::from_secs(120);

/// With less to spare, a standby that has imported PyTorch and transformers could get its trainers killed.
pub const NEEDED_BYTES: u64 = 1 << 30;

const POLL: Duration = Duration::from_millis(100);

/// What a trainer says of itself.
#[derive(Deserialize)]
struct Imports {
    /// What followed the interpreter on its command line.
    arguments: Vec<String>,
    /// The command that starts its standby.
    standby: Vec<String>,
}

pub struct Standby {
    pub pid: Pid,
    socket: UnixStream,
}

impl Standby {
    /// `None` unless `trainer` is the interpreter itself, or a script that names it: a wrapper must run each time.
    pub fn start(imports: &Path, trainer: &[OsString], prepare: impl FnOnce(&mut Command)) -> Option<Self> {
        let Imports { arguments, standby } = serde_json::from_slice(&std::fs::read(imports).ok()?).ok()?;
        let arguments: Vec<_> = arguments.into_iter().map(OsString::from).collect();
        let (program, words) =
            standby.split_first().filter(|_| trainer == arguments || trainer[1..] == arguments)?;
        let (socket, theirs) = UnixStream::pair().ok()?;
        socket.set_read_timeout(Some(POLL)).ok()?;
        let mut command = Command::new(program);
        prepare(command.args(words).stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()));
        Some(Self { pid: family::release(command.spawn().ok()?), socket })
    }

    /// Has it fork a trainer, which becomes a child of this process.
    pub fn fork(
        &self,
        variables: &[(&str, String)],
        output: &[PipeWriter; 2],
        is_interrupted: impl Fn() -> bool,
    ) -> io::Result<Pid> {
        let fds = output.each_ref().map(AsFd::as_fd);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        sendmsg(
            &self.socket,
            &[IoSlice::new(&serde_json::to_vec(variables)?)],
            &mut control,
            SendFlags::NOSIGNAL,
        )?;
        let (mut pid, asked) = ([0; 4], Instant::now());
        while let Err(error) = (&self.socket).read_exact(&mut pid) {
            if error.kind() != io::ErrorKind::WouldBlock || asked.elapsed() > FORK_TIMEOUT || is_interrupted()
            {
                return Err(error);
            }
        }
        Pid::from_raw(i32::from_le_bytes(pid).max(0)).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }
}
