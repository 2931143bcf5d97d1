//! Where ranks write their shares of a checkpoint, and what they tell the publisher.

use std::sync::{Arc, Mutex, PoisonError, mpsc};

use serde::{Deserialize, Serialize};
use shardkeep_checkpoint::{Health, Name, Result, Share, Store};
use shardkeep_core::{Rank, Serial};

/// What, with the step, names an attempt's checkpoints.
#[derive(Default)]
pub(crate) struct Target {
    pub job: String,
    pub stamp: u64,
}

/// How one rank's share of a checkpoint has fared.
#[derive(Serialize, Deserialize)]
pub(crate) struct Written {
    pub uri: String,
    pub name: Name,
    pub serial: Serial,
    pub rank: Rank,
    pub share: Result<Share>,
}

pub(crate) enum ToPublisher {
    Add(Box<Written>),
    /// Asks where the last checkpoint went, and of which commit it is.
    Ask(mpsc::Sender<Option<(String, Serial)>>),
    /// Commits are about to be numbered afresh.
    Forget,
}

/// The store that was last asked for, with its connections.
#[derive(Default)]
pub(crate) struct Stores {
    last: Mutex<Option<(String, Store)>>,
    health: Arc<Health>,
}

impl Stores {
    pub fn open(&self, uri: &str) -> Result<Store> {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        let known = last.take().filter(|(known, _)| known == uri);
        let store = known.map_or_else(|| Store::watched(uri, self.health.clone()), |(_, store)| Ok(store))?;
        Ok(last.insert((uri.to_owned(), store)).1.clone())
    }

    /// What to tell the user, if it is down.
    pub fn outage(&self) -> Option<String> {
        self.health.outage()
    }
}
