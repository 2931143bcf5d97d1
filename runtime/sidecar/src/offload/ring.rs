//! io_uring, which hands the disk all runs of a load at once.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use io_uring::types::Fd;
use io_uring::{IoUring, Probe, opcode};

/// Consecutive bytes that move between the file and a slot's buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub in_file: u64,
    pub in_buffer: Range<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Direction {
    Read,
    Write,
}

const DEPTH: usize = 64;

pub(super) struct Ring(IoUring);

impl Ring {
    /// Fails where seccomp forbids io_uring, as containerd's default profile does, or the kernel is too old.
    pub fn new() -> io::Result<Self> {
        let (ring, mut probe) = (IoUring::new(DEPTH as u32)?, Probe::new());
        ring.submitter().register_probe(&mut probe)?;
        match probe.is_supported(opcode::Read::CODE) && probe.is_supported(opcode::Write::CODE) {
            true => Ok(Self(ring)),
            false => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Returns the runs that were interrupted or came up short, for the caller to repeat.
    pub fn transfer<'a>(
        &mut self,
        file: &File,
        direction: Direction,
        runs: &'a [Run],
        buffer: &mut [u8],
    ) -> io::Result<Vec<&'a Run>> {
        if runs.iter().any(|run| run.in_buffer.is_empty() || run.in_buffer.end > buffer.len()) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let (fd, base, mut left) = (Fd(file.as_raw_fd()), buffer.as_mut_ptr(), Vec::new());
        for batch in runs.chunks(DEPTH) {
            for (index, Run { in_file, in_buffer }) in batch.iter().enumerate() {
                let (start, len) = (base.wrapping_add(in_buffer.start), in_buffer.len() as u32);
                let entry = match direction {
                    Direction::Read => opcode::Read::new(fd, start, len).offset(*in_file).build(),
                    Direction::Write => opcode::Write::new(fd, start, len).offset(*in_file).build(),
                };
                // SAFETY: the bytes lie in `buffer`, which stays borrowed until `complete` has seen every entry
                // end. The queue is empty between batches and holds a whole one, so no push fails.
                _ = unsafe { self.0.submission().push(&entry.user_data(index as u64)) };
            }
            for (run, result) in batch.iter().zip(self.complete(batch.len())) {
                match usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result)) {
                    Ok(moved) if moved == run.in_buffer.len() => {}
                    Err(error) if !is_passing(&error) => return Err(error),
                    _ => left.push(run),
                }
            }
        }
        Ok(left)
    }

    /// Submits `count` entries, and returns their results in order.
    fn complete(&mut self, count: usize) -> Vec<i32> {
        while self.0.completion().len() < count {
            if let Err(error) = self.0.submit_and_wait(count)
                && !is_passing(&error)
            {
                // The kernel may still use the buffer, so it is not safe to return.
                tracing::error!("io_uring has stopped working: {error}");
                std::process::abort();
            }
        }
        let mut results = vec![0; count];
        self.0.completion().for_each(|entry| results[entry.user_data() as usize] = entry.result());
        results
    }
}

fn is_passing(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock)
}
