//! What a profile is made of.

use serde::{Deserialize, Serialize};

use crate::ChunkId;

/// What kind of thing a rank spends a span on. Spans of different lanes may overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Lane {
    /// The trainer is in a section, computing or waiting.
    #[serde(rename = "block")]
    Section,
    /// The trainer is blocked.
    Wait,
    /// A call of the user's to `torch.distributed`, until it is done.
    Distributed,
    /// The sidecar's queue exchanges with other ranks.
    Exchange,
    /// The sidecar's queue works alone.
    Kernel,
    /// A read or write of the offload file.
    Disk,
    /// A checkpoint is being written.
    Checkpoint,
}

/// Something that took a rank some time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    /// Its kind.
    pub lane: Lane,
    /// What it was.
    pub name: String,
    /// In nanoseconds since 1970, the only origin that machines share.
    pub start: u64,
    /// Likewise.
    pub end: u64,
    /// The chunk that was moved or waited for.
    pub chunk: Option<ChunkId>,
    /// The section that it is filed under, which only the trainer knows.
    #[serde(rename = "block")]
    pub section: Option<String>,
    /// What was moved between ranks.
    pub traffic: Option<Traffic>,
}

impl Span {
    /// One that has yet to be timed.
    pub fn new(lane: Lane, name: &str) -> Self {
        Self { lane, name: name.into(), start: 0, end: 0, chunk: None, section: None, traffic: None }
    }

    /// Its length. A clock that was set back makes it zero.
    pub fn nanoseconds(&self) -> u64 {
        self.end.saturating_sub(self.start)
    }
}

/// One rank's side of a collective or point-to-point call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// The shape of each tensor that it gives.
    pub inputs: Vec<Vec<usize>>,
    /// The shape of each tensor that it gets.
    pub outputs: Vec<Vec<usize>>,
    /// As PyTorch names it. A barrier has none.
    pub dtype: Option<String>,
    /// The size of the inputs or of the outputs, whichever is larger.
    pub bytes: u64,
    /// The number of ranks in its group.
    pub group_size: usize,
    /// Whether the trainer could go on meanwhile.
    #[serde(rename = "async")]
    pub is_async: bool,
}
