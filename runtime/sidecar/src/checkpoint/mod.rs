//! Writes checkpoints while training goes on.
//!
//! ```text
//! each rank: queue ─ blocks ─▶ writer ─▶ its files ─ Written ─▶ the first pod's publisher ─▶ manifest, pruning
//! ```

mod feed;
mod publisher;
mod saver;

use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use shardkeep_checkpoint::{Name, Result, Share, Store};
use shardkeep_core::{Rank, Serial};

pub(crate) use self::publisher::{Errand, start as start_publisher};
pub(crate) use self::saver::Saver;

/// What, with the step, names an attempt's checkpoints.
#[derive(Default)]
pub(crate) struct Target {
    pub job: String,
    pub stamp: u64,
}

/// How one rank's share of a checkpoint has fared.
#[derive(Serialize, Deserialize)]
pub(crate) struct Written {
    uri: String,
    name: Name,
    serial: Serial,
    rank: Rank,
    share: Result<Share>,
}

/// The store that was last asked for, with its connections.
#[derive(Default)]
pub(crate) struct Stores(Mutex<Option<(String, Store)>>);

impl Stores {
    pub fn open(&self, uri: &str) -> Result<Store> {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = last.take().filter(|(known, _)| known == uri);
        let store = known.map_or_else(|| Store::open(uri), |(_, store)| Ok(store))?;
        Ok(last.insert((uri.to_owned(), store)).1.clone())
    }
}
