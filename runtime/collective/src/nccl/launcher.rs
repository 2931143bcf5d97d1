//! The trainer's NCCL thread. It takes no lock of Python or PyTorch, and polls rather than block in NCCL.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{io, thread};

use shardkeep_core::{CollectiveOp, Rank};
use shardkeep_device::cuda::{Context, Stream, Vram};
use shardkeep_protocol::Connection;
use shardkeep_protocol::nccl::{Command, Extent, Reply};

use super::library::{self, Communicator};

/// A collective takes milliseconds. One that has taken longer than this is waiting for a peer, and can be slept on.
const SPIN_TIME: Duration = Duration::from_millis(5);
const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// Fields are dropped in order, and aborting a communicator ends the kernels that use the others.
struct Launcher<'a> {
    communicators: BTreeMap<Vec<Rank>, Communicator>,
    mapped: BTreeMap<usize, Vram>,
    stream: Stream,
    context: Context,
    sidecar: &'a Connection,
    deadline: Duration,
}

/// Carries out a sidecar's commands until it hangs up or one fails, and then aborts every communicator.
pub fn serve(sidecar: &Connection, context: Context, deadline: Duration) {
    let mut launcher = Stream::new(context).map(|stream| Launcher {
        communicators: BTreeMap::new(),
        mapped: BTreeMap::new(),
        stream,
        context,
        sidecar,
        deadline,
    });
    while let Ok(command) = sidecar.receive() {
        let reply: Reply = match &mut launcher {
            Ok(launcher) => launcher.obey(command).map_err(|error| error.to_string()),
            Err(error) => Err(error.to_string()),
        };
        if sidecar.send(&reply).is_err() || reply.is_err() {
            break;
        }
    }
    sidecar.close();
}

impl Launcher<'_> {
    fn obey(&mut self, command: Command) -> io::Result<Vec<u8>> {
        self.context.bind()?;
        match command {
            Command::Mint => return library::mint(),
            Command::Join { ranks, member, id } => {
                let communicator = Communicator::join(&id, ranks.len(), member)?;
                self.wait_until(|| communicator.is_ready())?;
                self.communicators.insert(ranks, communicator);
            }
            Command::Map(key, bytes) => {
                self.mapped.insert(key, Vram::open(self.context, self.sidecar.receive_fd()?, bytes)?);
            }
            Command::Run(op) => self.run(&op)?,
        }
        Ok(Vec::new())
    }

    fn run(&self, op: &CollectiveOp<Extent>) -> io::Result<()> {
        let found = self.communicators.get(&op.ranks).zip(self.mapped.get(&op.array.key));
        let (communicator, memory) =
            found.ok_or_else(|| io::Error::other("no such communicator or memory"))?;
        communicator.launch(op, memory, &self.stream)?;
        // Until the communicator is ready the kernel may not be in the stream, which would look done.
        self.wait_until(|| Ok(communicator.is_ready()? && self.stream.is_done()?))
    }

    fn wait_until(&self, is_done: impl Fn() -> io::Result<bool>) -> io::Result<()> {
        let start = Instant::now();
        while !is_done()? {
            if start.elapsed() < SPIN_TIME {
                thread::yield_now();
            } else if self.sidecar.is_readable(POLL_INTERVAL)? {
                return Err(io::Error::other("the sidecar has given up"));
            } else if start.elapsed() > self.deadline {
                return Err(io::Error::other(format!(
                    "a call has not ended after {:?}; check the network between the pods with NCCL_DEBUG=INFO",
                    self.deadline
                )));
            }
        }
        Ok(())
    }
}
