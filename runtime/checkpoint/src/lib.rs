//! Checkpoints: their format, and reading and writing them on a volume or S3.
//!
//! ```text
//! URI/step-00000100-JOB-STAMP/
//!     state-00000.safetensors   each rank's pieces of the arrays, named ARRAY@START
//!     loop-00000.safetensors    each trainer's loop state
//!     manifest.json             written last: the files' checksums, and where each piece is
//! ```
//!
//! A checkpoint exists once its manifest does, and never changes. Nothing in it is code.

mod export;
pub mod folder;
pub mod header;
mod manifest;
mod name;
mod read;
mod store;
pub mod weights;
mod write;

pub use manifest::{File, Manifest, Share, Slice};
pub use name::Name;
pub use read::Checkpoint;
pub use store::Store;
pub use write::Upload;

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
}

/// The result of reading or writing.
pub type Result<T> = std::result::Result<T, Error>;
