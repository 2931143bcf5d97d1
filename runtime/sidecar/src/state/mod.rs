//! A pod's life, as a state machine with no IO and no clock.
//!
//! ```text
//!    ┌──────────── a stop ─────────────────────────┐
//!    ▼                                             │
//! Joining ─ a decision ─┬─▶ Restoring ─▶ Training ─┘        any phase ─ a fatal error ─▶ Ended
//!    ▲                  └─▶ Saving ─┬─▶ Ended
//!    └──── the job goes on ─────────┘
//! ```
//!
//! Its inputs are its methods, and its outputs are the phase and the messages for the launcher.

pub(crate) mod decision;
mod pace;
mod status;
pub(crate) mod stop;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use shardkeep_checkpoint::{Error, Name};
use shardkeep_core::{Clock, Config, Dtype, Offload};
use shardkeep_pod::{Failure, Outcome, Policy, Progress, Roster, reason};
use shardkeep_protocol::ToLauncher;

use self::decision::{Decision, Next, Record, Report};
use self::pace::Pace;
use self::status::Status;
use self::stop::{Cause, Stop};

#[derive(Debug, Default, PartialEq)]
pub(crate) enum Phase {
    /// The pod waits for its roster, an idle launcher and the other pods' reports.
    #[default]
    Joining,
    /// It finds the state, and links its ranks.
    Restoring,
    Training {
        /// As the policy had it at the start.
        peer_copies: u32,
        pace: Pace,
    },
    /// It writes a checkpoint, with no trainers.
    Saving,
    Ended(Box<Outcome>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Launcher {
    #[default]
    Absent,
    Idle,
    /// It has been told to start trainers, and has not said that they are gone.
    Busy,
}

#[derive(Default)]
pub(crate) struct State {
    index: usize,
    /// The time since 1970, which the caller sets before each input.
    pub now: Duration,
    phase: Phase,
    launcher: Launcher,
    /// Why the attempt is over, until that has been reported.
    stop: Option<Stop>,
    /// Set once the pod has been told to stop.
    interruption: Option<Failure>,
    /// Whether there is a commit that no checkpoint is known to have.
    pub has_unsaved: bool,
    /// Whether the store was named while the job ran, and has yet to pass its test.
    pub is_store_new: bool,
    /// The checkpoints in which this pod has found damage as it loaded them.
    pub damaged: BTreeMap<Name, Error>,
    /// The newest that lists this pod.
    roster: Option<Arc<Roster>>,
    policy: Policy,
    pub record: Record,
    /// Whether a trainer has ever sharded a model, and made a History.
    pub has_model: bool,
    pub has_table: bool,
    /// The shares of checkpoints that this pod's ranks have been asked for in this attempt, and have under way.
    pub shares: (usize, usize),
    /// How many of this pod's ranks have all that they are to keep in this attempt.
    pub restored_ranks: usize,
    pub status: Status,
    /// For the caller to send, in order.
    pub outbox: Vec<ToLauncher>,
}

impl State {
    pub fn new(index: usize) -> Self {
        Self { index, ..Self::default() }
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        if let Phase::Ended(outcome) = &self.phase { Some(outcome) } else { None }
    }

    pub fn has_ended(&self) -> bool {
        self.outcome().is_some()
    }

    /// Whether the attempt is.
    pub fn is_over(&self) -> bool {
        self.stop.is_some() || self.has_ended()
    }

    pub fn is_leaving(&self) -> bool {
        self.interruption.is_some()
    }

    pub fn is_saving(&self) -> bool {
        self.phase == Phase::Saving || self.shares.1 > 0
    }

    pub fn stop(&self) -> Option<&Stop> {
        self.stop.as_ref()
    }

    /// What a trainer should raise, if the job has failed.
    pub fn failure(&self) -> Option<Failure> {
        match &self.stop {
            Some(Stop { cause: Cause::Failed(failure), .. }) => Some(failure.clone()),
            _ => self.outcome()?.failure.clone(),
        }
    }

    pub fn roster(&self) -> Option<&Arc<Roster>> {
        self.roster.as_ref()
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn checkpoint_uri(&self) -> Option<String> {
        self.policy.checkpoint.as_ref().map(|checkpoint| checkpoint.uri.clone())
    }

    pub fn progress(&self) -> Progress {
        let progress = self.status.progress(self.now);
        let has_store =
            self.policy.checkpoint.is_some() && !self.is_store_new && progress.checkpoint_error.is_none();
        Progress { can_hand_over: progress.can_hand_over.map(|has_room| has_room || has_store), ..progress }
    }

    pub fn set_roster(&mut self, roster: Roster) {
        (self.policy, self.roster) = (roster.policy.clone(), Some(roster.into()));
        self.tick();
    }

    /// False if the pod has a launcher already.
    pub fn add_launcher(&mut self) -> bool {
        let is_first = self.launcher == Launcher::Absent;
        if is_first {
            self.launcher = Launcher::Idle;
            self.outbox.extend(self.outcome().cloned().map(ToLauncher::End));
        }
        is_first
    }

    pub fn trainers_stopped(&mut self) {
        self.launcher = Launcher::Idle;
    }

    /// One that is late, as from a trainer that has raised the job's failure, must not end a last checkpoint.
    pub fn trainer_crashed(&mut self, failure: Failure) {
        if matches!(self.phase, Phase::Training { .. }) {
            self.end_attempt(Cause::Crashed(failure));
        }
    }

    /// Every trainer has exited with success, which is none if the job's settings were never used.
    pub fn trainers_finished(&mut self, config: &Config) {
        self.status.show_metrics(u64::MAX);
        let setting = match () {
            _ if self.has_model => return self.end_attempt(Cause::Finished),
            _ if config.precision != Dtype::Fp32 => "precision",
            _ if config.offload != Offload::Nothing && !self.has_table => "offload",
            _ if self.policy.checkpoint.is_some() => "checkpoint",
            _ => return self.end_attempt(Cause::Finished),
        };
        let message = format!(
            "the job sets {setting}, but its command ended without calling shardkeep.shard(), so that had no \
             effect. Call shard(), or use shardkeep.transformers.Trainer; if the script does, see its log for \
             why it ended"
        );
        self.end_attempt(Cause::Failed(Failure::new(reason::NEVER_SHARDED, message)));
    }

    pub fn lose_launcher(&mut self, failure: Failure) {
        self.launcher = Launcher::Absent;
        self.end_attempt(Cause::Crashed(failure));
    }

    /// Tells the user, in the log of the first pod's trainers.
    pub fn say(&mut self, text: String) {
        if self.index == 0 {
            self.tell(ToLauncher::Say(text));
        }
    }

    /// The pod has been told to stop. Says whether it has something to save first.
    pub fn interrupt(&mut self, interruption: Failure) -> bool {
        self.interruption.get_or_insert(interruption);
        self.tick();
        let has_peers = self.roster.as_ref().is_some_and(|roster| roster.peers.len() > 1);
        self.has_unsaved && (self.policy.checkpoint.is_some() || has_peers)
    }

    pub fn end_attempt(&mut self, cause: Cause) {
        self.merge_stop(Stop { cause, at: self.now });
    }

    pub fn merge_stop(&mut self, stop: Stop) {
        if self.stop.as_ref().is_none_or(|known| stop.priority() > known.priority()) {
            self.stop = Some(stop);
        }
    }

    /// Ends this pod's part in the job, unless that has ended already.
    pub fn end(&mut self, failure: Option<Failure>) {
        let outcome = Outcome { progress: Progress { waiting: None, ..self.progress() }, failure };
        self.tell(ToLauncher::End(outcome.clone()));
        self.enter(Phase::Ended(outcome.into()));
    }

    /// No new trainer may meet an old one, so a job that may go on waits for its launcher.
    pub fn can_report(&self) -> bool {
        let is_ending = self.record.is_ending() || self.stop.as_ref().is_some_and(Stop::is_final);
        self.launcher == Launcher::Idle || self.is_leaving() || is_ending
    }

    /// If the report does not reach the others, its stop must be merged back.
    pub fn report(&mut self) -> Report {
        self.enter(Phase::Joining);
        if let Some(roster) = &self.roster {
            self.record.learn(&roster.past, &self.status.progress);
        }
        Report {
            stop: self.stop.take(),
            is_leaving: self.is_leaving(),
            record: self.record.clone(),
            coordinator: (self.index == 0).then(|| (self.policy.clone(), self.now)),
        }
    }

    pub fn adopt(&mut self, decision: &Decision) {
        self.record = decision.record.clone();
        match decision.next {
            Next::Train(_) => {
                self.status.alert = None;
                self.enter(Phase::Restoring);
            }
            Next::Again => self.stop_trainers(false),
            _ => self.enter(Phase::Saving),
        }
    }

    /// The state has been found, at so many steps taken and skipped: in memory, or else in a checkpoint or nowhere.
    pub fn restored(&mut self, generation: u64, (step, skipped_steps): (u64, u64), is_in_memory: bool) {
        let progress = &mut self.status.progress;
        (progress.generation, progress.step, progress.skipped_steps) = (generation, step, skipped_steps);
        self.has_unsaved = is_in_memory;
        self.status.show_metrics(step);
        self.status.early_metrics.clear();
    }

    /// A checkpoint has been written, or is being resumed from.
    pub fn note_checkpoint(&mut self, name: String) {
        (self.status.progress.checkpoint, self.status.last_saved) =
            (Some(name), (self.index == 0).then_some(self.now));
    }

    /// Says whether to start the trainers: the attempt may be over already.
    pub fn start_training(&mut self, peer_copies: u32) -> bool {
        if self.launcher != Launcher::Idle && !self.is_over() {
            self.end_attempt(Cause::Changed(format!("the launcher of pod {} was not ready", self.index)));
        }
        self.enter(Phase::Training { peer_copies, pace: Pace::new(self.now) });
        self.tick();
        if !self.is_over() {
            (self.launcher, self.record.owes_restart) = (Launcher::Busy, true);
        }
        !self.is_over()
    }

    pub fn note_progress(&mut self) {
        if let Phase::Training { pace, .. } = &mut self.phase {
            pace.advance(self.now);
        }
    }

    pub fn commit(&mut self, clock: Clock) {
        let Status { progress, last_step, step_time, .. } = &mut self.status;
        if clock.step > progress.step {
            *step_time = last_step.replace(self.now).map(|at| self.now.saturating_sub(at));
        }
        // The pod's ranks may be a commit apart.
        progress.step = progress.step.max(clock.step);
        progress.skipped_steps = progress.skipped_steps.max(clock.skipped_steps);
        self.status.show_metrics(self.status.progress.step);
        (self.has_unsaved, self.status.alert) = (true, None);
        if let Phase::Training { pace, .. } = &mut self.phase
            && pace.commit(self.now)
        {
            self.tell(ToLauncher::Trained(self.progress()));
        }
    }

    /// Ends an attempt in which nothing has failed, if it must end. The first pod watches the policy and the time.
    pub fn tick(&mut self) {
        if self.policy.is_paused {
            self.note_progress();
        }
        let Phase::Training { peer_copies, ref pace } = self.phase else { return };
        let idle = pace.idle(self.now).as_secs();
        if let Some(slowness) = pace.slowness(self.now).filter(|_| self.status.alert.is_none()) {
            self.say(slowness.clone());
            self.tell(ToLauncher::DumpStacks);
            self.status.alert = Some(slowness);
        }
        let changed = |why: &str| Cause::Changed(why.into());
        let cause = match self.policy.step_timeout_seconds.filter(|&seconds| idle >= seconds.into()) {
            _ if self.is_leaving() => changed(&format!("pod {} was told to stop", self.index)),
            _ if self.index > 0 || self.is_over() => return,
            _ if self.policy.suspends => changed("the job was about to be suspended or resized"),
            _ if self.policy.peer_copies != peer_copies => changed("recovery.peerCopies has changed"),
            Some(seconds) => Cause::Hung(Failure::new(
                reason::STEP_TIMEOUT,
                format!("no step was taken in {seconds} s; each rank's Python stack is in its log"),
            )),
            None => return,
        };
        self.end_attempt(cause);
    }

    /// The attempt is over. Unless the job is too, the trainers are killed.
    pub fn finish_training(&mut self) {
        if let Some(stop) = self.stop.as_ref().filter(|stop| !stop.is_final()) {
            self.stop_trainers(matches!(stop.cause, Cause::Hung(_)));
        }
        self.status.alert = None;
        self.enter(Phase::Joining);
    }

    /// An attempt that only wrote a checkpoint leaves nothing to report.
    pub fn forget_stop(&mut self) {
        self.stop = None;
    }

    /// `saved` says why no checkpoint has all that is in memory, if none has.
    pub fn finish_saving(&mut self, decision: &Decision, saved: Result<(), String>) {
        self.has_unsaved &= saved.is_err();
        let error = saved.as_ref().err().filter(|_| decision.policy.checkpoint.is_some());
        let step = self.status.progress.step;
        match (decision.next.clone(), error) {
            (Next::End(ending), None) => self.end(ending.err()),
            (Next::End(Err(mut failure)), Some(error))
                if decision.time_left().is_zero() || self.is_leaving() =>
            {
                failure.message += &format!("\nThe checkpoint of step {step} could not be written: {error}");
                self.end(Some(failure));
            }
            (Next::End(Ok(())), Some(error)) if decision.time_left().is_zero() => {
                let message = format!(
                    "every rank finished, but the checkpoint of step {step} could not be written within \
                     checkpoint.retrySeconds: {error}"
                );
                self.end(Some(Failure::new(reason::CHECKPOINT_FAILED, message)));
            }
            (Next::LetPodsLeave, Some(_)) => self.record.has_store_failed = true,
            (Next::End(_) | Next::LetPodsLeave, _) if self.is_leaving() => {
                self.end(self.interruption.clone())
            }
            (Next::End(ending), Some(error)) => {
                let how = ending
                    .map_or_else(|failure| format!("failed ({})", failure.reason), |()| "finished".into());
                let alert = format!(
                    "the job has {how}, but its checkpoint of step {step} cannot be written. Mend the store: it is \
                     tried again for up to {} min",
                    decision.time_left().as_secs().div_ceil(60)
                );
                if self.status.alert.replace(alert.clone()).is_none() {
                    self.say(format!("{alert}. The error is: {error}"));
                }
            }
            (Next::Suspend, _) if saved.is_ok() => {
                self.end(Some(Failure::new(reason::STOPPED, "the job's state is in its checkpoint")));
            }
            _ => {}
        }
        self.rejoin();
    }

    pub fn rejoin(&mut self) {
        self.enter(Phase::Joining);
    }

    fn stop_trainers(&mut self, dumps_stacks: bool) {
        if self.launcher == Launcher::Busy {
            self.tell(ToLauncher::Stop { dumps_stacks });
        }
    }

    fn tell(&mut self, message: ToLauncher) {
        if self.launcher != Launcher::Absent && !self.has_ended() {
            self.outbox.push(message);
        }
    }

    fn enter(&mut self, phase: Phase) {
        if !self.has_ended() {
            self.phase = phase;
        }
    }
}
