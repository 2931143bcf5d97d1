//! Exchanges between host memories: over TCP between pods, and by reading the sender's memory within one.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;

use shardkeep_core::{Exchange, Incoming, Outgoing, Rank};
use shardkeep_device::cpu::{Cpu, Memory};
use shardkeep_device::{Array, Device};

use crate::links::DataLinks;
use crate::{Collective, Error};

/// Gradients are added in pieces of this size as they arrive, while they are still in the second-level cache.
const SCRATCH_BYTES: usize = 256 << 10;

type Sends<'a> = &'a [Outgoing<Array<Memory>>];
type Receives<'a> = &'a [Incoming<Array<Memory>>];

/// Arrays on loan to a rank of the same pod, or to the lender itself. Dropping it tells the lender.
#[derive(Debug)]
pub struct Parcel {
    arrays: Vec<Array<Memory>>,
    _lender: mpsc::Sender<()>,
}

/// The way to one other rank.
#[derive(Debug)]
pub enum Link {
    /// It is in another pod.
    Remote(TcpStream),
    /// It is in this process.
    Local(mpsc::Sender<Parcel>, mpsc::Receiver<Parcel>),
}

impl Link {
    /// The two ends of a link within a process.
    pub fn local_pair() -> (Self, Self) {
        let ((to_b, from_a), (to_a, from_b)) = (mpsc::channel(), mpsc::channel());
        (Self::Local(to_b, from_b), Self::Local(to_a, from_a))
    }
}

/// The [`Collective`] of the CPU device.
pub struct HostCollective {
    cpu: Cpu,
    rank: Rank,
    links: BTreeMap<Rank, Link>,
    remote: Option<Arc<DataLinks>>,
    scratch: Arc<Memory>,
}

impl HostCollective {
    /// The collective of `rank`, which has `links` to the others.
    pub fn new(cpu: Cpu, rank: Rank, mut links: BTreeMap<Rank, Link>) -> io::Result<Self> {
        let (to_itself, from_itself) = mpsc::channel();
        links.insert(rank, Link::Local(to_itself, from_itself));
        Ok(Self { cpu, rank, links, remote: None, scratch: Arc::new(cpu.allocate(SCRATCH_BYTES)?) })
    }

    /// Has it open the links that it lacks, as it comes to need them. A private runtime has no `remote` ranks.
    pub fn reaching(self, remote: Option<Arc<DataLinks>>) -> Self {
        Self { remote, ..self }
    }

    /// Lower ranks come first, so that it has dialled all before it waits to be called.
    fn open_links(&mut self, exchange: &Exchange<Array<Memory>>) -> Result<(), Error> {
        let Some(remote) = &self.remote else { return Ok(()) };
        let senders = exchange.receives.iter().map(|receive| receive.from);
        let ranks = senders.chain(exchange.sends.iter().map(|send| send.to));
        for rank in BTreeSet::from_iter(ranks.filter(|rank| !self.links.contains_key(rank))) {
            let stream = remote.open(self.rank, rank).map_err(|error| Error::Lost(rank, error))?;
            self.links.insert(rank, Link::Remote(stream));
        }
        Ok(())
    }

    fn link(&self, rank: Rank) -> Result<&Link, Error> {
        self.links.get(&rank).ok_or(Error::Mismatch(rank))
    }

    fn receive(&self, receives: Receives<'_>) -> Result<(), Error> {
        for receives in receives.chunk_by(|a, b| a.from == b.from) {
            let from = receives[0].from;
            match self.link(from)? {
                Link::Remote(stream) => self.read(from, stream, receives)?,
                Link::Local(_, parcels) => {
                    let parcel =
                        parcels.recv().map_err(|error| Error::Lost(from, io::Error::other(error)))?;
                    self.unpack(from, &parcel, receives)?;
                }
            }
        }
        Ok(())
    }

    fn read(&self, from: Rank, mut stream: &TcpStream, receives: Receives<'_>) -> Result<(), Error> {
        let mut read = |bytes: &mut [u8]| stream.read_exact(bytes).map_err(|error| Error::Lost(from, error));
        let mut announced = header(0);
        read(&mut announced)?;
        if announced != header(wire_bytes(receives)) {
            return Err(Error::Mismatch(from));
        }
        for Incoming { dtype, target, keep, .. } in receives {
            if *keep == 0.0 && *dtype == target.dtype {
                read(&mut target.write()?)?;
                continue;
            }
            let (elements, piece) = (target.range.len(), SCRATCH_BYTES / dtype.bytes());
            for start in (0..elements).step_by(piece) {
                let count = piece.min(elements - start);
                let scratch = Array { memory: self.scratch.clone(), dtype: *dtype, range: 0..count };
                read(&mut scratch.write()?)?;
                self.cpu.combine(&target.slice(start..start + count), &scratch, *keep)?;
            }
        }
        Ok(())
    }

    fn unpack(&self, from: Rank, parcel: &Parcel, receives: Receives<'_>) -> Result<(), Error> {
        if parcel.arrays.iter().map(|array| array.bytes().len()).sum::<usize>() != wire_bytes(receives) {
            return Err(Error::Mismatch(from));
        }
        let mut sources: Vec<_> = parcel.arrays.iter().rev().cloned().collect();
        for Incoming { dtype, target, keep, .. } in receives {
            let mut done = 0;
            while done < target.range.len() {
                let source =
                    sources.pop().filter(|source| source.dtype == *dtype).ok_or(Error::Mismatch(from))?;
                let count = source.range.len().min(target.range.len() - done);
                self.cpu.combine(&target.slice(done..done + count), &source.slice(0..count), *keep)?;
                sources.extend((count < source.range.len()).then(|| source.slice(count..source.range.len())));
                done += count;
            }
        }
        Ok(())
    }
}

impl Collective<Cpu> for HostCollective {
    fn exchange(&mut self, exchange: &Exchange<Array<Memory>>) -> Result<(), Error> {
        self.open_links(exchange)?;
        let (lender, loans) = mpsc::channel();
        let mut remote = Vec::new();
        for sends in exchange.sends.chunk_by(|a, b| a.to == b.to) {
            let to = sends[0].to;
            match self.link(to)? {
                Link::Remote(stream) => remote.push((to, stream, sends)),
                Link::Local(parcels, _) => {
                    let arrays = sends.iter().map(|send| send.source.clone()).collect();
                    let sent = parcels.send(Parcel { arrays, _lender: lender.clone() });
                    sent.map_err(|_| Error::Lost(to, io::ErrorKind::BrokenPipe.into()))?;
                }
            }
        }
        // Sending needs a thread of its own: two ranks that both only wrote would fill their sockets and stop.
        thread::scope(|scope| {
            let send = || remote.iter().try_for_each(|&(to, stream, sends)| write(to, stream, sends));
            let sender =
                (!remote.is_empty()).then(|| thread::Builder::new().spawn_scoped(scope, send)).transpose()?;
            self.receive(&exchange.receives).inspect_err(|_| {
                remote.iter().for_each(|(_, stream, _)| _ = stream.shutdown(Shutdown::Both));
            })?;
            sender.map_or(Ok(()), |sender| {
                sender.join().map_err(|_| io::Error::other("a sending thread died"))?
            })
        })?;
        drop(lender);
        // Nothing is ever sent on it: it ends when the last parcel is dropped.
        _ = loans.recv();
        Ok(())
    }
}

fn write(to: Rank, mut stream: &TcpStream, sends: Sends<'_>) -> Result<(), Error> {
    let mut write = |bytes: &[u8]| stream.write_all(bytes).map_err(|error| Error::Lost(to, error));
    write(&header(sends.iter().map(|send| send.source.bytes().len()).sum()))?;
    sends.iter().try_for_each(|send| write(&send.source.read()?))
}

fn wire_bytes(receives: Receives<'_>) -> usize {
    receives.iter().map(|receive| receive.target.range.len() * receive.dtype.bytes()).sum()
}

/// What precedes the arrays on a stream: their length, padded to a cache line. If the kernel's buffer were out of step
/// with the arrays by a few bytes, copying into it would take twice as long on some CPUs.
fn header(bytes: usize) -> [u8; 64] {
    let mut header = [0; 64];
    header[..8].copy_from_slice(&(bytes as u64).to_le_bytes());
    header
}
