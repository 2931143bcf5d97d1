//! Decides, from what every pod reports after an attempt, whether the trainers start again. Every pod decides alike.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardkeep_core::Rank;
use shardkeep_pod::{Failure, Past, Policy, Progress, reason};

use super::stop::{Cause, Stop};

/// What a pod remembers of the job's attempts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// The last attempt's number, which is also about when it began.
    pub stamp: u64,
    /// Its step is the highest that the job has reached.
    pub past: Past,
    /// Whether trainers have run since restarts were last counted.
    pub owes_restart: bool,
    /// How many peer copies fit, once more have turned out not to.
    pub most_copies: Option<u32>,
    /// Whether the last round could not write the checkpoint of the pods that leave.
    pub has_store_failed: bool,
    /// The crashes since the job last got further: at which step, how many, and the first one's last line.
    crashes: Option<(u64, u32, String)>,
    /// Why the trainers were stopped, until they start again.
    why: Option<String>,
    /// How the job ends, once that is decided.
    ending: Option<Result<(), Failure>>,
    /// The stamp at which that was decided.
    ending_since: u64,
}

/// What one pod reports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Report {
    pub stop: Option<Stop>,
    pub is_leaving: bool,
    pub record: Record,
    /// The policy and the time, which only the first pod reports.
    pub coordinator: Option<(Policy, Duration)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    /// With the cause, if it is a restart.
    Train(Option<String>),
    /// All three write a checkpoint first.
    End(Result<(), Failure>),
    Suspend,
    LetPodsLeave,
    /// Another round, once the trainers have been stopped.
    Again,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Decision {
    pub next: Next,
    pub policy: Policy,
    /// What every pod now remembers.
    pub record: Record,
}

impl Decision {
    /// The policy's peer copies, as far as they fit.
    pub fn copies(&self) -> u32 {
        self.policy.peer_copies.min(self.record.most_copies.unwrap_or(u32::MAX))
    }

    /// For how long a job that is ending goes on trying to write its last checkpoint.
    pub fn time_left(&self) -> Duration {
        let seconds = self.policy.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.retry_seconds);
        let spent = self.record.stamp.saturating_sub(self.record.ending_since);
        Duration::from_secs(seconds.into()).saturating_sub(Duration::from_millis(spent))
    }

    /// Whether the pods that leave give their state to those that stay, because no checkpoint will have it.
    pub fn hands_over(&self, reports: &[Report]) -> bool {
        self.next == Next::LetPodsLeave
            && self.policy.checkpoint.is_none()
            && !reports.iter().all(|report| report.is_leaving)
    }

    /// Whether the job may start from nothing, now that neither memory nor a checkpoint has the part of `lost`.
    /// If that loses steps, it says so.
    pub fn start_afresh(&self, lost: Option<Rank>) -> Result<Option<String>, Failure> {
        let Past { step, checkpoint: written, .. } = &self.record.past;
        let whose = lost.map_or("the job's state".into(), |rank| format!("the state of rank {rank}"));
        let gone = format!("{whose} at step {step} is gone, and");
        let why = match (&self.policy.checkpoint, written) {
            _ if lost.is_none() && *step == 0 => return Ok(None),
            (Some(_), None) => {
                return Ok(Some(format!("{gone} there is no checkpoint yet, so the job starts over")));
            }
            (Some(checkpoint), Some(name)) => format!("{} no longer has {name}", checkpoint.uri),
            (None, _) => {
                "there is no copy; set recovery.peerCopies or checkpoint to outlive a lost pod".into()
            }
        };
        Err(Failure::new(reason::STATE_LOST, format!("{gone} {why}")))
    }

    /// Some of the state is gone, so a job that has finished must train again for its last checkpoint.
    pub fn lose_state(&mut self) {
        if self.next == Next::End(Ok(())) && self.policy.checkpoint.is_some() {
            let why = "a pod was lost before the last checkpoint was written";
            (self.next, self.record.ending, self.record.why) = (Next::Again, None, Some(why.into()));
        }
    }
}

pub(crate) fn decide(reports: &[Report]) -> Decision {
    let (mut policy, now) = reports.first().and_then(|report| report.coordinator.clone()).unwrap_or_default();
    let records = || reports.iter().map(|report| &report.record);
    let mut record = records().max_by_key(|record| record.stamp).cloned().unwrap_or_default();
    let restarts_so_far = record.past.restarts;
    record.stamp = record.next_stamp(now);
    record.past.step = records().map(|record| record.past.step).max().unwrap_or(0);
    record.past.checkpoint =
        record.past.checkpoint.or_else(|| records().find_map(|other| other.past.checkpoint.clone()));

    let stops = reports.iter().filter_map(|report| report.stop.as_ref());
    let is_leaving = reports.iter().any(|report| report.is_leaving);
    let why = match stops.max_by_key(|stop| stop.priority()).map(|stop| stop.cause.clone()) {
        Some(Cause::Finished) => record.end(Ok(())),
        Some(Cause::Failed(failure)) => record.end(Err(failure)),
        Some(Cause::Crashed(failure) | Cause::Hung(failure)) if !is_leaving => {
            record.crash(failure, policy.max_restarts)
        }
        Some(Cause::Changed(why)) => Some(why),
        _ => None,
    };
    record.why = record.why.or(why);
    let next = match record.ending.clone() {
        Some(ending) => Next::End(ending),
        None if is_leaving => Next::LetPodsLeave,
        None if policy.suspends => Next::Suspend,
        None => {
            let counts =
                records().map(|record| record.past.restarts.saturating_add(record.owes_restart.into()));
            (record.past.restarts, record.owes_restart) = (counts.max().unwrap_or(0), false);
            let is_restart = record.past.restarts > restarts_so_far;
            Next::Train(Some(record.why.take().unwrap_or("a pod was replaced".into())).filter(|_| is_restart))
        }
    };
    // They then leave as those of a job with no store do.
    if std::mem::take(&mut record.has_store_failed) && next == Next::LetPodsLeave {
        policy.checkpoint = None;
    }
    Decision { next, policy, record }
}

impl Record {
    pub fn next_stamp(&self, now: Duration) -> u64 {
        (now.as_millis() as u64).max(self.stamp.saturating_add(1))
    }

    pub fn is_ending(&self) -> bool {
        self.ending.is_some()
    }

    /// Takes in what the roster says of pods that are gone, and how far this one has come.
    pub fn learn(&mut self, past: &Past, own: &Progress) {
        self.past.step = self.past.step.max(past.step).max(own.step);
        self.past.checkpoint =
            self.past.checkpoint.take().or(past.checkpoint.clone()).or(own.checkpoint.clone());
        if past.restarts > self.past.restarts.saturating_add(self.owes_restart.into()) {
            (self.past.restarts, self.owes_restart) = (past.restarts, false);
        }
    }

    fn end(&mut self, ending: Result<(), Failure>) -> Option<String> {
        if self.ending.is_none() {
            (self.ending, self.ending_since) = (Some(ending), self.stamp);
        }
        None
    }

    /// Uses the budget, which only a step beyond all earlier ones refills. Returns the failure in a line.
    fn crash(&mut self, mut failure: Failure, max_restarts: u32) -> Option<String> {
        let (step, line) = (self.past.step, one_line(&failure.message));
        let earlier = self.crashes.take().filter(|(at, ..)| *at == step);
        let (count, first) =
            earlier.map_or((1, line.clone()), |(_, count, first)| (count.saturating_add(1), first));
        if count > max_restarts {
            if count > 1 {
                let first = if first == line { String::new() } else { format!(" The first time, {first}") };
                failure.message += &format!(
                    "\nThat is {count} failures at step {step}, and recovery.maxRestarts is {max_restarts}.{first}"
                );
            }
            return self.end(Err(failure));
        }
        self.crashes = Some((step, count, first));
        Some(line)
    }
}

/// The first line says who failed, and the last usually why.
fn one_line(message: &str) -> String {
    let mut lines = message.lines().map(|line| &line[..line.floor_char_boundary(200)]);
    [lines.next(), lines.next_back()].into_iter().flatten().collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crash(message: &str, at: u64) -> Option<Stop> {
        Some(Stop {
            cause: Cause::Crashed(Failure::new("TrainerFailed", message)),
            at: Duration::from_secs(at),
        })
    }

    /// Two pods whose trainers ran until `step`.
    fn reports(record: &Record, step: u64, stops: [Option<Stop>; 2]) -> [Report; 2] {
        let record =
            Record { past: Past { step, ..record.past.clone() }, owes_restart: true, ..record.clone() };
        let coordinator = Some((Policy { max_restarts: 2, ..Policy::default() }, Duration::ZERO));
        stops.map(|stop| Report {
            stop,
            record: record.clone(),
            coordinator: coordinator.clone(),
            ..Report::default()
        })
    }

    #[test]
    fn crashes_at_one_step_use_up_the_budget_and_progress_refills_it() {
        let mut record = Record::default();
        for step in [3, 3, 4, 4] {
            let decision = decide(&reports(&record, step, [crash("echo", 9), crash("cause", 8)]));
            assert_eq!(decision.next, Next::Train(Some("cause".into())));
            record = decision.record;
        }
        let decision = decide(&reports(&record, 4, [crash("another", 0), None]));
        let Next::End(Err(failure)) = decision.next else { panic!("{decision:?}") };
        assert_eq!(
            failure.message,
            "another\nThat is 3 failures at step 4, and recovery.maxRestarts is 2. The first time, cause"
        );
        assert_eq!(decision.record.past.restarts, 4);
    }

    #[test]
    fn a_crash_that_a_lost_or_leaving_pod_explains_is_free() {
        let (mut record, lost) =
            (Record::default(), Stop { cause: Cause::Changed("lost".into()), at: Duration::from_secs(9) });
        for _ in 0..5 {
            let mut leaving = reports(&record, 3, [crash("echo", 0), None]);
            leaving[1].is_leaving = true;
            let left = decide(&leaving);
            let replaced = decide(&reports(&left.record, 3, [crash("echo", 0), Some(lost.clone())]));
            assert_eq!((left.next, replaced.next), (Next::LetPodsLeave, Next::Train(Some("lost".into()))));
            record = replaced.record;
        }
    }

    #[test]
    fn a_job_starts_over_only_if_it_has_a_store_and_has_never_had_a_checkpoint() {
        let mut decision = decide(&reports(&Record::default(), 3, [None, None]));
        assert!(decision.start_afresh(Some(1)).unwrap_err().message.contains("there is no copy"));
        decision.policy.checkpoint = Some(Default::default());
        assert!(decision.start_afresh(Some(1)).unwrap().unwrap().ends_with("starts over"));
        decision.record.past.checkpoint = Some("step-2".into());
        assert!(decision.start_afresh(None).unwrap_err().message.ends_with("no longer has step-2"));
    }

    #[test]
    fn an_ending_stands_when_a_new_pod_knows_nothing_of_it() {
        let finished = decide(&reports(
            &Record::default(),
            3,
            [Some(Stop { cause: Cause::Finished, at: Duration::ZERO }), None],
        ));
        let old = Report { record: finished.record, ..Report::default() };
        let mut ended = decide(&[Report::default(), old]);
        assert_eq!(ended.next, Next::End(Ok(())));
        ended.policy.checkpoint = Some(Default::default());
        ended.lose_state();
        let why = "a pod was lost before the last checkpoint was written";
        assert_eq!(decide(&reports(&ended.record, 3, [None, None])).next, Next::Train(Some(why.into())));
    }
}
