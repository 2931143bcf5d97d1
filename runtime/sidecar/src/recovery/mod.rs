//! Takes the pod from one attempt to the next, until the job ends.
//!
//! ```text
//! roster ─▶ council ─▶ roll call ─▶ verdict ─┬─▶ repair or load, train ─▶ a setback ─┐
//!    ▲                    ▲                  └─▶ repair, write a checkpoint ─▶ end   │
//!    └── a pod is lost ───┴──────────────────────────────────────────────────────────┘
//! ```
//!
//! Whatever goes wrong, all links and managers are thrown away, and only each rank's retained state are carried over. So a
//! crashed trainer, a lost pod and a suspension are one mechanism.

mod council;
mod origin;
pub(crate) mod roster;
mod verdict;

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use shardkeep_collective::{Channel, LinkId, Lobby, Wanted};
use shardkeep_core::{Event, Field, Placement, Plan, Serial, Tier, neighbours};
use shardkeep_pod::{Failure, Policy, Roster, reason};
use shardkeep_protocol::{Assignment, ToLauncher};

pub(crate) use self::council::Council;
pub(crate) use self::origin::Source;
pub(crate) use self::verdict::{Cause, Setback};
use self::verdict::{Next, Record, RollCall, Verdict};
use crate::attempt::{Attempt, Backend, Seat};
use crate::checkpoint::{self, Errand, Target};
use crate::engine::Input;
use crate::pod::{Pod, State, runtime_failure};

/// How often a wait looks at the clock.
const TICK: Duration = Duration::from_millis(250);

/// How long a pod that must stop waits for the others to join it in a checkpoint.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(10);

/// Between tries to write the checkpoint without which a job cannot be suspended.
const RETRY_PAUSE: Duration = Duration::from_secs(5);

/// Why a council's work stops.
#[derive(Debug)]
pub(crate) enum Halt {
    /// It has lost a pod.
    Regroup,
    /// The job cannot go on.
    Fail(Failure),
}

pub(crate) struct Supervisor<'a, D: Backend> {
    pod: &'a Arc<Pod>,
    lobby: Lobby,
    seats: Vec<Seat<D>>,
    record: Record,
    publisher: mpsc::Sender<Errand>,
}

/// What a roll call has settled.
struct Sitting<'a> {
    council: &'a Council,
    roster: &'a Roster,
    policy: Policy,
    /// The policy's peer copies, as far as they fit.
    copies: u32,
    placement: Arc<Placement>,
}

impl<'a, D: Backend> Supervisor<'a, D> {
    pub fn new(pod: &'a Arc<Pod>, lobby: Lobby, seats: Vec<Seat<D>>) -> Self {
        Self { pod, lobby, seats, record: Record::default(), publisher: checkpoint::start_publisher(pod) }
    }

    pub fn run(mut self) {
        while self.pod.state().outcome.is_none() {
            if let Err(Halt::Fail(failure)) = self.hold_council() {
                self.pod.fail(failure);
            }
        }
    }

    fn hold_council(&mut self) -> Result<(), Halt> {
        self.wait("the roster has not arrived; it comes once every pod has an address", |state| {
            state.roster.is_some()
        });
        let roster = self.pod.state().roster.clone().ok_or(Halt::Regroup)?;
        let (local, channel) = (self.pod.index(), Channel::Council);
        let others = if local == 0 { 1..self.pod.count() } else { 0..1 };
        let wanted = others.map(|remote| (LinkId { local, remote, channel }, roster.peers[remote])).collect();
        let is_current =
            |state: &State| state.roster.as_ref().is_some_and(|new| new.generation == roster.generation);
        let links = self.connect(&roster, &wanted, is_current)?;
        let links = links.into_iter().map(|(id, stream)| (id.remote, stream)).collect();
        let council = Council::start(self.pod, roster.generation, links, self.publisher.clone())
            .map_err(cannot_connect)?;
        let mut held = self.pod.change(|state| {
            state.council = Some(council.clone());
            if is_current(state) { Ok(()) } else { Err(Halt::Regroup) }
        });
        while held.is_ok() && !council.is_closed() && self.pod.state().outcome.is_none() {
            held = self.hold_attempt(&council, &roster);
        }
        if !matches!(held, Err(Halt::Fail(_))) {
            council.close();
        }
        held
    }

    fn hold_attempt(&mut self, council: &Council, roster: &Roster) -> Result<(), Halt> {
        let calls = self.call_roll(council, roster)?;
        if calls.iter().any(|call| call.ranks.len() != self.pod.ranks.len()) {
            return Err(Halt::Fail(runtime_failure("the pods disagree on ranksPerPod".into())));
        }
        let Verdict { next, policy, record } = verdict::decide(&calls);
        self.record = record;
        let copies = policy.peer_copies.min(self.record.most_copies.unwrap_or(u32::MAX));
        let placement = Arc::new(Placement::new(&self.pod.config.grid, &roster.nodes, copies as usize));
        let plan = Plan::new(&placement, &Vec::from_iter(calls.into_iter().flat_map(|call| call.ranks)));
        let sitting = Sitting { council, roster, policy, copies, placement };
        if let Next::Train(why) = next {
            return self.train(&sitting, plan, why);
        }
        if next == Next::End(Ok(())) && plan.is_err() && sitting.policy.checkpoint.is_some() {
            self.record.reopen("a pod was lost before the last checkpoint was written");
            let state = self.pod.state();
            if !state.launcher_is_idle {
                state.tell_launcher(&ToLauncher::Stop { dumps_stacks: false });
            }
            return Ok(());
        }

        self.pod.change(|state| state.is_saving_last = true);
        let is_saved = self.save_last(&sitting, plan.ok());
        self.pod.change(|state| state.is_saving_last = false);
        let (is_saved, interruption) = (is_saved?, self.pod.state().interruption.clone());
        match next {
            Next::End(ending) => self.pod.end(ending.err()),
            Next::Suspend if is_saved => {
                self.pod.end(Some(Failure::new(reason::STOPPED, "the job's state is in its checkpoint")));
            }
            Next::LetPodsLeave if interruption.is_some() => self.pod.end(interruption),
            _ => _ = self.pod.wait(RETRY_PAUSE, |state| state.is_over() || state.interruption.is_some()),
        }
        Ok(())
    }

    fn call_roll(&mut self, council: &Council, roster: &Roster) -> Result<Vec<RollCall>, Halt> {
        // No new trainer may meet an old one.
        self.wait("this pod's launcher is not there; its container may be starting", |state| {
            let is_ending = self.record.is_ending() || state.setback.as_ref().is_some_and(Setback::is_final);
            state.launcher_is_idle || state.interruption.is_some() || is_ending || council.is_closed()
        });
        let call = self.pod.change(|state| {
            council.begin_round();
            self.record.learn(&roster.past, state.progress.step);
            RollCall {
                setback: state.setback.take(),
                is_leaving: state.interruption.is_some(),
                record: self.record.clone(),
                ranks: self.seats.iter().map(|seat| seat.retained.report()).collect(),
                chair: (self.pod.index() == 0).then(|| (state.policy.clone(), verdict::unix_millis())),
            }
        });
        self.set_waiting(Some("not every pod is here, with its launcher".into()));
        let calls = council.poll(&call);
        self.set_waiting(None);
        calls.inspect_err(|_| {
            self.pod.change(|state| call.setback.into_iter().for_each(|kept| state.end_attempt(kept)))
        })
    }

    fn train(
        &mut self,
        sitting: &Sitting<'_>,
        plan: Result<Plan, usize>,
        why: Option<String>,
    ) -> Result<(), Halt> {
        let (pod, policy) = (self.pod, &sitting.policy);
        let source = match plan {
            Ok(plan) if plan.serial > 0 => self.settle(sitting, plan)?,
            plan => self.fall_back(sitting, plan.err())?,
        };
        if sitting.copies > 0 && matches!(source, Source::Memory(..)) && !self.has_room(sitting, &source)? {
            return Ok(());
        }
        let (step, skipped_steps) = source.steps();
        let restarts = self.record.past.restarts;
        pod.change(|state| {
            let progress = &mut state.progress;
            (progress.step, progress.skipped_steps, progress.restarts) = (step, skipped_steps, restarts);
            progress.generation = sitting.roster.generation;
            progress.last_restart = why.clone().or(progress.last_restart.take());
            (state.has_committed, state.last_progress) = (false, None);
        });
        why.into_iter().for_each(|why| pod.say(format!("restart {restarts}, from step {step}: {why}")));
        if sitting.copies > 0 && !sitting.placement.is_redundant() {
            pod.say("recovery.peerCopies has no effect, because the shard axis lies within one pod".into());
        }
        let assignment = Assignment {
            pod: pod.index(),
            ranks_per_pod: pod.ranks.len(),
            world_size: pod.config.grid.world_size(),
            master: sitting.roster.master,
            is_short_of_memory: pod.config.tier_of(Field::Working) == Tier::Disk,
            restarts,
            holds_standby: policy.standby,
            fatal_codes: policy.fatal_codes.clone(),
        };
        let has_started = self.attempt(sitting, source, || {
            let starts = pod.change(|state| {
                let starts = !state.is_over() && state.interruption.is_none() && state.launcher_is_idle;
                if starts {
                    state.launcher_is_idle = false;
                    state.tell_launcher(&ToLauncher::Start(assignment));
                }
                starts
            });
            while !pod.state().is_over() {
                pod.wait(TICK, |state| state.is_over() || reason_to_stop(pod, state, policy).is_some());
                let cause = reason_to_stop(pod, &pod.state(), policy);
                cause.into_iter().for_each(|cause| pod.end_attempt(cause));
            }
            let state = pod.state();
            if let Some(setback) = state.setback.as_ref().filter(|setback| starts && !setback.is_final()) {
                state.tell_launcher(&ToLauncher::Stop {
                    dumps_stacks: matches!(setback.cause, Cause::Hung(_)),
                });
            }
            starts
        })?;
        self.record.owes_restart |= has_started == Some(true);
        Ok(())
    }

    /// Copies that do not fit would fail a healthy job, so the next attempt keeps one fewer.
    fn has_room(&mut self, sitting: &Sitting<'_>, source: &Source) -> Result<bool, Halt> {
        let mut seats = self.seats.iter().zip(self.pod.ranks.clone());
        let lack = seats.find_map(|(seat, rank)| seat.lack(self.pod, rank, &sitting.placement, source));
        let Some(why) = sitting.council.poll(&lack)?.into_iter().flatten().next() else { return Ok(true) };
        self.record.most_copies = Some(sitting.copies - 1);
        self.pod
            .say(format!("recovery.peerCopies is held at {}, because with more {why}", sitting.copies - 1));
        Ok(false)
    }

    /// Says whether a checkpoint now has all that is in memory.
    fn save_last(&mut self, sitting: &Sitting<'_>, plan: Option<Plan>) -> Result<bool, Halt> {
        let Some(plan) = plan.filter(|plan| plan.serial > 0) else { return Ok(true) };
        let (pod, serial) = (self.pod, plan.serial);
        let source = self.settle(sitting, plan)?;
        let (step, skipped_steps) = source.steps();
        pod.change(|state| {
            let progress = &mut state.progress;
            (progress.step, progress.skipped_steps) = (step, skipped_steps);
            progress.generation = sitting.roster.generation;
        });
        if sitting.policy.checkpoint.is_none() {
            return Ok(false);
        }
        let mut is_saved = self.is_published(sitting.council, serial)?;
        if !is_saved {
            pod.say(format!("writing a checkpoint of step {step}"));
            let ran = self.attempt(sitting, source, || {
                pod.ranks
                    .clone()
                    .filter_map(|rank| pod.engine(rank))
                    .for_each(|engine| _ = engine.send(Input::Event(Event::Save)));
                pod.wait(Duration::MAX, |state| state.is_over() || state.shares == (pod.ranks.len(), 0));
                // Another pod may still be fetching a part from this one.
                let setback = pod.state().setback.clone();
                setback.inspect(|setback| sitting.council.announce(setback));
                _ = sitting.council.poll(&());
                pod.end_attempt(Cause::Changed("a checkpoint was written".into()));
            })?;
            if ran.is_none() {
                sitting.council.poll(&())?;
            }
            is_saved = self.is_published(sitting.council, serial)?;
            pod.change(|state| state.setback.take_if(|_| !sitting.council.is_closed()));
        }
        pod.change(|state| state.has_unsaved &= !is_saved);
        Ok(is_saved)
    }

    /// Waits for every write that is under way.
    fn is_published(&self, council: &Council, serial: Serial) -> Result<bool, Halt> {
        self.wait("a checkpoint is being written", |state| state.shares.1 == 0);
        council.poll(&())?;
        let (answer, answered) = mpsc::channel();
        _ = self.publisher.send(Errand::Tell(answer));
        let uri = self.pod.state().policy.checkpoint.as_ref().map(|checkpoint| checkpoint.uri.clone());
        Ok(council.poll(&(answered.recv().ok().flatten() == uri.map(|uri| (uri, serial))))?[0])
    }

    /// Links the ranks and runs them while `body` does, unless the attempt is over before that.
    fn attempt<T>(
        &mut self,
        sitting: &Sitting<'_>,
        source: Source,
        body: impl FnOnce() -> T,
    ) -> Result<Option<T>, Halt> {
        let (pod, stamp, mut wanted) = (self.pod, self.record.stamp, Wanted::new());
        // Data moves within a slice; control follows the managers' tree.
        for local in pod.ranks.clone() {
            let data = pod.config.grid.slice(local).into_iter().map(|remote| (remote, Channel::Data(stamp)));
            let control = neighbours(&sitting.placement, source.plan(), local).into_iter();
            let remotes = data.chain(control.map(|remote| (remote, Channel::Control(stamp))));
            for (remote, channel) in remotes.filter(|(remote, _)| !pod.ranks.contains(remote)) {
                wanted.insert(
                    LinkId { local, remote, channel },
                    sitting.roster.peers[remote / pod.ranks.len()],
                );
            }
        }
        let announce =
            || _ = pod.state().setback.clone().inspect(|setback| sitting.council.announce(setback));
        let links = match self.connect(sitting.roster, &wanted, |state| !state.is_over()) {
            Err(Halt::Regroup) => {
                announce();
                return Ok(None);
            }
            links => links?,
        };
        let target = Target { job: self.lobby.job_name(), stamp };
        let attempt = Attempt { pod, placement: sitting.placement.clone(), source, target };
        let ran = attempt.run(&mut self.seats, links, || {
            let result = body();
            announce();
            result
        });
        ran.map(Some).map_err(Halt::Fail)
    }

    fn connect(
        &self,
        roster: &Roster,
        wanted: &Wanted,
        is_of_use: impl Fn(&State) -> bool,
    ) -> Result<BTreeMap<LinkId, TcpStream>, Halt> {
        let links = self.lobby.rendezvous(roster.generation, wanted, |why| {
            self.set_waiting(Some(why));
            let state = self.pod.state();
            state.outcome.is_none() && is_of_use(&state)
        });
        self.set_waiting(None);
        links.map_err(cannot_connect)?.ok_or(Halt::Regroup)
    }

    fn wait(&self, why: &str, is_ready: impl Fn(&State) -> bool) {
        self.set_waiting(Some(why.into()));
        self.pod.wait(Duration::MAX, |state| state.outcome.is_some() || is_ready(state));
        self.set_waiting(None);
    }

    fn set_waiting(&self, why: Option<String>) {
        self.pod.set_waiting(self.pod.ranks.start, why);
    }
}

/// What ends an attempt that began under `policy`, though nothing has failed. The chair watches policy and clock.
fn reason_to_stop(pod: &Pod, state: &State, policy: &Policy) -> Option<Cause> {
    let changed = |why: &str| Some(Cause::Changed(why.into()));
    let is_late =
        |seconds: &u32| state.last_progress.is_some_and(|at| at.elapsed().as_secs() >= (*seconds).into());
    match state.policy.step_timeout_seconds.filter(is_late) {
        _ if state.interruption.is_some() => changed(&format!("pod {} was told to stop", pod.index())),
        _ if pod.index() > 0 || state.is_over() => None,
        _ if state.policy.suspends => changed("the job was about to be suspended or resized"),
        _ if state.policy.peer_copies != policy.peer_copies => changed("recovery.peerCopies has changed"),
        Some(seconds) => Some(Cause::Hung(Failure::new(
            reason::STEP_TIMEOUT,
            format!("no step was taken in {seconds} s; each rank's Python stack is in its log"),
        ))),
        None => None,
    }
}

/// Stops the pod, after a checkpoint if there is something to save and the other pods can join in.
pub(crate) fn leave(pod: &Pod, interruption: Failure) {
    let has_to_save = pod.change(|state| {
        state.interruption.get_or_insert(interruption.clone());
        state.has_unsaved && state.policy.checkpoint.is_some()
    });
    let is_saving = |state: &State| state.is_saving_last || state.shares.1 > 0;
    while has_to_save && !pod.wait(LEAVE_TIMEOUT, |state| state.outcome.is_some()) && is_saving(&pod.state())
    {
    }
    pod.end(Some(interruption));
}

fn cannot_connect(error: std::io::Error) -> Halt {
    Halt::Fail(runtime_failure(format!("cannot link the sidecars: {error}")))
}
