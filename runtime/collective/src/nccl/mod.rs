//! Kernels and collectives on GPUs. The sidecar orders them, and a thread of the trainer launches them.
//!
//! Two processes take turns on a GPU, so calls that the sidecar launched could not overlap the trainer's kernels.
//!
//! ```text
//! sidecar: NcclCollective ── Command ─▶ trainer: serve() ─▶ libnccl
//!               └ the id, and every exchange ─▶ HostCollective ─▶ other sidecars
//! ```

mod launcher;
mod library;
mod streams;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

pub use launcher::serve;
use shardkeep_core::{Buffer, Dtype, Exchange, Incoming, Launch, Outgoing, Rank};
use shardkeep_device::cuda::{Cuda, Memory};
use shardkeep_device::{Array, cpu};
use shardkeep_protocol::Connection;
use shardkeep_protocol::nccl::{Command, Output, Reply};
pub use streams::Streams;

use self::library::ID_BYTES;
use crate::{Collective, Error, HostCollective};

/// A trainer connects its thread before it makes any request.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// The thread has a shorter deadline of its own, but cannot keep it if the driver blocks.
const REPLY_TIMEOUT: Duration = Duration::from_secs(660);

/// Times each new communicator that spans pods, because NCCL falls back to TCP without a word.
pub struct Probe {
    /// Ranks are numbered pod by pod.
    pub ranks_per_pod: usize,
    /// How much to gather. It must be the same on every rank.
    pub bytes: usize,
    /// Gets the bytes a second that this rank has received.
    pub report: Box<dyn FnMut(f64) + Send>,
}

/// The [`Collective`] of the CUDA device.
pub struct NcclCollective {
    host: HostCollective,
    /// The trainer's thread, once it attaches.
    threads: mpsc::Receiver<Arc<Connection>>,
    thread: Option<Arc<Connection>>,
    joined: BTreeSet<Arc<[Rank]>>,
    probe: Option<Probe>,
    mapped: BTreeMap<Buffer, Weak<Memory>>,
}

impl NcclCollective {
    /// It uses the last of `threads` to arrive.
    pub fn new(host: HostCollective, threads: mpsc::Receiver<Arc<Connection>>) -> Self {
        Self { host, threads, thread: None, joined: BTreeSet::new(), probe: None, mapped: BTreeMap::new() }
    }

    /// The same, which also measures the bandwidth between pods.
    pub fn probing(mut self, probe: Probe) -> Self {
        self.probe = Some(probe);
        self
    }

    fn follow_trainer(&mut self) {
        let first = self.thread.is_none().then(|| self.threads.recv_timeout(CONNECT_TIMEOUT).ok()).flatten();
        for thread in first.into_iter().chain(self.threads.try_iter()) {
            if let Some(old) = self.thread.replace(thread) {
                old.close();
            }
            self.joined.clear();
            self.mapped.clear();
        }
    }

    fn call(&self, command: &Command, fd: Option<BorrowedFd<'_>>) -> Result<Output, Error> {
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

    /// The first member's trainer mints the id. The sidecars pass it down a binary tree, which takes few links.
    fn join(&mut self, ranks: &[Rank], member: usize) -> Result<(), Error> {
        let (dtype, memory) = (Dtype::Fp32, Arc::new(cpu::Memory::private(ID_BYTES)?));
        let id = Array { memory, dtype, range: 0..ID_BYTES / dtype.bytes() };
        if member == 0 {
            let minted = self.call(&Command::Mint, None)?.id;
            id.write()?.iter_mut().zip(minted).for_each(|(byte, minted)| *byte = minted);
        } else {
            let receive = Incoming { from: ranks[(member - 1) / 2], dtype, target: id.clone(), keep: 0.0 };
            self.exchange(&Exchange { sends: Vec::new(), receives: vec![receive] })?;
        }
        let sends = ranks.iter().skip(2 * member + 1).take(2).map(|&to| Outgoing { to, source: id.clone() });
        self.exchange(&Exchange { sends: sends.collect(), receives: Vec::new() })?;
        self.call(&Command::Join { ranks: ranks.to_vec(), member, id: id.read()?.to_vec() }, None)?;
        let spans_pods = |probe: &&Probe| {
            ranks.iter().any(|rank| rank / probe.ranks_per_pod != ranks[0] / probe.ranks_per_pod)
        };
        if let Some(&Probe { bytes, .. }) = self.probe.as_ref().filter(spans_pods) {
            let measured =
                self.call(&Command::Probe { ranks: ranks.to_vec(), member, bytes }, None)?.measured;
            self.probe.iter_mut().zip(measured).for_each(|(probe, speed)| (probe.report)(speed));
        }
        Ok(())
    }

    fn map(&mut self, buffer: Buffer, buffers: &BTreeMap<Buffer, Arc<Memory>>) -> Result<(), Error> {
        let Some((memory, Memory::Gpu(vram))) = buffers.get(&buffer).map(|memory| (memory, &**memory)) else {
            return Err(io::Error::other(format!("{buffer:?} is not on the GPU")).into());
        };
        if self.mapped.insert(buffer, Arc::downgrade(memory)).is_none() {
            let (fd, export) = vram.export()?;
            self.call(&Command::Map(buffer, export), Some(fd.as_fd()))?;
        }
        Ok(())
    }
}

impl Collective<Cuda> for NcclCollective {
    fn exchange(&mut self, exchange: &Exchange<Array<cpu::Memory>>) -> Result<(), Error> {
        self.host.exchange(exchange)
    }

    fn launch(
        &mut self,
        launches: Vec<Launch>,
        buffers: &BTreeMap<Buffer, Arc<Memory>>,
    ) -> Result<Vec<f64>, Error> {
        self.follow_trainer();
        let freed = self.mapped.extract_if(.., |_, memory| memory.strong_count() == 0);
        let freed = Vec::from_iter(freed.map(|(buffer, _)| buffer));
        if !freed.is_empty() {
            self.call(&Command::Unmap(freed), None)?;
        }
        let mut measured = Vec::new();
        // A join waits for all members, who may be waiting for the launches before it.
        for batch in launches.chunk_by(|_, next| !matches!(next, Launch::Join(..))) {
            if let Some(Launch::Join(ranks, member)) = batch.first()
                && self.joined.insert(ranks.clone())
            {
                self.join(ranks, *member)?;
            }
            batch
                .iter()
                .flat_map(Launch::operands)
                .try_for_each(|(region, _)| self.map(region.buffer, buffers))?;
            measured.extend(self.call(&Command::Launch(batch.into()), None)?.measured);
        }
        Ok(measured)
    }

    fn check(&mut self) -> Result<(), Error> {
        let thread =
            self.thread.as_ref().filter(|thread| thread.is_readable(Duration::ZERO).unwrap_or(false));
        match thread.map(|thread| thread.receive::<Reply>()) {
            Some(Ok(Err(why))) => Err(Error::Nccl(why)),
            // A trainer that is gone has left, or is reported by its launcher.
            _ => Ok(()),
        }
    }
}

impl Drop for NcclCollective {
    /// Has the thread abort its communicators.
    fn drop(&mut self) {
        self.thread.iter().for_each(|thread| thread.close());
    }
}
