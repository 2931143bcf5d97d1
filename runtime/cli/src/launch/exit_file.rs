//! How a trainer has ended behind a shell or a pipe, whose own exit code may not tell. See `_launcher.py`.
//!
//! A trainer locks its file for as long as it lives. It writes its id there, and its exit code as it exits.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use rustix::process::Pid;

use crate::family::Exit;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wrapped {
    Running,
    Exited(Exit),
    Vanished,
}

/// `None` if no process has been the trainer, or `child` itself is.
pub fn read(path: &Path, child: Pid) -> Option<Wrapped> {
    let file = File::open(path).ok()?;
    let is_alive =
        matches!(fcntl_lock(&file, FlockOperation::NonBlockingLockShared), Err(Errno::AGAIN | Errno::ACCESS));
    let text = io::read_to_string(&file).ok()?;
    let mut numbers = text.split_whitespace().map_while(|word| word.parse().ok());
    numbers.next().filter(|&pid| pid != child.as_raw_pid())?;
    Some(match numbers.next() {
        Some(code) => Wrapped::Exited(Exit::Code(code)),
        None if is_alive => Wrapped::Running,
        None => Wrapped::Vanished,
    })
}
