//! Unpacks the folder that `shardkeep submit` has sent, and starts the trainers in it.

use std::env;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use shardkeep_pod::{Failure, reason};

use super::unpack::unpack;
use crate::say;

/// The variable of the trainer's container that holds a [`Delivery`], as JSON.
pub const VARIABLE: &str = "SHARDKEEP_PROJECT";

/// The pod's volume of the Secrets that hold the project.
pub const PARTS_VOLUME: &str = "shardkeep-project-parts";

const NAMED_FILES: usize = 5;

#[derive(Serialize, Deserialize)]
pub struct Delivery {
    /// Differs between any two submissions.
    pub id: String,
    /// The pieces of a compressed tar file, in order.
    pub parts: Vec<PathBuf>,
    pub into: PathBuf,
    /// The trainers' working folder.
    pub start: PathBuf,
    pub is_read_only: bool,
}

impl Delivery {
    /// Does nothing in a job that was not submitted.
    pub fn receive() -> Result<Option<Self>, Failure> {
        let Ok(json) = env::var(VARIABLE) else { return Ok(None) };
        let failed = |why: String| Failure::new(reason::TRAINER_FAILED, why);
        let delivery: Self = serde_json::from_str(&json)
            .map_err(|error| failed(format!("{VARIABLE} is not as `shardkeep submit` sets it: {error}")))?;
        let into = delivery.into.display();
        let kept = unpack(&delivery.id, &delivery.parts, &delivery.into)
            .map_err(|error| failed(format!("cannot unpack the project into {into}: {error}")))?;
        if !kept.is_empty() {
            let names = Vec::from_iter(kept.iter().take(NAMED_FILES).map(|path| path.to_string_lossy()));
            let more = if kept.len() > NAMED_FILES { " and more" } else { "" };
            say(format_args!("kept the volume's own {}{more}, in place of what was sent", names.join(", ")));
        }
        env::set_current_dir(&delivery.start)
            .map_err(|error| failed(format!("cannot start in {}: {error}", delivery.start.display())))?;
        Ok(Some(delivery))
    }

    /// Names the cause if a trainer has failed for lack of a folder to write to.
    pub fn explain(&self, failure: &mut Failure) {
        if self.is_read_only && failure.message.contains("Read-only file system") {
            failure.reason = reason::READ_ONLY_FOLDER.to_owned();
            failure.message += "\nThe working folder is read-only, because files in it would vanish with the pod. \
                Submit with --volume CLAIM to keep them, or write scratch files to /tmp.";
        }
    }
}
