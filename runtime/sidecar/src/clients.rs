//! Listens to the launcher and the trainers. Whatever one of them sends can end its own connection only.

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use shardkeep_core::{Event, Rank};
use shardkeep_device::cuda;
use shardkeep_pod::{Failure, reason};
use shardkeep_protocol::server::serve_each;
use shardkeep_protocol::{Connection, FromLauncher, Hello, Identity, ToLauncher, ToTrainer};

use crate::mailbox::Input;
use crate::pod::Pod;
use crate::state::State;
use crate::state::stop::Cause;

const MAX_CONNECTIONS: usize = 1024;

pub(crate) fn serve(listener: &UnixListener, pod: Arc<Pod>) -> ! {
    serve_each(|| listener.accept(), MAX_CONNECTIONS, move |(stream, _)| converse(stream, &pod))
}

pub(crate) fn converse(stream: UnixStream, pod: &Arc<Pod>) {
    let result = Connection::accept(stream).and_then(|(connection, hello)| {
        let connection = Arc::new(connection);
        let result = match hello {
            Hello::Nccl(local_rank) => {
                return rank(pod, local_rank).map(|_| nccl_thread(connection, pod, local_rank));
            }
            Hello::Launcher => launcher(&connection, pod),
            Hello::Trainer(local_rank) => {
                rank(pod, local_rank).and_then(|rank| trainer(&connection, pod, rank))
            }
            Hello::Visitor(local_rank) => rank(pod, local_rank).and_then(|rank| {
                connection.send(&Identity {
                    rank,
                    grid: pod.config.grid.clone(),
                    precision: pod.config.precision,
                    gpu: pod.config.has_gpu.then(|| cuda::uuid(local_rank)).transpose()?,
                })
            }),
        };
        connection.close();
        result
    });
    if let Err(error) = result
        && error.kind() == io::ErrorKind::InvalidData
    {
        tracing::warn!("closed a connection: {error}");
    }
}

fn rank(pod: &Pod, local_rank: usize) -> io::Result<Rank> {
    let unknown =
        || io::Error::new(io::ErrorKind::InvalidData, format!("this pod has no local rank {local_rank}"));
    pod.ranks.clone().nth(local_rank).ok_or_else(unknown)
}

fn trainer(connection: &Arc<Connection>, pod: &Pod, rank: Rank) -> io::Result<()> {
    let engine = pod.engine(rank);
    let deliver = |input| engine.as_ref().is_some_and(|engine| engine.send(input).is_ok());
    // Between attempts a trainer is about to be killed, and an error of its own would only mislead.
    let failure = pod.state().outcome().and_then(|outcome| outcome.failure.clone());
    if let Some(failure) = failure.filter(|_| engine.is_none()) {
        return connection.send(&ToTrainer::Failed(failure));
    }
    deliver(Input::Attach(connection.clone()));
    loop {
        match connection.receive() {
            Ok(message) => deliver(Input::Trainer(connection.clone(), message)),
            Err(error) => {
                deliver(Input::Detach(connection.clone()));
                return Err(error);
            }
        };
    }
}

/// The rank's queue takes it over, unless it has no GPU.
fn nccl_thread(connection: Arc<Connection>, pod: &Pod, local_rank: usize) {
    if let Some(mailbox) = pod.handles().mailboxes.get_mut(local_rank)
        && mailbox.queue.send(connection.clone()).is_ok()
    {
        mailbox.nccl_threads.push(connection);
    }
}

fn launcher(connection: &Arc<Connection>, pod: &Arc<Pod>) -> io::Result<()> {
    pod.change(|state| {
        if !state.add_launcher() {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "this pod already has a launcher"));
        }
        pod.handles().launcher = Some(connection.clone());
        Ok(())
    })?;
    let listen = || loop {
        match connection.receive()? {
            FromLauncher::Finished(local_rank) => {
                if let Some(engine) = pod.engine(rank(pod, local_rank)?) {
                    _ = engine.send(Input::Event(Event::Exited));
                }
            }
            FromLauncher::Crashed(failure) => pod.change(|state| state.trainer_crashed(failure)),
            FromLauncher::Failed(failure) => pod.end_attempt(Cause::Failed(failure)),
            FromLauncher::Ping => pod.change(|state| state.outbox.push(ToLauncher::Pong)),
            FromLauncher::Idle => pod.change(State::trainers_stopped),
            FromLauncher::Leave(interruption) => pod.spawn("leave", |pod| pod.leave(interruption)),
        }
    };
    let result: io::Result<()> = listen();
    let message = format!(
        "the launcher of rank {} is gone: it was killed. If its container ran out of memory, raise the \
         trainer's resources.limits.memory",
        pod.ranks.start
    );
    pod.change(|state| {
        pod.handles().launcher = None;
        state.lose_launcher(Failure::new(reason::TRAINER_FAILED, message));
    });
    result
}
