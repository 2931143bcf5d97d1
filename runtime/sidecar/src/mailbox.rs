//! How other threads reach a rank during an attempt.

use std::sync::{Arc, mpsc};

use shardkeep_core::Event;
use shardkeep_pod::Failure;
use shardkeep_protocol::{Connection, FromTrainer};

/// What an engine is sent.
pub(crate) enum Input {
    Event(Event),
    /// A process wants to be this rank's trainer.
    Attach(Arc<Connection>),
    Trainer(Arc<Connection>, FromTrainer),
    /// Such a process has hung up, or sent something that is no message.
    Detach(Arc<Connection>),
    /// The attempt is over. Without a failure to raise, the trainer is left to be killed.
    End(Option<Failure>),
}

pub(crate) struct Mailbox {
    pub engine: mpsc::Sender<Input>,
    pub queue: mpsc::Sender<Arc<Connection>>,
    /// Those that have been handed to the queue.
    pub nccl_threads: Vec<Arc<Connection>>,
}
