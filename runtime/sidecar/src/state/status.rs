//! What a pod shows of itself in its status and its metrics.

use std::collections::BTreeMap;
use std::time::Duration;

use shardkeep_core::{Rank, Stats};
use shardkeep_pod::{MAX_METRICS, MILLION, Progress};

/// A shorter wait is not worth a user's attention.
const NOTABLE_WAIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Status {
    pub progress: Progress,
    pub stats: BTreeMap<Rank, Stats>,
    pub can_hand_over: BTreeMap<Rank, bool>,
    pub last_step: Option<Duration>,
    pub step_time: Option<Duration>,
    pub last_saved: Option<Duration>,
    /// What holds the job up. It is shown at once, in place of any wait.
    pub alert: Option<String>,
    /// What each pod last said of a store that is down. It is the cause of any wait.
    pub outages: BTreeMap<usize, Option<String>>,
    waiting: BTreeMap<Rank, (Duration, String)>,
    /// The metrics of steps that have yet to commit, by step and name.
    pub early_metrics: BTreeMap<(u64, String), f64>,
}

impl Status {
    pub fn progress(&self, now: Duration) -> Progress {
        let notable = self.waiting.values().find(|(since, _)| now >= *since + NOTABLE_WAIT);
        let outage = self.outages.values().flatten().next();
        Progress {
            state_bytes: self.stats.values().map(|stats| stats.state_bytes).sum(),
            host_bytes: self.stats.values().map(|stats| stats.host_bytes).sum(),
            can_hand_over: self.can_hand_over.values().copied().min(),
            waiting: self.alert.as_ref().or(outage).or(notable.map(|(_, why)| why)).cloned(),
            ..self.progress.clone()
        }
    }

    /// Says what `rank` is waiting for. A new reason continues the wait; `None` ends it.
    pub fn set_waiting(&mut self, rank: Rank, why: Option<String>, now: Duration) {
        let since = self.waiting.remove(&rank).map_or(now, |(since, _)| since);
        self.waiting.extend(why.map(|why| (rank, (since, why))));
    }

    /// The value is shown once `step` has committed.
    pub fn log(&mut self, step: u64, name: &str, value: f64) {
        self.early_metrics.insert((step, name.to_owned()), value);
        self.show_metrics(self.progress.step);
    }

    /// Shows what has been logged for the steps up to this one.
    pub fn show_metrics(&mut self, last_step: u64) {
        let known = &mut self.progress.metrics;
        for ((_, name), value) in self.early_metrics.extract_if(.., |(step, _), _| *step <= last_step) {
            if known.len() < MAX_METRICS || known.contains_key(&name) {
                known.insert(name, format_metric(value));
            }
        }
    }

    pub fn set_done(&mut self, share: f64) {
        self.progress.millionths_done = Some((share.clamp(0.0, 1.0) * f64::from(MILLION)).round() as u32);
    }
}

/// Six significant digits, and whole numbers in full, in a form that any language parses.
fn format_metric(value: f64) -> String {
    if value.fract() == 0.0 && value.abs() < 1e15 {
        return value.to_string();
    }
    format!("{:?}", format!("{value:.5e}").parse().unwrap_or(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metrics_stay_short() {
        let values = [3.141_592_9, 123_456_789.0, 5e-5, 1.234_567_89e300, f64::NAN, f64::NEG_INFINITY];
        assert_eq!(values.map(format_metric), ["3.14159", "123456789", "5e-5", "1.23457e300", "NaN", "-inf"]);
    }
}
