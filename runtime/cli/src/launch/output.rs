//! Passes a trainer's stdout and stderr on, and remembers how they ended.

use std::collections::VecDeque;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{ioctl_fionread, retry_on_intr};

use crate::console::lines::{Lines, prefix};
use crate::console::{Stream, frames};
use crate::{Result, cannot, events};

const TAIL_BYTES: usize = 16 << 10;
const READ_BYTES: usize = 64 << 10;

/// Unbuffered Python writes a line in pieces. Holding them this long keeps the lines of ranks apart.
const HOLD: Duration = Duration::from_millis(200);

/// How long to wait for the last words of a trainer, if our own output is blocked.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// How a reader of the launcher's streams is to know a trainer's output.
#[derive(Clone, Copy)]
pub enum Label {
    /// It is the pod's only one.
    None,
    /// By this rank at the start of each line.
    Prefix(usize),
    /// By this rank on each frame, for `shardkeep run`.
    Frame(usize),
}

struct Shared {
    label: Label,
    pipes: [PipeReader; 2],
    /// Locked while a pipe is read, so that every byte is either in its pipe or here.
    tail: Mutex<VecDeque<u8>>,
    closing: AtomicBool,
}

pub struct Output {
    shared: Arc<Shared>,
    pumps: [JoinHandle<()>; 2],
}

impl Output {
    /// Also returns the trainer's stdout and stderr.
    pub fn new(label: Label) -> Result<(Self, [PipeWriter; 2])> {
        let pipe = || io::pipe().map_err(cannot("make a pipe"));
        let ((out, stdout), (err, stderr)) = (pipe()?, pipe()?);
        let shared =
            Arc::new(Shared { label, pipes: [out, err], tail: Mutex::default(), closing: false.into() });
        let (first, second) = (shared.clone(), shared.clone());
        let pumps = [
            events::spawn(move || first.pump(&first.pipes[0], Stream::Out))?,
            events::spawn(move || second.pump(&second.pipes[1], Stream::Err))?,
        ];
        Ok((Self { shared, pumps }, [stdout, stderr]))
    }

    /// The last bytes written so far. It does not wait for the pipes to end: a child may hold them open.
    pub fn tail(&self) -> Vec<u8> {
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        let unread = |pipe| ioctl_fionread(pipe).is_ok_and(|bytes| bytes > 0);
        while self.shared.pipes.iter().any(unread) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        self.shared.tail().iter().copied().collect()
    }

    /// Stops at the next silence. True once everything before it has been passed on.
    pub fn close(&self) -> bool {
        self.shared.closing.store(true, Ordering::SeqCst);
        self.pumps.iter().all(JoinHandle::is_finished)
    }
}

impl Shared {
    fn tail(&self) -> MutexGuard<'_, VecDeque<u8>> {
        self.tail.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn pump(&self, pipe: &PipeReader, stream: Stream) {
        let mut lines = Lines::default();
        let (mut buffer, mut held) = (vec![0; READ_BYTES], Vec::new());
        let (mut held_since, mut open) = (Instant::now(), true);
        while open {
            let silent = !is_readable(pipe);
            if silent {
                open = !self.closing.load(Ordering::SeqCst);
            } else {
                if held.is_empty() {
                    held_since = Instant::now();
                }
                let fresh = self.read(pipe, &mut buffer);
                held.extend_from_slice(fresh);
                open = !fresh.is_empty();
            }
            let ready = ready_bytes(&held, silent || !open || held_since.elapsed() > HOLD);
            let labelled = self.label.apply(&held[..ready], &mut lines, open);
            if !labelled.is_empty() {
                stream.write(&labelled);
            }
            if ready > 0 {
                held.drain(..ready);
                held_since = Instant::now();
            }
        }
    }

    /// Empty at the end of the pipe.
    fn read<'a>(&self, mut pipe: &PipeReader, buffer: &'a mut [u8]) -> &'a [u8] {
        let mut tail = self.tail();
        let length = pipe.read(buffer).unwrap_or(0);
        tail.extend(&buffer[..length]);
        let excess = tail.len().saturating_sub(TAIL_BYTES);
        tail.drain(..excess);
        &buffer[..length]
    }
}

impl Label {
    fn apply(self, bytes: &[u8], lines: &mut Lines, is_open: bool) -> Vec<u8> {
        match self {
            Self::None => bytes.to_vec(),
            Self::Prefix(rank) => {
                let (now, start) = (Instant::now(), prefix(rank));
                let mut whole = lines.push(bytes, now);
                whole.extend(if is_open { lines.cut_if_overdue(now) } else { lines.cut() });
                whole.iter().flat_map(|line| [start.as_bytes(), line, b"\n"].concat()).collect()
            }
            Self::Frame(rank) => {
                let parts = [(!bytes.is_empty()).then_some(bytes), (!is_open).then_some(&[])];
                parts
                    .into_iter()
                    .flatten()
                    .map(|part| frames::encode(rank, part))
                    .collect::<Vec<_>>()
                    .concat()
            }
        }
    }
}

fn is_readable(pipe: &PipeReader) -> bool {
    let timeout = Timespec { tv_sec: 0, tv_nsec: HOLD.subsec_nanos().into() };
    retry_on_intr(|| poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&timeout))) != Ok(0)
}

/// How much of `held` to pass on now: whole lines, or else a part that is overdue or huge.
fn ready_bytes(held: &[u8], overdue: bool) -> usize {
    match held.iter().rposition(|&byte| byte == b'\n') {
        Some(last) => last + 1,
        None if overdue || held.len() >= READ_BYTES => held.len(),
        None => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn part_of_a_line_is_held_until_it_is_overdue_or_huge() {
        assert_eq!(ready_bytes(b"a\nb\nc", false), 4);
        assert_eq!(ready_bytes(b"\r 50%", false), 0);
        assert_eq!(ready_bytes(b"\r 50%", true), 5);
        assert_eq!(ready_bytes(&[0; READ_BYTES], false), READ_BYTES);
    }
}
