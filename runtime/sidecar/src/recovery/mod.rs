//! Takes the pod from one attempt to the next, until the job ends.
//!
//! ```text
//! roster ─▶ group ─▶ reports ─▶ decision ─┬─▶ repair or load, train ─▶ a stop ────┐
//!    ▲                  ▲                 └─▶ repair, write a checkpoint ─▶ end   │
//!    └── a pod is lost ─┴─────────────────────────────────────────────────────────┘
//! ```
//!
//! Whatever goes wrong, all links and managers are thrown away, and only each rank's retained state is carried
//! over. So a crashed trainer, a lost pod and a suspension are one mechanism.

mod rescue;
mod restore;
pub(crate) mod roster;
mod round;
pub(crate) mod source;
pub(crate) mod supervisor;
