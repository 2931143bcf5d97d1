//! How long an attempt's trainers have gone without getting further.

use std::time::Duration;

/// What the step timeout adds for starting an interpreter and importing PyTorch.
const START_TIME: Duration = Duration::from_secs(30);

/// A step is slow once it has taken this long, and so many times as long as any before it.
const SLOW: (Duration, u32) = (Duration::from_secs(60), 3);

#[derive(Debug, PartialEq)]
pub(crate) struct Pace {
    last_progress: Duration,
    /// The longest wait for a commit, once there has been one.
    longest: Option<Duration>,
}

impl Pace {
    pub fn new(now: Duration) -> Self {
        Self { last_progress: now + START_TIME, longest: None }
    }

    pub fn advance(&mut self, now: Duration) {
        self.last_progress = now;
    }

    /// Says whether it is the first.
    pub fn commit(&mut self, now: Duration) -> bool {
        let longest = self.idle(now).max(self.longest.unwrap_or_default());
        self.advance(now);
        self.longest.replace(longest).is_none()
    }

    pub fn idle(&self, now: Duration) -> Duration {
        now.saturating_sub(self.last_progress)
    }

    /// What to tell the user, if the step is slow.
    pub fn slowness(&self, now: Duration) -> Option<String> {
        let longest = self.longest?;
        let limit = SLOW.0.max(longest * SLOW.1);
        (self.idle(now) >= limit).then(|| {
            format!(
                "no step has been taken for over {} s, and none took more than {:.1} s before; each rank's Python \
                 stack is in its log",
                limit.as_secs(),
                longest.as_secs_f64()
            )
        })
    }
}
