//! Puts a job's progress in words, with its speed and the time that is left.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use shardkeep_pod::{MILLION, Progress};

/// The speed is the mean over about this long.
const WINDOW: Duration = Duration::from_secs(60);

/// Such as `step 3, loss=2.5`.
pub fn describe(progress: &Progress) -> String {
    let mut parts = vec![format!("step {}", progress.step)];
    if progress.skipped_steps > 0 {
        parts.push(format!("{} skipped", progress.skipped_steps));
    }
    parts.extend(progress.metrics.iter().map(|(name, value)| format!("{name}={value}")));
    parts.join(", ")
}

#[derive(Default)]
pub struct Meter {
    latest: Progress,
    /// When each step was first seen, and how much of the loop was done then.
    samples: VecDeque<(Instant, u64, Option<u32>)>,
}

impl Meter {
    pub fn note(&mut self, progress: Progress, now: Instant) {
        let Progress { step, millionths_done, restarts, .. } = progress;
        if step < self.latest.step
            || millionths_done < self.latest.millionths_done
            || restarts != self.latest.restarts
        {
            self.samples.clear();
        }
        if step > self.latest.step {
            self.samples.push_back((now, step, millionths_done));
        }
        while self.samples.len() > 2 && self.samples.front().is_some_and(|(at, ..)| now > *at + WINDOW) {
            self.samples.pop_front();
        }
        self.latest = progress;
    }

    /// `None` while there is nothing to tell.
    pub fn line(&self, with_speed: bool) -> Option<String> {
        let Progress { step, metrics, waiting, .. } = &self.latest;
        let line = describe(&self.latest);
        match waiting {
            Some(waiting) => Some(format!("{line}; {waiting}")),
            None if *step == 0 && metrics.is_empty() => None,
            None => Some(line + &self.speed().filter(|_| with_speed).unwrap_or_default()),
        }
    }

    fn speed(&self) -> Option<String> {
        let ((start, first, before), (end, last, done)) = (*self.samples.front()?, *self.samples.back()?);
        let seconds = Some((end - start).as_secs_f64()).filter(|&seconds| seconds > 0.0)?;
        let speed = match (last - first) as f64 / seconds {
            rate if rate < 1.0 => format!(", {:.1} s/step", 1.0 / rate),
            rate => format!(", {rate:.1} steps/s"),
        };
        let Some((before, done)) = before.zip(done).filter(|(before, done)| done > before) else {
            return Some(speed);
        };
        let left =
            (f64::from(MILLION.saturating_sub(done)) / f64::from(done - before) * seconds).round() as u64;
        Some(format!("{speed}, {}:{:02}:{:02} left", left / 3600, left / 60 % 60, left % 60))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_speed_and_the_time_left_come_from_the_steps_seen_since_the_last_restart() {
        let (mut meter, start) = (Meter::default(), Instant::now());
        assert_eq!(meter.line(true), None);
        let mut after = |seconds, step: u32, restarts| {
            let millionths_done = Some(step * 100);
            let progress = Progress { step: step.into(), millionths_done, restarts, ..Progress::default() };
            meter.note(progress, start + Duration::from_secs(seconds));
            meter.line(true).unwrap()
        };
        assert_eq!(after(30, 10, 0), "step 10");
        assert_eq!(after(40, 30, 0), "step 30, 2.0 steps/s, 1:23:05 left");
        assert_eq!(after(90, 31, 1), "step 31");
        assert_eq!(after(94, 32, 1), "step 32, 4.0 s/step, 11:04:32 left");
    }
}
