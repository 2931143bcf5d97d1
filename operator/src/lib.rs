//! The operator: it turns a `TrainingJob` into pods, and what the pods report into the job's status.
//!
//! ```text
//! shell: watches ──▶ policy: job + pods + time ──▶ actions, status ──▶ shell: API calls
//!                    objects: job ──▶ Pod, Service, Secret, ConfigMap
//! ```
//!
//! Only `shell` and `inject` do IO or read a clock.

mod inject;
mod names;
mod objects;
mod policy;
mod shell;
#[cfg(test)]
#[path = "../tests/unit/mod.rs"]
mod tests;
mod view;

pub use inject::inject;
pub use shell::{Options, run};
