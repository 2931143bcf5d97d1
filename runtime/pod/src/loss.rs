//! What a lost pod costs its job, on a cluster and under `shardkeep run` alike.

use crate::{Failure, reason};

/// What has become of a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loss {
    /// For people.
    pub what: String,
    /// If the pod broke down, the reason to fail with. Only such losses use the restart budget.
    pub fault: Option<&'static str>,
}

impl Loss {
    /// That of a pod whose launcher has ended with this failure.
    pub fn of(pod: impl std::fmt::Display, end: &Failure) -> Self {
        match end.reason.as_str() {
            reason::INTERRUPTED => Self { what: format!("pod {pod} was told to stop"), fault: None },
            _ => Self {
                what: format!("pod {pod} ended: {}", end.message),
                fault: Some(reason::RUNTIME_FAILED),
            },
        }
    }
}

/// Counts the pods that have broken down since their job last got further. A sidecar cannot: it may be one of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Breakdowns {
    /// The highest step at which one has.
    pub step: u64,
    /// How many have since that step was reached.
    pub count: u32,
}

impl Breakdowns {
    /// Counts a loss at `step`, and fails the job if it is one too many.
    pub fn charge(
        &mut self,
        Loss { what, fault }: &Loss,
        step: u64,
        max_restarts: u32,
    ) -> Result<(), Failure> {
        let Some(reason) = fault else { return Ok(()) };
        self.count = if step > self.step { 1 } else { self.count.saturating_add(1) };
        self.step = self.step.max(step);
        match self.count > max_restarts {
            true => {
                Err(Failure::new(reason, format!("recovery.maxRestarts is used up at step {step}: {what}")))
            }
            false => Ok(()),
        }
    }
}
