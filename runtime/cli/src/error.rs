//! What goes wrong in a command, and how the user is told.

use std::fmt::Display;
use std::io::{self, Write};

/// Why a command could not do its work. A job that fails is not an error of the command.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Input(String),
    #[error("{0}")]
    Cluster(String),
    #[error("cannot {0}: {1}")]
    Io(String, io::Error),
    #[error(transparent)]
    Checkpoint(#[from] shardkeep_checkpoint::Error),
}

impl Error {
    pub fn input(why: impl Display) -> Self {
        Self::Input(why.to_string())
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// For `map_err`: names the action that failed.
pub fn cannot<E: Into<io::Error>>(action: impl Display) -> impl FnOnce(E) -> Error {
    move |error| Error::Io(action.to_string(), error.into())
}

/// Tells the user, in one write. Unlike `eprintln!`, it survives a closed stderr.
pub fn say(message: impl Display) {
    _ = io::stderr().write_all(format!("shardkeep: {message}\n").as_bytes());
}
