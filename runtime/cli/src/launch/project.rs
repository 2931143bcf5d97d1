//! Unpacks the folder that `shardkeep submit` has sent, and starts the trainers in it.

use std::env;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;

use flate2::read::GzDecoder;
use serde::{Deserialize, Serialize};
use shardkeep_pod::{Failure, reason};

/// The variable of the trainer's container that holds a [`Delivery`], as JSON.
pub const VARIABLE: &str = "SHARDKEEP_PROJECT";

/// The pod's volume of the Secrets that hold the project.
pub const PARTS_VOLUME: &str = "shardkeep-project-parts";

/// Holds the id of what has been unpacked, so that a new pod does not undo what the job has changed.
const MARKER: &str = ".shardkeep-project";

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
        delivery.unpack().map_err(|error| {
            let fix = "see that the pod's user may write to that volume, as with securityContext.fsGroup";
            failed(format!("cannot unpack the project into {}: {error}; {fix}", delivery.into.display()))
        })?;
        env::set_current_dir(&delivery.start)
            .map_err(|error| failed(format!("cannot start in {}: {error}", delivery.start.display())))?;
        Ok(Some(delivery))
    }

    fn unpack(&self) -> io::Result<()> {
        fs::create_dir_all(&self.into)?;
        let mut marker = File::options().read(true).append(true).create(true).open(self.into.join(MARKER))?;
        // Pods may share the volume. On one with no locks they write the same bytes.
        _ = marker.lock();
        if io::read_to_string(&marker)? != self.id {
            let mut packed = Vec::new();
            self.parts.iter().try_for_each(|part| File::open(part)?.read_to_end(&mut packed).map(drop))?;
            let mut archive = tar::Archive::new(GzDecoder::new(&packed[..]));
            // Otherwise Python would take the bytecode of an earlier submission for current.
            archive.set_preserve_mtime(false);
            archive.unpack(&self.into)?;
            marker.set_len(0)?;
            marker.write_all(self.id.as_bytes())?;
        }
        Ok(())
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
