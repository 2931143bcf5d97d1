//! Every decision, as a pure function of the job, its pods and the time.
//!
//! What cannot be taken back is written to the status first, and acted on once it has been read back: which pods
//! there should be, each new generation, and the end. So neither a lagging cache nor a restart of the operator can
//! undo them, or make a pod twice.

mod actions;
mod blame;
mod ending;
mod eviction;
pub mod logs;
mod members;
mod observed;
pub mod reason;
mod status;
mod timers;

pub use actions::{Action, actions, groups_to_end, look_again};
pub use observed::{Observed, recorded};
pub use status::{Reports, announcements, status};
