//! What a sidecar's threads share: the pod's [`State`], and the clock and connections around it.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant, UNIX_EPOCH};
use std::{io, thread};

use shardkeep_core::{Config, Rank};
use shardkeep_pod::Failure;
use shardkeep_protocol::{Connection, Recorder};

use crate::checkpoint::share::Stores;
use crate::group::Group;
use crate::mailbox::{Input, Mailbox};
use crate::state::State;
use crate::state::stop::Cause;

/// A link breaks whenever its other end ends the attempt. This is the time for that pod to say why.
const TIME_FOR_A_CAUSE: Duration = Duration::from_secs(2);

/// How long a pod that must stop waits for the others to join it in a checkpoint.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Pod {
    pub config: Config,
    pub ranks: Range<Rank>,
    pub stores: Stores,
    /// The steps between checkpoints, or zero.
    pub save_period: AtomicU64,
    /// One for each local rank.
    recorders: Vec<Recorder>,
    /// When it started, by both clocks, so that its time since 1970 never jumps.
    started: (Instant, Duration),
    state: Mutex<State>,
    changed: Condvar,
    handles: Mutex<Handles>,
}

/// A thread that holds these must not lock the state.
#[derive(Default)]
pub(crate) struct Handles {
    pub launcher: Option<Arc<Connection>>,
    pub group: Option<Arc<Group>>,
    /// One for each local rank, during an attempt.
    pub mailboxes: Vec<Mailbox>,
}

impl Pod {
    pub fn new(config: Config, index: usize, ranks_per_pod: usize) -> Arc<Self> {
        Arc::new(Self {
            config,
            ranks: index * ranks_per_pod..(index + 1) * ranks_per_pod,
            stores: Stores::default(),
            save_period: AtomicU64::new(0),
            recorders: (0..ranks_per_pod).map(|_| Recorder::default()).collect(),
            started: (Instant::now(), UNIX_EPOCH.elapsed().unwrap_or_default()),
            state: State::new(index).into(),
            changed: Condvar::new(),
            handles: Mutex::default(),
        })
    }

    pub fn index(&self) -> usize {
        self.ranks.start / self.ranks.len()
    }

    /// That of one of the pod's ranks.
    pub fn recorder(&self, rank: Rank) -> &Recorder {
        &self.recorders[rank - self.ranks.start]
    }

    /// The number of pods in the job.
    pub fn count(&self) -> usize {
        self.config.grid.world_size() / self.ranks.len()
    }

    /// Runs `body` on a thread. If that cannot start, the job fails rather than wait for it.
    pub fn spawn(self: &Arc<Self>, name: &'static str, body: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let (pod, builder) = (self.clone(), thread::Builder::new().name(name.into()));
        self.check_started(name, builder.spawn(move || pod.guard(name, || body(&pod))));
    }

    /// The same, for one that borrows.
    pub fn spawn_in<'scope>(
        &'scope self,
        scope: &'scope thread::Scope<'scope, '_>,
        name: &'static str,
        body: impl FnOnce() + Send + 'scope,
    ) {
        let builder = thread::Builder::new().name(name.into());
        self.check_started(name, builder.spawn_scoped(scope, move || self.guard(name, body)));
    }

    /// For reading, and for changes that nothing waits for and that send nothing.
    pub fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.now = self.started.1 + self.started.0.elapsed();
        state
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let result = change(&mut state);
        for message in state.outbox.drain(..) {
            // If the launcher is gone, the thread that listens to it says so.
            _ = self.handles().launcher.as_ref().map(|launcher| launcher.send(&message));
        }
        self.changed.notify_all();
        result
    }

    /// Says whether `is_ready` came to hold within `timeout`.
    pub fn wait(&self, timeout: Duration, is_ready: impl Fn(&State) -> bool) -> bool {
        let waited = self.changed.wait_timeout_while(self.state(), timeout, |state| !is_ready(state));
        is_ready(&waited.unwrap_or_else(PoisonError::into_inner).0)
    }

    pub fn handles(&self) -> MutexGuard<'_, Handles> {
        self.handles.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn group(&self) -> Option<Arc<Group>> {
        self.handles().group.clone()
    }

    /// The way to the engine of one of this pod's ranks, during an attempt.
    pub fn engine(&self, rank: Rank) -> Option<mpsc::Sender<Input>> {
        self.handles().mailboxes.get(rank - self.ranks.start).map(|mailbox| mailbox.engine.clone())
    }

    /// Keeps that of the first rank, and tells the user of what `auto` has come to.
    pub fn record_plan(&self, rank: Rank, plan: Option<String>) {
        let Some(plan) = plan.filter(|_| rank == self.ranks.start) else { return };
        let is_news = self.state().status.progress.plan.replace(plan.clone()).as_ref() != Some(&plan);
        if is_news && (self.config.chunk_bytes.is_none() || self.config.cache_bytes.is_none()) {
            self.say(format!("memory is tuned for you, with sizes in bytes: the job takes {plan}"));
        }
    }

    pub fn set_waiting(&self, rank: Rank, why: Option<String>) {
        let state = &mut *self.state();
        state.status.set_waiting(rank, why, state.now);
    }

    pub fn say(&self, text: String) {
        tracing::info!("{text}");
        self.change(|state| state.say(text));
    }

    pub fn end_attempt(&self, cause: Cause) {
        self.change(|state| state.end_attempt(cause));
    }

    /// For a failure that is most likely the effect of another.
    pub fn end_attempt_unless_explained(&self, message: String) {
        if !self.wait(TIME_FOR_A_CAUSE, State::is_over) {
            self.end_attempt(Cause::Crashed(Failure::runtime(message)));
        }
    }

    /// Fails the job everywhere, at once. Its state is not to be trusted, so no checkpoint is written.
    pub fn fail(&self, failure: Failure) {
        // Peers hear first: once the launcher knows, this pod may be gone at any moment.
        if let Some(group) = self.group() {
            group.announce_failure(&failure);
        }
        self.end(failure);
    }

    /// Stops the pod, after a checkpoint if there is something to save and the other pods can join in.
    pub fn leave(&self, interruption: Failure) {
        let has_to_save = self.change(|state| state.interrupt(interruption.clone()));
        while has_to_save && !self.wait(LEAVE_TIMEOUT, State::has_ended) && self.goes_on_saving() {}
        self.end(interruption);
    }

    /// Between a write that has failed and the hand-over, the pods decide once more.
    fn goes_on_saving(&self) -> bool {
        let is_due = |state: &State| state.is_saving() || state.record.has_store_failed;
        is_due(&self.state()) && self.wait(LEAVE_TIMEOUT, |state| state.is_saving() || state.has_ended())
    }

    /// Ends this pod's part in the job, unless that has ended already.
    pub fn end(&self, failure: Failure) {
        self.change(|state| state.end(Some(failure)));
        if let Some(group) = self.handles().group.take() {
            group.close();
        }
    }

    fn guard(&self, name: &str, body: impl FnOnce()) {
        if catch_unwind(AssertUnwindSafe(body)).is_err() {
            self.fail(Failure::runtime(format!("the {name} thread crashed; this is a bug in shardkeep")));
        }
    }

    fn check_started<T>(&self, name: &str, started: io::Result<T>) {
        if let Err(error) = started {
            self.fail(Failure::runtime(format!("cannot start the {name} thread: {error}")));
        }
    }
}
