//! The models of the job.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use crate::order::Deletions;
use crate::{Choice, ChunkId, Manifest, SavedModel};

/// The models that the job has, in order of registration.
#[derive(Debug, Default)]
pub struct Models {
    pub manifests: Vec<Arc<Manifest>>,
    /// The sizes of each.
    pub choices: Vec<Choice>,
    /// The chunks of each.
    pub chunks: Vec<Range<ChunkId>>,
    pub deleted: Deletions,
    /// Those that this rank's trainer has let go of, and that are not deleted yet.
    pub unused: Deletions,
    /// Deleted ones that still have their buffers.
    pub to_free: Vec<usize>,
    /// How many of them the trainer has registered.
    pub attached: usize,
    /// Those of a checkpoint that it has yet to register.
    pub unloaded: VecDeque<SavedModel>,
}
