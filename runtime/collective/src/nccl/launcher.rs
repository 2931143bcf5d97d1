//! The trainer's NCCL thread. It takes no lock of Python or PyTorch, and polls rather than block in NCCL.
//!
//! It queues everything on one stream, so all ranks run their calls in one order, whatever the communicator.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use shardkeep_core::{Buffer, CollectiveOp, Dtype, Extent, Launch, Pattern, Rank, Region};
use shardkeep_device::cuda::{Cuda, Importer, Memory};
use shardkeep_device::{Array, Device, Rights};
use shardkeep_protocol::Connection;
use shardkeep_protocol::nccl::{Command, Output, Reply};

use super::library::{self, Communicator};
use super::streams::Streams;

/// A wait sleeps between polls for a sixteenth of the time that it has taken, within these bounds.
const POLL_INTERVALS: (Duration, Duration) = (Duration::from_micros(20), Duration::from_micros(200));

/// How often calls that are under way are checked while the sidecar has no command.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);

/// Aborting a call lets the script's kernels run on weights that never arrived. So the trainer is first given
/// this long to be killed, as it is when an attempt ends.
const ABORT_DELAY: Duration = Duration::from_secs(20);

/// The first waits for the other members and makes NCCL's connections. The best of the rest counts.
const PROBE_ROUNDS: usize = 3;

struct Launcher<'a> {
    communicators: BTreeMap<Vec<Rank>, Communicator>,
    mapped: BTreeMap<Buffer, Arc<Memory>>,
    importer: Importer,
    gpu: &'a Cuda,
    streams: &'a Streams,
    sidecar: &'a Connection,
    deadline: Duration,
    /// Whether the stream may have work.
    is_busy: bool,
}

/// Carries out a sidecar's commands until it hangs up or one fails, and then aborts every communicator.
pub fn serve(sidecar: &Connection, gpu: &Cuda, streams: &Streams, deadline: Duration) {
    let (communicators, mapped, importer) = (BTreeMap::new(), BTreeMap::new(), Importer::new(gpu.context()));
    let mut launcher =
        Launcher { communicators, mapped, importer, gpu, streams, sidecar, deadline, is_busy: false };
    if let Err(error) = launcher.serve() {
        // The sidecar may be gone.
        _ = sidecar.send(&Reply::Err(error.to_string()));
    }
    if launcher.is_busy && !launcher.communicators.is_empty() && !launcher.is_drained().unwrap_or(false) {
        thread::sleep(ABORT_DELAY.min(deadline));
    }
    // Aborting one waits for the whole GPU, and so for the calls of the others.
    thread::scope(|scope| {
        for communicator in mem::take(&mut launcher.communicators).into_values() {
            _ = thread::Builder::new()
                .spawn_scoped(scope, || gpu.context().bind().map(|()| drop(communicator)));
        }
    });
    // The kernels behind the calls must end too, before their memory goes.
    _ = gpu.finish();
    sidecar.close();
}

impl Launcher<'_> {
    fn serve(&mut self) -> io::Result<()> {
        self.gpu.context().bind()?;
        loop {
            let since = Instant::now();
            while self.is_busy && !self.sidecar.is_readable(IDLE_INTERVAL)? {
                self.is_busy = !self.is_drained()?;
                self.check_deadline(since)?;
            }
            let output = self.obey(self.sidecar.receive()?)?;
            self.sidecar.send(&Reply::Ok(output))?;
        }
    }

    fn obey(&mut self, command: Command) -> io::Result<Output> {
        let mut output = Output::default();
        match command {
            Command::Mint => output.id = library::mint()?,
            Command::Join { ranks, member, id } => {
                let communicator = Communicator::join(&id, ranks.len(), member)?;
                self.wait_until(|| communicator.is_ready())?;
                self.communicators.insert(ranks, communicator);
            }
            Command::Probe { ranks, member, bytes } => {
                output.measured.push(self.probe(ranks, member, bytes)?)
            }
            Command::Map(buffer, export) => {
                let memory = self.importer.open(self.sidecar.receive_fd()?, export)?;
                self.mapped.insert(buffer, Arc::new(Memory::Gpu(memory)));
            }
            Command::Unmap(buffers) => {
                self.drain()?;
                self.mapped.retain(|buffer, _| !buffers.contains(buffer));
            }
            Command::Launch(launches) => {
                for launch in &launches {
                    output.measured.extend(self.launch(launch)?);
                }
            }
        }
        Ok(output)
    }

    /// Returns what it has measured.
    fn launch(&mut self, launch: &Launch) -> io::Result<Vec<f64>> {
        let extents =
            Vec::from_iter(launch.operands().into_iter().filter_map(|(region, _)| Extent::of(region)));
        let stream = self.gpu.stream();
        self.streams.before_launch(stream, &extents)?;
        self.is_busy = true;
        match launch {
            Launch::Join(..) => {}
            Launch::Combine(combine) => {
                self.gpu.combine(
                    &self.array(&combine.target)?,
                    &self.array(&combine.source)?,
                    combine.keep,
                )?;
            }
            Launch::Scale(region, factor) => self.gpu.scale(&self.array(region)?, *factor)?,
            Launch::Collective(op) => {
                self.call(&op.ranks, |nccl| nccl.launch(op, &self.array(&op.array)?, stream))?
            }
            Launch::SendReceive(ranks, exchange) => {
                let peer = |rank, region| {
                    let index = ranks.iter().position(|&other| other == rank);
                    Ok((index.ok_or_else(|| io::Error::other("no such member"))?, self.array(region)?))
                };
                let sends = exchange.sends.iter().map(|send| peer(send.to, &send.source));
                let receives = exchange.receives.iter().map(|receive| peer(receive.from, &receive.target));
                let (sends, receives) =
                    (sends.collect::<io::Result<_>>()?, receives.collect::<io::Result<_>>()?);
                self.call(ranks, |nccl| nccl.send_and_receive(sends, receives, stream))?;
            }
            Launch::Measure(regions) => {
                // Its own wait could not be ended if a peer died.
                self.drain()?;
                let arrays =
                    regions.iter().map(|region| self.array(region)).collect::<io::Result<Vec<_>>>()?;
                return self.gpu.squared_norms(&arrays);
            }
            Launch::Drain(_) => return self.drain().map(|()| Vec::new()),
        }
        self.streams.after_launch(stream, &extents).map(|()| Vec::new())
    }

    fn probe(&mut self, ranks: Vec<Rank>, member: usize, bytes: usize) -> io::Result<f64> {
        let (dtype, others) = (Dtype::Fp32, ranks.len().saturating_sub(1));
        let part = (bytes / dtype.bytes()).div_ceil(others + 1);
        let region = Region { buffer: Buffer::Scratch, dtype, range: 0..part * ranks.len() };
        // Freeing private memory would wait for the whole GPU. After an error it stays until the calls are aborted.
        self.mapped.insert(
            region.buffer,
            Arc::new(self.gpu.allocate_mappable(region.bytes().len(), Rights::Write)?),
        );
        let op = CollectiveOp {
            pattern: Pattern::Gather,
            ranks: ranks.into(),
            member,
            owner: None,
            array: region,
        };
        let mut best = Duration::MAX;
        for _ in 0..PROBE_ROUNDS {
            let start = Instant::now();
            self.call(&op.ranks, |nccl| nccl.launch(&op, &self.array(&op.array)?, self.gpu.stream()))?;
            self.drain()?;
            best = best.min(start.elapsed());
        }
        self.mapped.remove(&op.array.buffer);
        Ok((others * part * dtype.bytes()) as f64 / best.as_secs_f64())
    }

    fn array(&self, Region { buffer, dtype, range }: &Region) -> io::Result<Array<Memory>> {
        let memory =
            self.mapped.get(buffer).ok_or_else(|| io::Error::other(format!("{buffer:?} is not mapped")))?;
        Ok(Array { memory: memory.clone(), dtype: *dtype, range: range.clone() })
    }

    /// A call may not be in the stream until its communicator is ready again.
    fn call(&self, ranks: &[Rank], call: impl FnOnce(&Communicator) -> io::Result<()>) -> io::Result<()> {
        let communicator =
            self.communicators.get(ranks).ok_or_else(|| io::Error::other("no such communicator"))?;
        call(communicator)?;
        self.wait_until(|| communicator.is_ready())
    }

    fn drain(&mut self) -> io::Result<()> {
        self.wait_until(|| self.is_drained())?;
        self.is_busy = false;
        Ok(())
    }

    /// A call that fails leaves the stream too, so the communicators are asked last.
    fn is_drained(&self) -> io::Result<bool> {
        let is_done = self.gpu.is_done()?;
        self.communicators.values().try_fold(is_done, |is_done, nccl| Ok(nccl.is_ready()? && is_done))
    }

    fn wait_until(&self, is_done: impl Fn() -> io::Result<bool>) -> io::Result<()> {
        let start = Instant::now();
        while !is_done()? {
            if self.sidecar.is_readable((start.elapsed() / 16).clamp(POLL_INTERVALS.0, POLL_INTERVALS.1))? {
                return Err(io::Error::other("the sidecar has given up"));
            }
            self.check_deadline(start)?;
        }
        Ok(())
    }

    fn check_deadline(&self, start: Instant) -> io::Result<()> {
        if start.elapsed() <= self.deadline {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "a call has not ended after {:?}; check the network between the pods with NCCL_DEBUG=INFO and, if the \
             script has NCCL calls of its own, unset CUDA_LAUNCH_BLOCKING, CUDA_DEVICE_MAX_CONNECTIONS, \
             CUDA_MODULE_LOADING and NCCL_LAUNCH_ORDER_IMPLICIT",
            self.deadline
        )))
    }
}
