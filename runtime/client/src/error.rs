//! How a call of the client fails.

use std::io;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The job has failed, or the call makes no sense.
    #[error("{0}")]
    Failed(String),
    /// The driver or the system refused something.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The [`Waiter`] gave up.
    #[error(transparent)]
    Interrupted(Interruption),
}

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// Whatever ends a wait early, such as Ctrl-C.
pub type Interruption = Box<dyn std::error::Error + Send + Sync>;

/// Makes one attempt, which blocks for a moment and says whether the wait is over. If it is not, this may end it.
pub type Waiter = fn(&mut (dyn FnMut() -> bool + Send)) -> std::result::Result<(), Interruption>;

/// The error for an answer of the wrong kind.
pub fn unexpected(message: &impl std::fmt::Debug) -> Error {
    Error::Failed(format!("the sidecar answered out of turn with {message:?}; this is a bug in shardkeep"))
}
