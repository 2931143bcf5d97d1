//! What a sidecar has the NCCL thread of a trainer do. Each [`Command`] gets one [`Reply`].

use std::ops::Range;

use serde::{Deserialize, Serialize};
use shardkeep_core::{CollectiveOp, Dtype, Rank};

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
    /// Maps so many bytes of the GPU under this key. Their file descriptor follows.
    Map(usize, usize),
    /// Runs a collective, and replies when it has ended.
    Run(CollectiveOp<Extent>),
}

/// Elements in memory that has been mapped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// The memory.
    pub key: usize,
    /// Their type.
    pub dtype: Dtype,
    /// Which bytes of it.
    pub bytes: Range<usize>,
}

/// An id or nothing; or why it failed, after which every communicator is aborted.
pub type Reply = Result<Vec<u8>, String>;
