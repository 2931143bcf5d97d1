//! A rank's offload file. It has no name, so the kernel removes it however the process ends.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, io};

use rustix::fs::{FallocateFlags, OFlags, fallocate, fcntl_setfl};
use rustix::io::Errno;
use shardkeep_core::{Lane, Rank, Span};
use shardkeep_device::cpu::Memory;
use shardkeep_protocol::Recorder;

use super::ring::{Direction, Ring, Run};

/// Direct IO needs addresses, offsets and lengths that are multiples of this.
pub(super) const SECTOR_BYTES: usize = 4096;

pub(super) struct Disk {
    pub(super) file: File,
    pub(super) recorder: Recorder,
    description: String,
    len: AtomicU64,
    is_direct: bool,
}

impl Disk {
    pub fn create(folder: &Path, rank: Rank) -> io::Result<Self> {
        let description = format!("the offload file of rank {rank} in {}", folder.display());
        let file =
            fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)).map_err(|error| {
                io::Error::other(format!(
                    "cannot create {description}: {error}; offload.volume or offload.path must be writable"
                ))
            })?;
        let mut disk = Self {
            file,
            recorder: Recorder::default(),
            description,
            len: AtomicU64::new(0),
            is_direct: true,
        };
        // Some filesystems refuse the flag, and others only its first use.
        disk.extend(SECTOR_BYTES as u64)?;
        let probe = Memory::private(SECTOR_BYTES)?;
        if fcntl_setfl(&disk.file, OFlags::DIRECT).is_err()
            || disk.file.write_all_at(&probe.read(0..SECTOR_BYTES)?, 0).is_err()
        {
            disk.use_page_cache()?;
        }
        Ok(disk)
    }

    pub fn use_page_cache(&mut self) -> io::Result<()> {
        self.is_direct = false;
        fcntl_setfl(&self.file, OFlags::empty()).map_err(|error| self.failed("open", &error.into()))
    }

    pub fn is_direct(&self) -> bool {
        self.is_direct
    }

    /// Adds zeros at the end. They are reserved, so that a full disk shows now and not in the middle of a step.
    pub fn extend(&self, bytes: u64) -> io::Result<Range<u64>> {
        let start = self.len.load(Ordering::Relaxed);
        self.reserve(start..start.saturating_add(bytes))
    }

    /// The same for bytes that have been released, or lie past the end.
    pub fn reserve(&self, Range { start, end }: Range<u64>) -> io::Result<Range<u64>> {
        let (bytes, len) = (end - start, end.max(self.len.load(Ordering::Relaxed)));
        let grown = self.check_len().and_then(|()| {
            match rustix::io::retry_on_intr(|| fallocate(&self.file, FallocateFlags::empty(), start, bytes)) {
                Err(Errno::OPNOTSUPP) => self.file.set_len(len),
                reserved => Ok(reserved?),
            }
        });
        grown.map_err(|error| self.failed(&format!("make room for {end} bytes in"), &error))?;
        self.len.store(len, Ordering::Relaxed);
        Ok(start..end)
    }

    /// Gives bytes back to the filesystem, and says whether it took them. They then read as zeros.
    pub fn release(&self, extent: &Range<u64>) -> bool {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(&self.file, flags, extent.start, extent.end - extent.start).is_ok()
    }

    /// Moves every run in full, or fails.
    pub fn transfer(
        &self,
        direction: Direction,
        runs: &[Run],
        buffer: &mut [u8],
        ring: Option<&mut Ring>,
    ) -> io::Result<()> {
        let verb = match direction {
            Direction::Read => "read",
            Direction::Write => "write",
        };
        let _timer = self.recorder.time(|| (!runs.is_empty()).then(|| Span::new(Lane::Disk, verb)));
        self.try_transfer(direction, runs, buffer, ring).map_err(|error| self.failed(verb, &error))
    }

    fn try_transfer(
        &self,
        direction: Direction,
        runs: &[Run],
        buffer: &mut [u8],
        ring: Option<&mut Ring>,
    ) -> io::Result<()> {
        if runs.is_empty() {
            return Ok(());
        }
        self.check_len()?;
        let left = match ring {
            Some(ring) => ring.transfer(&self.file, direction, runs, buffer)?,
            None => runs.iter().collect(),
        };
        for run in left {
            let bytes = buffer.get_mut(run.in_buffer.clone()).ok_or(io::ErrorKind::InvalidInput)?;
            match direction {
                Direction::Read => self.file.read_exact_at(bytes, run.in_file)?,
                Direction::Write => self.file.write_all_at(bytes, run.in_file)?,
            }
        }
        Ok(())
    }

    /// A write past the end of a file that was cut short would leave a hole, which reads as zeros with no error.
    fn check_len(&self) -> io::Result<()> {
        let (found, wanted) = (self.file.metadata()?.len(), self.len.load(Ordering::Relaxed));
        if found < wanted {
            return Err(io::Error::other(format!("it was cut short, from {wanted} bytes to {found}")));
        }
        Ok(())
    }

    fn failed(&self, verb: &str, error: &io::Error) -> io::Error {
        let advice = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => {
                "; give offload.volume or offload.path more room"
            }
            io::ErrorKind::UnexpectedEof => "; the read came up short",
            _ => "",
        };
        io::Error::other(format!("cannot {verb} {self}: {error}{advice}"))
    }
}

impl fmt::Display for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}
