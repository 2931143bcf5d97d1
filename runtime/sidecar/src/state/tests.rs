//! Seeded jobs of one to four pods. Launchers, trainers, the store and the links are simulated, and all of them fail.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use shardkeep_core::Clock;
use shardkeep_pod::{CheckpointPolicy, Failure, Outcome, Past, Policy, Roster, reason};
use shardkeep_protocol::ToLauncher;

use super::State;
use super::decision::{Decision, Next, Report, decide};
use super::stop::{Cause, Stop};

const LAST_STEP: u64 = 12;
const RETRY_SECONDS: u32 = 40;

/// Faults come for so many moves. A job then has as many again to end.
const MOVES: usize = 3000;

/// What a pod's supervisor is doing.
#[derive(Default)]
enum Task {
    #[default]
    Waiting,
    Reported(Report),
    Decided(Decision),
    Training,
}

#[derive(Default)]
struct Pod {
    state: State,
    task: Task,
    has_launcher: bool,
    /// The round in which its trainers were started, while they live.
    trainers: Option<u64>,
    /// From other pods, each with its round.
    stops: VecDeque<(u64, Stop)>,
    round: u64,
    /// The step of its share of the state.
    memory: Option<u64>,
}

#[derive(Default)]
struct Job {
    random: u64,
    now: Duration,
    pods: Vec<Pod>,
    policy: Policy,
    past: Past,
    round: u64,
    /// Whether this round's state was all in memory.
    is_whole: bool,
    is_hung: bool,
    saved: Option<u64>,
    store_down_since: Option<Duration>,
    highest_step: u64,
    /// The faults that may use up restarts, since the highest step was reached.
    crashes: u32,
    has_fatal_fault: bool,
    has_started_over: bool,
}

impl Job {
    fn new(seed: u64) -> Self {
        let mut job = Self { random: seed, ..Self::default() };
        let checkpoint = CheckpointPolicy { retry_seconds: RETRY_SECONDS, ..Default::default() };
        job.policy.checkpoint = (job.below(3) > 0).then_some(checkpoint);
        (job.policy.max_restarts, job.policy.step_timeout_seconds) = (job.below(4) as u32, Some(100));
        job.pods = (0..=job.below(4)).map(|index| job.new_pod(index)).collect();
        job
    }

    fn below(&mut self, limit: usize) -> usize {
        self.random =
            self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.random >> 33) as usize % limit
    }

    fn new_pod(&self, index: usize) -> Pod {
        let (past, policy, master) = (self.past.clone(), self.policy.clone(), ([0; 4], 0).into());
        let mut state = State::new(index);
        let (peers, names, nodes) = Default::default();
        state.set_roster(Roster {
            generation: 1,
            peers,
            master,
            names,
            nodes,
            status_token: None,
            past,
            policy,
        });
        Pod { state, round: self.round, ..Pod::default() }
    }

    fn run(&mut self) -> Outcome {
        let rarity = 20 << self.below(4);
        for moves in 0..2 * MOVES {
            self.now += Duration::from_millis(if self.is_hung { 5000 } else { 100 });
            self.pods.iter_mut().for_each(|pod| pod.state.now = self.now);
            let index = self.below(self.pods.len());
            match self.below(4) {
                _ if moves < MOVES && self.below(rarity) == 0 => self.break_something(index),
                0 => self.run_launcher(index),
                1 => self.run_trainers(index),
                2 => self.hear(index),
                _ => self.supervise(index),
            }
            match self.pods[index].state.outcome().cloned() {
                Some(outcome) if outcome.failure.as_ref().is_none_or(Failure::ends_job) => return outcome,
                Some(_) => self.replace(index),
                None => {}
            }
        }
        panic!("the job never ends");
    }

    fn break_something(&mut self, index: usize) {
        let (fault, crash) = (self.below(16), Failure::new(reason::TRAINER_FAILED, "crashed"));
        let pod = &mut self.pods[index];
        self.crashes += u32::from(fault < 7);
        match fault {
            0..4 if pod.trainers.is_some() => pod.state.trainer_crashed(crash),
            4..6 if pod.has_launcher => {
                (pod.has_launcher, pod.trainers) = (false, None);
                pod.state.lose_launcher(crash);
                pod.state.outbox.clear();
            }
            6 => self.is_hung = pod.trainers.is_some(),
            7 if pod.trainers.is_some() => {
                self.has_fatal_fault = true;
                pod.state.end_attempt(Cause::Failed(Failure::new(reason::POD_FAILURE_POLICY, "fatal")));
            }
            8..10 => _ = pod.state.interrupt(Failure::new(reason::INTERRUPTED, "evicted")),
            10..12 => self.replace(index),
            12.. => self.store_down_since = self.store_down_since.xor(Some(self.now)),
            _ => {}
        }
    }

    /// As the operator would, with the others forming a new group.
    fn replace(&mut self, index: usize) {
        self.past.learn(&self.pods[index].state.progress());
        self.pods[index] = self.new_pod(index);
        for pod in &mut self.pods {
            match std::mem::take(&mut pod.task) {
                Task::Reported(Report { stop: Some(stop), .. }) => pod.state.merge_stop(stop),
                Task::Training => pod.task = Task::Training,
                _ => {}
            }
            pod.state.end_attempt(Cause::Changed("a pod was lost".into()));
            pod.round = self.round;
        }
    }

    fn run_launcher(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        if !std::mem::replace(&mut pod.has_launcher, true) {
            assert!(pod.state.add_launcher());
        } else if !pod.state.outbox.is_empty()
            && let ToLauncher::Stop { .. } = pod.state.outbox.remove(0)
        {
            pod.trainers = None;
            pod.state.trainers_stopped();
        }
    }

    fn run_trainers(&mut self, index: usize) {
        let runs = |pod: &Pod| pod.trainers == Some(self.round) && !pod.state.is_over();
        let is_training = |pod: &Pod| runs(pod) && matches!(pod.task, Task::Training);
        if self.is_hung || !self.pods.iter().all(is_training) {
            return;
        }
        let step = self.pods[0].memory.unwrap_or(0) + 1;
        if step > LAST_STEP {
            return self.pods[index].state.end_attempt(Cause::Finished);
        } else if step > self.highest_step {
            (self.highest_step, self.crashes) = (step, 0);
        }
        for pod in &mut self.pods {
            pod.memory = Some(step);
            pod.state.commit(Clock { step, ..Clock::default() });
        }
    }

    fn hear(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        if let Some((_, stop)) = pod.stops.pop_front().filter(|(round, _)| *round == pod.round) {
            pod.state.merge_stop(stop);
        }
    }

    fn supervise(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        match std::mem::take(&mut pod.task) {
            Task::Waiting if pod.state.can_report() => {
                (pod.round, pod.task) = (self.round + 1, Task::Reported(pod.state.report()));
                self.all_gather();
            }
            Task::Decided(decision) => self.carry_out(index, &decision),
            Task::Training if pod.state.is_over() => {
                pod.state.finish_training();
                let stop = (pod.round, pod.state.stop().unwrap().clone());
                self.pods.iter_mut().for_each(|other| other.stops.push_back(stop.clone()));
            }
            task => {
                pod.state.tick();
                pod.task = task;
            }
        }
    }

    fn all_gather(&mut self) {
        let report =
            |pod: &Pod| if let Task::Reported(report) = &pod.task { Some(report.clone()) } else { None };
        let Some(reports) = self.pods.iter().map(report).collect::<Option<Vec<_>>>() else { return };
        let mut decision = decide(&reports);
        let in_memory = self.pods.iter().filter(|pod| pod.memory.is_some()).count();
        (self.round, self.is_hung, self.is_whole) = (self.round + 1, false, in_memory == self.pods.len());
        if !self.is_whole && in_memory > 0 {
            decision.lose_state();
        }
        for pod in &mut self.pods {
            pod.state.adopt(&decision);
            pod.task = Task::Decided(decision.clone());
        }
    }

    fn carry_out(&mut self, index: usize, decision: &Decision) {
        let is_alone = self.pods.iter().all(|pod| pod.trainers.is_none_or(|round| round == self.round));
        let pod = &mut self.pods[index];
        match decision.next {
            Next::Again => {}
            Next::Train(_) => {
                if !self.is_whole {
                    let lost = pod.memory.map(|_| 0);
                    pod.memory = self.saved;
                    match decision.start_afresh(lost) {
                        _ if self.saved.is_some() => {}
                        Ok(notice) => self.has_started_over |= notice.is_some(),
                        Err(failure) => return pod.state.end(Some(failure)),
                    }
                }
                pod.state.restored(1, (pod.memory.unwrap_or(0), 0), self.is_whole);
                if pod.state.start_training(0) {
                    assert!(
                        is_alone && pod.has_launcher && pod.trainers.is_none(),
                        "a new trainer meets an old one"
                    );
                    pod.trainers = Some(self.round);
                }
                pod.task = Task::Training;
            }
            _ => {
                let has_store = decision.policy.checkpoint.is_some() && self.store_down_since.is_none();
                if self.is_whole && has_store && self.saved != pod.memory {
                    self.saved = pod.memory;
                    pod.state.note_checkpoint("a name".into());
                }
                let is_saved = !self.is_whole || self.saved == pod.memory;
                pod.state
                    .finish_saving(decision, if is_saved { Ok(()) } else { Err("the store is down".into()) });
            }
        }
    }
}

#[test]
fn whatever_fails_a_job_ends_and_its_outcome_is_true() {
    let mut seen = BTreeSet::new();
    for seed in 0..4000 {
        println!("seed {seed}");
        let mut job = Job::new(seed);
        let failure = job.run().failure;
        let (has_store, reason) = (job.policy.checkpoint.is_some(), failure.map(|failure| failure.reason));
        match reason.as_deref() {
            None => assert!(job.highest_step == LAST_STEP && (!has_store || job.saved == Some(LAST_STEP))),
            Some(reason::CHECKPOINT_FAILED) => {
                assert!(job.highest_step == LAST_STEP && job.saved != Some(LAST_STEP));
                assert!(job.now.as_secs() >= RETRY_SECONDS.into());
            }
            Some(reason::STATE_LOST) => assert!(!has_store),
            Some(reason::POD_FAILURE_POLICY) => assert!(job.has_fatal_fault),
            Some(reason::TRAINER_FAILED | reason::STEP_TIMEOUT) => {
                assert!(job.crashes > job.policy.max_restarts)
            }
            Some(other) => panic!("{other}"),
        }
        seen.extend([reason, job.has_started_over.then(|| "started over".into())]);
    }
    assert_eq!(seen.len(), 7, "{seen:?}");
}

#[test]
fn a_pod_that_leaves_hands_its_state_over_once_its_checkpoint_has_failed() {
    let job = Job {
        policy: Policy { checkpoint: Some(Default::default()), ..Policy::default() },
        ..Job::default()
    };
    let mut states = [0, 1].map(|index| job.new_pod(index).state);
    let round = |states: &mut [State; 2]| {
        let reports = states.each_mut().map(State::report);
        let decision = decide(&reports);
        for state in states.iter_mut() {
            state.adopt(&decision);
            state.finish_saving(&decision, Err("the store is down".into()));
        }
        (decision.hands_over(&reports), states.each_ref().map(State::has_ended))
    };
    states[1].interrupt(Failure::new(reason::INTERRUPTED, "evicted"));
    assert_eq!(round(&mut states), (false, [false, false]));
    assert_eq!(round(&mut states), (true, [false, true]));
    // The next one to leave tries the store again.
    states[1] = job.new_pod(1).state;
    states[0].interrupt(Failure::new(reason::INTERRUPTED, "evicted"));
    assert_eq!(round(&mut states), (false, [false, false]));
}

/// A pod whose trainers start at second 0.
fn training(step_timeout_seconds: Option<u32>) -> State {
    let job = Job { policy: Policy { step_timeout_seconds, ..Policy::default() }, ..Job::default() };
    let mut state = job.new_pod(0).state;
    assert!(state.add_launcher() && state.start_training(0));
    state
}

fn at(state: &mut State, seconds: u64) -> &mut State {
    state.now = Duration::from_secs(seconds);
    state.outbox.clear();
    state.tick();
    state
}

#[test]
fn the_step_timeout_runs_from_the_start_with_time_for_imports_and_then_from_each_progress() {
    let mut state = training(Some(5));
    assert!(!at(&mut state, 34).is_over() && at(&mut state, 35).is_over());
    let mut state = training(Some(5));
    at(&mut state, 10).note_progress();
    assert!(!at(&mut state, 14).is_over() && at(&mut state, 15).is_over());
}

#[test]
fn a_step_far_slower_than_all_before_it_dumps_the_stacks_once_and_shows_until_it_ends() {
    let mut state = training(None);
    let step = |step| Clock { step, ..Clock::default() };
    at(&mut state, 1000).note_progress();
    at(&mut state, 1002).commit(step(1));
    assert_eq!(at(&mut state, 1061).progress().waiting, None);
    assert!(at(&mut state, 1062).outbox.contains(&ToLauncher::DumpStacks));
    assert!(at(&mut state, 1100).outbox.is_empty() && !state.is_over());
    assert!(state.progress().waiting.unwrap().contains("over 60 s, and none took more than 2.0 s"));
    at(&mut state, 1102).commit(step(2));
    assert_eq!(at(&mut state, 1401).progress().waiting, None);
    assert!(at(&mut state, 1402).outbox.contains(&ToLauncher::DumpStacks));
}
