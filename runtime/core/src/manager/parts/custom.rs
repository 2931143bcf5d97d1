//! The state and the drafts of custom optimizers.

use std::collections::{BTreeMap, BTreeSet};

use crate::update::custom::Blob;
use crate::{ChunkId, Combine, Member, OptimizerId, TensorId};

#[derive(Debug, Default)]
pub struct Custom {
    pub blobs: BTreeMap<(OptimizerId, TensorId), Blob>,
    pub drafts: BTreeMap<(OptimizerId, TensorId), Blob>,
    /// What copies the drafts of weights into their places, and what then casts them.
    pub copies: Vec<Combine>,
    pub casts: Vec<Combine>,
    /// The chunks that those change.
    pub changed: BTreeSet<ChunkId>,
    /// Whether trainers are computing a step.
    pub is_stepping: bool,
    /// Every rank of the slice counts alike.
    pub next_number: usize,
    /// The size of each buffer that this rank has counted, by number.
    pub allocated: BTreeMap<usize, usize>,
}

impl Custom {
    pub fn take_number(&mut self) -> usize {
        self.next_number += 1;
        self.next_number - 1
    }

    /// The member that will keep the least.
    pub fn emptiest(&self, members: usize) -> Member {
        let mut loads = vec![0usize; members];
        let staying = self.blobs.iter().filter(|(key, _)| !self.drafts.contains_key(key));
        for (_, blob) in staying.chain(&self.drafts) {
            loads[blob.member] = loads[blob.member].saturating_add(blob.bytes);
        }
        (0..members).min_by_key(|&member| loads[member]).unwrap_or(0)
    }

    pub fn install(&mut self) {
        self.blobs.append(&mut self.drafts);
        self.blobs.retain(|_, blob| blob.bytes > 0);
        self.drop_drafts();
    }

    pub fn drop_drafts(&mut self) {
        self.drafts.clear();
        self.copies.clear();
        self.casts.clear();
        self.changed.clear();
        self.is_stepping = false;
    }
}
