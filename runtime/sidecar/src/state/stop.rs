//! Why an attempt ends, and which of several causes counts.

use std::cmp::Reverse;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardkeep_pod::Failure;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Cause {
    /// A pod or the policy has changed, which is no fault of the job.
    Changed(String),
    /// A trainer or a link has failed. Trying again may help.
    Crashed(Failure),
    /// No step was taken in time.
    Hung(Failure),
    /// Trying again cannot help.
    Failed(Failure),
    /// Every trainer has exited with success.
    Finished,
}

/// A cause, and when it came.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stop {
    pub cause: Cause,
    pub at: Duration,
}

impl Stop {
    pub fn is_final(&self) -> bool {
        matches!(self.cause, Cause::Failed(_) | Cause::Finished)
    }

    /// One trainer's death brings down the others' collectives, so of two crashes the first is the cause.
    pub fn priority(&self) -> (u8, Reverse<Duration>) {
        let kind = match self.cause {
            Cause::Crashed(_) | Cause::Hung(_) => 0,
            Cause::Changed(_) => 1,
            Cause::Failed(_) => 2,
            Cause::Finished => 3,
        };
        (kind, Reverse(self.at))
    }
}
