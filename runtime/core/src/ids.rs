//! What things are numbered by.

/// A trainer's number in the job.
pub type Rank = usize;
/// A rank's number in its group.
pub type Member = usize;
/// A tensor's number, in order of registration.
pub type TensorId = usize;
/// A chunk's number, in order of packing.
pub type ChunkId = usize;
/// A slab's number, in order of allocation.
pub type SlabId = usize;
/// A History table's number, in order of creation.
pub type TableId = usize;
/// An optimizer's number, which the trainer picks.
pub type OptimizerId = usize;
