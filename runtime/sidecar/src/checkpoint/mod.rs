//! Writes checkpoints while training goes on.
//!
//! ```text
//! each rank: queue ─ segments ─▶ writer ─▶ its files ─ Written ─▶ the first pod's publisher ─▶ manifest, pruning
//! ```

mod downloads;
pub(crate) mod feed;
pub(crate) mod publisher;
pub(crate) mod saver;
pub(crate) mod share;
