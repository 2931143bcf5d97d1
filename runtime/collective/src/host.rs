//! Exchanges between host memories: over TCP between pods, and by reading the sender's memory within one.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::thread;

use shardkeep_core::{Exchange, Incoming, Outgoing, Rank};
use shardkeep_device::cpu::{Cpu, Memory};
use shardkeep_device::{Array, Device};

use crate::links::DataLinks;
use crate::{Collective, Error};

/// Gradients are added in pieces of this size as they arrive, while they are still in the second-level cache.
const PIECE_BYTES: usize = 256 << 10;

type Sends<'a> = &'a [Outgoing<Array<Memory>>];
type Receives<'a> = &'a [Incoming<Array<Memory>>];

/// Arrays on loan to a rank of the same pod, or to the lender itself. Dropping it tells the lender.
#[derive(Debug)]
pub struct Parcel {
    /// What is still to be received, last first.
    arrays: Vec<Array<Memory>>,
    _lender: mpsc::Sender<()>,
}

/// What one rank has sent in an exchange.
enum Inbox<'a> {
    Remote(&'a TcpStream),
    Local(Parcel),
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
        Ok(Self { cpu, rank, links, remote: None, scratch: Arc::new(cpu.allocate(PIECE_BYTES)?) })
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

    /// Senders that add to the same targets do so piece by piece, so that a sum is written to memory only once.
    fn receive(&self, receives: Receives<'_>) -> Result<(), Error> {
        let is_remote = |rank| matches!(self.links.get(&rank), Some(Link::Remote(_)));
        for senders in passes(receives, is_remote) {
            let mut inboxes = senders.iter().map(|from| self.open(from)).collect::<Result<Vec<_>, _>>()?;
            for (index, Incoming { target, .. }) in senders[0].iter().enumerate() {
                let most = if senders.len() == 1 { usize::MAX } else { PIECE_BYTES / target.dtype.bytes() };
                for piece in pieces(target.range.len(), most).map(|piece| target.slice(piece)) {
                    for (inbox, receives) in inboxes.iter_mut().zip(&senders) {
                        let incoming = Incoming { target: piece.clone(), ..receives[index] };
                        match inbox {
                            Inbox::Remote(stream) => self.read(stream, &incoming)?,
                            Inbox::Local(parcel) => self.unpack(parcel, &incoming)?,
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Waits for the sender of `receives`, and checks that it has as many bytes.
    fn open(&self, receives: Receives<'_>) -> Result<Inbox<'_>, Error> {
        let (from, mut announced) = (receives[0].from, header(0));
        let inbox = match self.link(from)? {
            Link::Remote(stream) => {
                read(from, stream, &mut announced)?;
                Inbox::Remote(stream)
            }
            Link::Local(_, parcels) => {
                let parcel = parcels.recv().map_err(|error| Error::Lost(from, io::Error::other(error)))?;
                announced = header(parcel.arrays.iter().map(|array| array.bytes().len()).sum());
                Inbox::Local(parcel)
            }
        };
        if announced == header(wire_bytes(receives)) { Ok(inbox) } else { Err(Error::Mismatch(from)) }
    }

    fn read(&self, stream: &TcpStream, incoming: &Incoming<Array<Memory>>) -> Result<(), Error> {
        let &Incoming { from, dtype, ref target, keep } = incoming;
        if keep == 0.0 && dtype == target.dtype {
            return read(from, stream, &mut target.write()?);
        }
        for piece in pieces(target.range.len(), PIECE_BYTES / dtype.bytes()) {
            let scratch = Array { memory: self.scratch.clone(), dtype, range: 0..piece.len() };
            read(from, stream, &mut scratch.write()?)?;
            self.cpu.combine(&target.slice(piece), &scratch, keep)?;
        }
        Ok(())
    }

    fn unpack(&self, parcel: &mut Parcel, incoming: &Incoming<Array<Memory>>) -> Result<(), Error> {
        let &Incoming { from, dtype, ref target, keep } = incoming;
        let mut done = 0;
        while done < target.range.len() {
            let source = parcel.arrays.pop().filter(|source| source.dtype == dtype);
            let source = source.ok_or(Error::Mismatch(from))?;
            let (len, count) = (source.range.len(), source.range.len().min(target.range.len() - done));
            self.cpu.combine(&target.slice(done..done + count), &source.slice(0..count), keep)?;
            parcel.arrays.extend((count < len).then(|| source.slice(count..len)));
            done += count;
        }
        Ok(())
    }
}

/// Groups the senders that follow each other and have the same targets, with at most one remote sender in a group.
/// Those write to one rank after another, so ranks that each waited for two of them would wait for ever.
fn passes<'a>(receives: Receives<'a>, is_remote: impl Fn(Rank) -> bool) -> Vec<Vec<Receives<'a>>> {
    let place = |Incoming { target, .. }: &Incoming<Array<Memory>>| {
        (Arc::as_ptr(&target.memory), target.dtype, target.range.clone())
    };
    let mut passes = Vec::<Vec<Receives<'a>>>::new();
    for next in receives.chunk_by(|a, b| a.from == b.from) {
        let fits = |pass: &&mut Vec<Receives<'a>>| {
            pass[0].iter().map(place).eq(next.iter().map(place))
                && !(is_remote(next[0].from) && pass.iter().any(|other| is_remote(other[0].from)))
        };
        match passes.last_mut().filter(fits) {
            Some(pass) => pass.push(next),
            None => passes.push(vec![next]),
        }
    }
    passes
}

fn pieces(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(most).map(move |start| start..start + most.min(len - start))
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
                    let arrays = sends.iter().rev().map(|send| send.source.clone()).collect();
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

fn read(from: Rank, mut stream: &TcpStream, bytes: &mut [u8]) -> Result<(), Error> {
    stream.read_exact(bytes).map_err(|error| Error::Lost(from, error))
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
