//! Collectives between GPUs. The sidecar orders them, and a thread of the trainer launches them.
//!
//! Two processes take turns on a GPU, so calls that the sidecar launched could not overlap the trainer's kernels.
//!
//! ```text
//! sidecar: NcclCollective ── Command ─▶ trainer: serve() ─▶ libnccl
//!               └ the id, and every exchange ─▶ HostCollective ─▶ other sidecars
//! ```

mod launcher;
mod library;

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::time::Duration;

pub use launcher::serve;
use shardkeep_core::{CollectiveOp, Dtype, Exchange, Incoming, Outgoing, Rank};
use shardkeep_device::cuda::{self, Cuda};
use shardkeep_device::{Array, cpu};
use shardkeep_protocol::Connection;
use shardkeep_protocol::nccl::{Command, Extent, Reply};

use self::library::ID_BYTES;
use crate::{Collective, Error, HostCollective};

/// A trainer connects its thread before it makes any request.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// The thread has a shorter deadline of its own, but cannot keep it if the driver blocks.
const REPLY_TIMEOUT: Duration = Duration::from_secs(660);

/// The [`Collective`] of the CUDA device.
#[derive(Debug)]
pub struct NcclCollective {
    host: HostCollective,
    /// The trainer's thread, once it attaches.
    threads: mpsc::Receiver<Arc<Connection>>,
    thread: Option<Arc<Connection>>,
    joined: BTreeSet<Vec<Rank>>,
    mapped: BTreeSet<usize>,
}

impl NcclCollective {
    /// Shared memory that it has been given must stay for as long as it does.
    pub fn new(host: HostCollective, threads: mpsc::Receiver<Arc<Connection>>) -> Self {
        Self { host, threads, thread: None, joined: BTreeSet::new(), mapped: BTreeSet::new() }
    }

    fn follow_trainer(&mut self) {
        let first = self.thread.is_none().then(|| self.threads.recv_timeout(CONNECT_TIMEOUT).ok()).flatten();
        for thread in first.into_iter().chain(self.threads.try_iter()) {
            self.thread.replace(thread).inspect(|old| old.close());
            self.joined.clear();
            self.mapped.clear();
        }
    }

    fn call(&self, command: &Command, fd: Option<BorrowedFd<'_>>) -> Result<Vec<u8>, Error> {
        let reply =
            self.thread.as_ref().ok_or_else(|| io::ErrorKind::NotConnected.into()).and_then(|thread| {
                thread.send(command)?;
                fd.map_or(Ok(()), |fd| thread.send_fd(fd))?;
                let is_answered = |_| thread.is_readable(REPLY_TIMEOUT / 2).unwrap_or(true);
                // A signal ends a poll early, so there are two.
                (0..2).any(is_answered).then_some(()).ok_or(io::ErrorKind::TimedOut)?;
                thread.receive::<Reply>()
            });
        reply
            .unwrap_or_else(|error| Err(format!("the trainer that launches it is gone or stuck ({error})")))
            .map_err(Error::Nccl)
    }

    /// The first member's trainer mints the id, and its sidecar relays it.
    fn join(&mut self, ranks: &[Rank], member: usize) -> Result<(), Error> {
        let (dtype, mut relay) = (Dtype::Fp32, Exchange::default());
        let id = Array {
            memory: Arc::new(cpu::Memory::private(ID_BYTES)?),
            dtype,
            range: 0..ID_BYTES / dtype.bytes(),
        };
        if member == 0 {
            id.write()?
                .iter_mut()
                .zip(self.call(&Command::Mint, None)?)
                .for_each(|(byte, minted)| *byte = minted);
            relay.sends.extend(ranks[1..].iter().map(|&to| Outgoing { to, source: id.clone() }));
        } else {
            relay.receives.push(Incoming { from: ranks[0], dtype, target: id.clone(), keep: 0.0 });
        }
        self.exchange(&relay)?;
        self.call(&Command::Join { ranks: ranks.to_vec(), member, id: id.read()?.to_vec() }, None).map(drop)
    }
}

impl Collective<Cuda> for NcclCollective {
    fn exchange(&mut self, exchange: &Exchange<Array<cpu::Memory>>) -> Result<(), Error> {
        self.host.exchange(exchange)
    }

    fn collective(&mut self, op: &CollectiveOp<Array<cuda::Memory>>) -> Result<(), Error> {
        let vram = op.array.vram().ok_or_else(|| io::Error::other("NCCL was given memory of the host"))?;
        let addresses = vram.addresses();
        self.follow_trainer();
        if self.joined.insert(op.ranks.clone()) {
            self.join(&op.ranks, op.member)?;
        }
        let key = addresses.start;
        if self.mapped.insert(key) {
            self.call(&Command::Map(key, addresses.len()), Some(vram.export()?.0.as_fd()))?;
        }
        let extent = Extent { key, dtype: op.array.dtype, bytes: op.array.bytes() };
        self.call(&Command::Run(op.of(extent)), None).map(drop)
    }
}

impl Drop for NcclCollective {
    /// Has the thread abort its communicators.
    fn drop(&mut self) {
        self.thread.iter().for_each(|thread| thread.close());
    }
}
