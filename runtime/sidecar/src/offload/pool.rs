//! The async IO pool: slots that each have a buffer, and a thread to fill and empty it.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::{io, thread};

use shardkeep_device::cpu::Memory;

use super::disk::Disk;
use super::ring::{Direction, Ring, Run};

/// What passes through one slot at one time. No two loads of a stream share a byte of the file.
#[derive(Debug)]
pub(super) struct Load<T> {
    pub reads: Vec<Run>,
    pub writes: Vec<Run>,
    /// What is to be done in between.
    pub work: T,
}

struct Slot {
    buffer: Arc<Memory>,
    /// The writes of the last load, and then the reads of the next.
    transfers: mpsc::Sender<(Vec<Run>, Vec<Run>)>,
    results: mpsc::Receiver<io::Result<()>>,
}

pub(super) struct Pool(Vec<Slot>);

impl Pool {
    pub fn start(disk: &Arc<Disk>, rings: Vec<Option<Ring>>, buffer_bytes: usize) -> io::Result<Self> {
        let slots = rings.into_iter().map(|ring| Slot::start(disk.clone(), ring, buffer_bytes));
        slots.collect::<io::Result<_>>().map(Self)
    }

    pub fn buffers(&self) -> impl Iterator<Item = Arc<Memory>> {
        self.0.iter().map(|slot| slot.buffer.clone())
    }

    /// Reads each load into a slot, has `visit` work on it there, and writes it back. Loads are visited in order,
    /// and wait their turn while all slots are taken. After an error the pool is of no further use.
    pub fn stream<T>(
        &self,
        loads: Vec<Load<T>>,
        mut visit: impl FnMut(usize, T) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut waiting, mut busy) = (loads.into_iter(), VecDeque::new());
        let mut refill = |slot: usize, writes: Vec<Run>, busy: &mut VecDeque<_>| {
            let (reads, next) = waiting.next().map(|load| (load.reads, (load.writes, load.work))).unzip();
            if next.is_some() || !writes.is_empty() {
                // If the thread is gone, waiting for its result says so.
                _ = self.0[slot].transfers.send((writes, reads.unwrap_or_default()));
                busy.push_back((slot, next));
            }
        };
        (0..self.0.len()).for_each(|slot| refill(slot, Vec::new(), &mut busy));
        while let Some((slot, load)) = busy.pop_front() {
            self.0[slot]
                .results
                .recv()
                .map_err(|_| io::Error::other("a thread of the IO pool has crashed"))??;
            if let Some((writes, work)) = load {
                visit(slot, work)?;
                refill(slot, writes, &mut busy);
            }
        }
        Ok(())
    }
}

impl Slot {
    fn start(disk: Arc<Disk>, mut ring: Option<Ring>, buffer_bytes: usize) -> io::Result<Self> {
        let buffer = Arc::new(Memory::private(buffer_bytes)?);
        let ((transfers, inbox), (outbox, results)) = (mpsc::channel(), mpsc::channel());
        let slot = Self { buffer: buffer.clone(), transfers, results };
        let mut transfer = move |writes: &[Run], reads: &[Run]| {
            let mut bytes = buffer.write(0..buffer_bytes)?;
            disk.transfer(Direction::Write, writes, &mut bytes, ring.as_mut())?;
            disk.transfer(Direction::Read, reads, &mut bytes, ring.as_mut())
        };
        thread::Builder::new().name("io".into()).spawn(move || {
            inbox.iter().try_for_each(|(writes, reads)| outbox.send(transfer(&writes, &reads)))
        })?;
        Ok(slot)
    }
}
