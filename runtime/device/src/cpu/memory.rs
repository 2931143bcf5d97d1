//! Host memory: anonymous where it is private, a memfd where the trainer maps it too.
//!
//! Threads borrow ranges of it, checked at run time like a `RefCell`. The trainer is beyond that check; the
//! protocol keeps it off what the sidecar is using, and if it strays the bytes are wrong but still only bytes.
#![allow(unsafe_code)]

use std::any::Any;
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{
    FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, ftruncate, memfd_create,
};
use rustix::io::retry_on_intr;
use shardkeep_core::{MAX_CHUNKS, Pins};

/// One mapping.
#[derive(Debug)]
pub struct Memory {
    /// A driver's hold on the pages. It comes first, so that it ends before they are unmapped.
    pub(crate) page_lock: OnceLock<Box<dyn Any + Send + Sync>>,
    map: MmapRaw,
    /// The ranges that are borrowed, and whether mutably.
    loans: Mutex<Vec<(Range<usize>, bool)>>,
}

impl Memory {
    /// Zeroed, and aligned to a page.
    pub fn private(bytes: usize) -> io::Result<Self> {
        let map = MmapRaw::from(MmapOptions::new().len(bytes).map_anon()?);
        // Kernels stream through these arrays. Without huge pages they only run a little slower.
        _ = map.advise(Advice::HugePage);
        Ok(Self { page_lock: OnceLock::new(), map, loans: Mutex::default() })
    }

    /// Zeroed, with a descriptor through which another process can map it.
    pub fn shared(bytes: usize) -> io::Result<(Self, OwnedFd)> {
        let fd = sealed_memfd(bytes)?;
        // A page counts against the limit of whoever touches it first, which must not be the trainer.
        if bytes > 0 {
            retry_on_intr(|| fallocate(&fd, FallocateFlags::empty(), 0, bytes as u64))?;
        }
        Ok((Self::open(&fd)?, fd))
    }

    /// Maps what another process shares.
    pub fn open(fd: &OwnedFd) -> io::Result<Self> {
        Ok(Self { page_lock: OnceLock::new(), map: MmapRaw::map_raw(fd)?, loans: Mutex::default() })
    }

    /// Its addresses, for a driver or PyTorch, which are beyond the check of loans.
    pub fn addresses(&self) -> Range<usize> {
        let start = self.map.as_mut_ptr().expose_provenance();
        start..start + self.map.len()
    }

    /// Leaves it out of forks. Before Linux 5.12, the first write after a fork could move a locked page away from
    /// where the GPU reads and writes it.
    pub(crate) fn keep_from_forks(&self) -> io::Result<()> {
        self.map.advise(Advice::DontFork)
    }

    /// Borrows bytes to read them.
    pub fn read(&self, range: Range<usize>) -> io::Result<Loan<'_, false>> {
        self.lend(range)
    }

    /// Borrows bytes to change them.
    pub fn write(&self, range: Range<usize>) -> io::Result<Loan<'_, true>> {
        self.lend(range)
    }

    fn lend<const MUTABLE: bool>(&self, range: Range<usize>) -> io::Result<Loan<'_, MUTABLE>> {
        let mut loans = self.loans();
        let clashes = |(other, mutable): &(Range<usize>, bool)| {
            (MUTABLE || *mutable) && other.start < range.end && range.start < other.end
        };
        if range.start > range.end || range.end > self.map.len() || loans.iter().any(clashes) {
            return Err(io::Error::other(format!(
                "bytes {range:?} of {} are out of range or in use",
                self.map.len()
            )));
        }
        loans.push((range.clone(), MUTABLE));
        Ok(Loan { memory: self, range })
    }

    fn loans(&self) -> MutexGuard<'_, Vec<(Range<usize>, bool)>> {
        self.loans.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Borrowed bytes of a [`Memory`].
#[derive(Debug)]
pub struct Loan<'a, const MUTABLE: bool> {
    memory: &'a Memory,
    range: Range<usize>,
}

impl<const MUTABLE: bool> Deref for Loan<'_, MUTABLE> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `lend` checked that the range is mapped and that no mutable loan overlaps it.
        unsafe {
            std::slice::from_raw_parts(self.memory.map.as_ptr().add(self.range.start), self.range.len())
        }
    }
}

impl DerefMut for Loan<'_, true> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: `lend` checked that the range is mapped and that no other loan overlaps it.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.memory.map.as_mut_ptr().add(self.range.start),
                self.range.len(),
            )
        }
    }
}

impl<const MUTABLE: bool> Drop for Loan<'_, MUTABLE> {
    fn drop(&mut self) {
        let mut loans = self.memory.loans();
        if let Some(index) =
            loans.iter().position(|(range, mutable)| *range == self.range && *mutable == MUTABLE)
        {
            loans.swap_remove(index);
        }
    }
}

/// The memory behind [`Pins`]. It is on the host whatever the device.
#[derive(Debug)]
pub struct PinTable(MmapRaw);

impl PinTable {
    /// An empty table, and the descriptor to hand to the trainer.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let fd = sealed_memfd(MAX_CHUNKS * size_of::<AtomicU64>())?;
        Ok((Self::open(&fd)?, fd))
    }

    /// Maps the sidecar's table.
    pub fn open(fd: &OwnedFd) -> io::Result<Self> {
        MmapRaw::map_raw(fd).map(Self)
    }

    /// The table.
    pub fn pins(&self) -> Pins<'_> {
        // SAFETY: the mapping is page-aligned, this long and lives as long as `self`; any bits are a valid
        // `AtomicU64`; and both processes reach it through atomics only.
        Pins(unsafe {
            std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / size_of::<AtomicU64>())
        })
    }
}

/// Sealed, so that a trainer cannot shrink it and have the sidecar die of SIGBUS.
fn sealed_memfd(bytes: usize) -> io::Result<OwnedFd> {
    let fd = memfd_create("shardkeep", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    ftruncate(&fd, bytes as u64)?;
    fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(fd)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_excludes_every_overlapping_loan_until_it_ends() {
        let memory = Memory::private(64).unwrap();
        let loan = memory.write(8..16).unwrap();
        assert!(memory.read(15..20).is_err() && memory.write(0..9).is_err());
        assert!(memory.write(16..64).is_ok() && memory.read(0..65).is_err());
        drop(loan);
        let readers = (memory.read(0..64), memory.read(8..16));
        assert!(readers.0.is_ok() && readers.1.is_ok() && memory.write(8..9).is_err());
    }

    #[test]
    fn shared_memory_is_its_makers_from_the_start_and_cannot_be_shrunk() {
        let (_memory, fd) = Memory::shared(4096).unwrap();
        assert!(rustix::fs::fstat(&fd).unwrap().st_blocks >= 4096 / 512);
        assert!(ftruncate(&fd, 0).is_err());
    }
}
