//! Which step a metric is of. Scripts log a step's loss both before and after they call `step()`.

use std::collections::BTreeMap;

use shardkeep_pod::{MAX_METRIC_NAME_BYTES, MAX_METRICS};

#[derive(Default)]
pub(crate) struct Logged {
    /// The steps that the job had taken when this trainer started.
    start: u64,
    /// Those that it has now, committed or not.
    taken: u64,
    /// Whether the trainer has run backward since the last.
    pub has_gradients: bool,
    last_steps: BTreeMap<String, u64>,
}

impl Logged {
    pub fn new(step: u64) -> Self {
        Self { start: step, taken: step, ..Self::default() }
    }

    pub fn stepped(&mut self, step: u64) {
        (self.taken, self.has_gradients) = (step, false);
    }

    /// That of a value which is logged now: the last step, unless that has a value or the next has begun.
    /// `None` past the limits, which the client enforces with an error.
    pub fn step_of(&mut self, name: &str) -> Option<u64> {
        let last = self.last_steps.get(name).copied();
        if name.len() > MAX_METRIC_NAME_BYTES || last.is_none() && self.last_steps.len() >= MAX_METRICS {
            return None;
        }
        let step = self.taken + u64::from(self.has_gradients || last.unwrap_or(self.start) >= self.taken);
        self.last_steps.insert(name.to_owned(), step);
        // A script that only evaluates never takes a step.
        Some(if self.taken == 0 && !self.has_gradients { 0 } else { step })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_of_its_own_step_wherever_the_iteration_logs_it() {
        let mut logged = Logged::new(6);
        for step in 7..=12 {
            assert_eq!(logged.step_of("after forward"), Some(step));
            logged.has_gradients = true;
            assert!(step % 3 > 0 || logged.step_of("seldom, after backward") == Some(step));
            logged.stepped(step);
            assert_eq!(logged.step_of("after the step"), Some(step));
            assert!(step % 3 > 0 || logged.step_of("seldom, after the step") == Some(step));
        }
    }
}
