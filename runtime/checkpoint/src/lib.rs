//! Checkpoints: their format, and reading and writing them on a volume or in a bucket.
//!
//! ```text
//! URI/step-00000100-JOB-STAMP/
//!     state-00000.safetensors   each rank's pieces of the arrays, named ARRAY@START
//!     loop-00000.safetensors    each trainer's loop state
//!     manifest.json             written last: the files' checksums, and where each piece is
//! ```
//!
//! A checkpoint exists once its manifest does, and never changes. Nothing in it is code.

mod cloud;
mod export;
pub mod folder;
pub mod header;
mod health;
mod manifest;
mod name;
mod objects;
mod read;
pub mod remote;
mod store;
pub mod weights;
mod write;
mod writer;

pub use cloud::is_bucket;
pub use health::Health;
pub use manifest::{File, Manifest, Share, Slice};
pub use name::Name;
pub use read::{Checkpoint, Wanted};
pub use store::Store;
pub use write::{Upload, write_loop_state};

/// Why a checkpoint cannot be read or written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum Error {
    /// It has no manifest.
    #[error("{0} was never finished: it has no manifest.json")]
    Unfinished(String),
    /// It is not as it was written.
    #[error("{0} is damaged: {1}")]
    Damaged(String, String),
    /// Nothing is known to be wrong with it, so an older one is no substitute.
    #[error("{0}")]
    Failed(String),
    /// The caller no longer wanted it.
    #[error("it was interrupted")]
    Cancelled,
}

/// The result of reading or writing.
pub type Result<T> = std::result::Result<T, Error>;
