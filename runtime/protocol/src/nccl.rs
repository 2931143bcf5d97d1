//! What a sidecar has the NCCL thread of a trainer do. Each [`Command`] gets one [`Reply`].

use serde::{Deserialize, Serialize};
use shardkeep_core::{Buffer, Launch, Rank};
use shardkeep_device::cuda::Export;

/// A command.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// Makes the id of a new communicator, and replies with it.
    Mint,
    /// Joins a communicator.
    Join {
        /// Its members.
        ranks: Vec<Rank>,
        /// This rank's index among them.
        member: usize,
        /// What its first member has minted.
        id: Vec<u8>,
    },
    /// Measures the bytes a second that this member receives in an all-gather of about so many bytes.
    Probe {
        /// The members of a communicator, all of whom must do the same.
        ranks: Vec<Rank>,
        /// This rank's index among them.
        member: usize,
        /// The size of the result.
        bytes: usize,
    },
    /// Maps a buffer of the GPU. Its file descriptor follows.
    Map(Buffer, Export),
    /// Lets go of buffers that the sidecar has freed.
    Unmap(Vec<Buffer>),
    /// Queues these on the GPU, and replies without waiting for it unless one of them does.
    Launch(Vec<Launch>),
}

/// What a command has given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Output {
    /// The id that was minted.
    pub id: Vec<u8>,
    /// What was measured.
    pub measured: Vec<f64>,
}

/// A failure is the thread's last message. It comes unasked if a call fails after it was queued.
pub type Reply = Result<Output, String>;
