//! State that rests on disk, and the async IO pool that brings it to the device piece by piece.
//!
//! ```text
//!          ┌ slot 0: read ─ compute ─ write ─ read ─ ...
//! plan ──▶ ├ slot 1:    read ─── compute ─ write ─ read ─ ...     one thread computes, in the order of the plan
//!          └ slot 2:       read ───────── compute ─ write ─ ...
//! ```

mod disk;
mod plan;
mod pool;
mod ring;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use shardkeep_core::{Buffer, IoPool, Rank, Region};
use shardkeep_device::{Array, Device};
use shardkeep_protocol::Recorder;

use self::disk::Disk;
pub(crate) use self::plan::{Operands, are_aligned};
use self::pool::Pool;
use self::ring::Ring;

/// One rank's buffers on disk.
pub(crate) struct Offloaded<D: Device> {
    disk: Arc<Disk>,
    /// The bytes of the file that each has.
    extents: BTreeMap<Buffer, Range<u64>>,
    /// Extents that are free, by length. A custom optimizer frees and allocates the same at each step.
    holes: BTreeMap<u64, Vec<Range<u64>>>,
    pool: Pool,
    /// The buffer of each of the pool's slots, as the device sees it.
    staging: Vec<Arc<D::Memory>>,
    buffer_bytes: usize,
}

/// Where the current piece of a region is, if it is one that rests on disk.
pub(crate) type Staged<'a, M> = &'a dyn Fn(&Region) -> Option<Array<M>>;

impl<D: Device> Offloaded<D> {
    pub fn open(
        device: &D,
        folder: &Path,
        rank: Rank,
        size: IoPool,
        recorder: &Recorder,
    ) -> io::Result<Self> {
        let mut disk = Disk::create(folder, rank)?;
        disk.recorder = recorder.clone();
        let rings: Vec<_> = (0..size.size).map(|_| Ring::new().ok()).collect();
        tracing::info!(
            direct = disk.is_direct(),
            io_uring = rings.iter().all(Option::is_some),
            "opened {disk}"
        );
        Self::new(device, disk, rings, size.buffer_bytes())
    }

    /// There is a slot for each item of `rings`.
    fn new(device: &D, disk: Disk, rings: Vec<Option<Ring>>, buffer_bytes: usize) -> io::Result<Self> {
        let disk = Arc::new(disk);
        let pool = Pool::start(&disk, rings, buffer_bytes)?;
        let staging = pool.buffers().map(|buffer| device.adopt(buffer)).collect();
        Ok(Self { disk, extents: BTreeMap::new(), holes: BTreeMap::new(), pool, staging, buffer_bytes })
    }

    pub fn allocate(&mut self, buffer: Buffer, bytes: usize) -> io::Result<()> {
        let bytes = bytes.next_multiple_of(plan::WIDEST_PAGE_BYTES) as u64;
        let extent = match self.holes.get_mut(&bytes).and_then(Vec::pop) {
            Some(hole) => self.disk.reserve(hole)?,
            None => self.disk.extend(bytes)?,
        };
        self.extents.insert(buffer, extent);
        Ok(())
    }

    pub fn free(&mut self, buffer: Buffer) {
        if let Some(hole) = self.extents.remove(&buffer).filter(|extent| self.disk.release(extent)) {
            self.holes.entry(hole.end - hole.start).or_default().push(hole);
        }
    }

    pub fn buffers(&self) -> impl Iterator<Item = Buffer> {
        self.extents.keys().copied()
    }

    pub fn holds(&self, buffer: Buffer) -> bool {
        self.extents.contains_key(&buffer)
    }

    /// Calls `compute` with each operation's index and each piece of its elements, while other pieces are read and
    /// written. Whatever happens to one element happens in the order of `operations`.
    pub fn stream(
        &self,
        operations: &[Operands],
        mut compute: impl FnMut(usize, Range<usize>, Staged<'_, D::Memory>) -> io::Result<()>,
    ) -> io::Result<()> {
        let loads = plan::plan(operations, &self.extents, self.buffer_bytes)?;
        self.pool.stream(loads, |slot, segments| {
            for segment in &segments {
                for (operation, piece) in &segment.pieces {
                    let staged = |region: &Region| {
                        let start = segment.staged(region.buffer, region.range.start + piece.start)?;
                        let memory = self.staging[slot].clone();
                        Some(Array { memory, dtype: region.dtype, range: start..start + piece.len() })
                    };
                    compute(*operation, piece.clone(), &staged)?;
                }
            }
            Ok(())
        })
    }
}
