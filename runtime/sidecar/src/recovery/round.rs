//! Carries out one decision: an attempt to train, or one to write a checkpoint.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use shardkeep_collective::{Channel, LinkId, Lobby, Wanted};
use shardkeep_core::{Event, Field, Placement, Plan, Rank, Serial, Tier, neighbours};
use shardkeep_pod::{Failure, Roster};
use shardkeep_protocol::{Assignment, ToLauncher};

use super::restore;
use super::source::Source;
use crate::attempt::{Attempt, Backend, LocalRank};
use crate::checkpoint::share::{Target, ToPublisher};
use crate::group::{Abort, Group};
use crate::mailbox::Input;
use crate::pod::Pod;
use crate::state::State;
use crate::state::decision::Decision;
use crate::state::stop::Cause;

/// How often the state is shown the time.
const TICK: Duration = Duration::from_millis(250);

pub(super) struct Round<'a, D: Backend> {
    pub pod: &'a Arc<Pod>,
    pub lobby: &'a Lobby,
    pub ranks: &'a mut [LocalRank<D>],
    pub publisher: &'a mpsc::Sender<ToPublisher>,
    pub group: &'a Group,
    pub roster: &'a Roster,
    pub decision: &'a Decision,
    pub placement: Arc<Placement>,
}

impl<D: Backend> Round<'_, D> {
    /// `plan` fails with a rank whose part nobody has. `why` is the cause, if this is a restart.
    pub fn train(&mut self, plan: Result<Plan, Rank>, why: Option<&String>) -> Result<(), Abort> {
        let (pod, Decision { policy, record, .. }) = (self.pod, self.decision);
        if why.is_some() {
            pod.state().status.progress.last_restart = why.cloned();
        }
        let source = match plan {
            Ok(plan) if plan.serial > 0 => restore::from_memory(pod, self.group, self.ranks, plan)?,
            plan => {
                _ = self.publisher.send(ToPublisher::Forget);
                restore::from_store(pod, self.group, self.decision, &self.lobby.job_name(), plan.err())?
            }
        };
        let (has_copies, is_in_memory) = (self.decision.copies() > 0, matches!(source, Source::Memory(..)));
        if has_copies && is_in_memory && !self.has_room(&source)? {
            return Ok(());
        }
        let (steps, restarts) = (source.steps(), record.past.restarts);
        pod.change(|state| {
            state.restored(self.roster.generation, steps, is_in_memory);
            state.status.progress.restarts = restarts;
        });
        if let Some(why) = why {
            pod.say(format!("restart {restarts}, from step {}: {why}", steps.0));
        }
        // A part that a leaving pod has left here must reach its new owner, and be freed, before trainers need the room.
        if !self.placement.is_redundant() && !source.plan().parts.is_empty() {
            return self.transfer(source);
        }
        if has_copies && !self.placement.is_redundant() {
            pod.say("recovery.peerCopies has no effect, because the shard axis lies within one pod".into());
        }
        let assignment = Assignment {
            pod: pod.index(),
            ranks_per_pod: pod.ranks.len(),
            world_size: pod.config.grid.world_size(),
            master: self.roster.master,
            is_short_of_memory: pod.config.tier_of(Field::Working) == Tier::Disk,
            restarts,
            max_restarts: policy.max_restarts,
            is_first: self.roster.generation == 1 && restarts == 0,
            run_id: self.lobby.job_name(),
            precision: pod.config.precision,
            has_gpu: pod.config.has_gpu,
            holds_standby: policy.standby,
            fatal_codes: policy.fatal_codes.clone(),
        };
        let ran = self.attempt(source, || {
            pod.change(|state| {
                if state.start_training(policy.peer_copies) {
                    state.outbox.push(ToLauncher::Start(assignment));
                }
            });
            while !pod.wait(TICK, State::is_over) {
                pod.change(State::tick);
            }
            pod.change(State::finish_training);
        });
        ran.map(drop)
    }

    /// Copies that do not fit would fail a healthy job, so the next attempt keeps one fewer.
    fn has_room(&self, source: &Source) -> Result<bool, Abort> {
        let Some(why) = self.lack(source)? else { return Ok(true) };
        let most = self.decision.copies() - 1;
        self.pod.state().record.most_copies = Some(most);
        self.pod.say(format!("recovery.peerCopies is held at {most}, because with more {why}"));
        Ok(false)
    }

    /// Why some rank of the job would not fit under this round's placement, if one would not.
    fn lack(&self, source: &Source) -> Result<Option<String>, Abort> {
        let mut ranks = self.ranks.iter().zip(self.pod.ranks.clone());
        let lack = ranks.find_map(|(local, rank)| local.lack(self.pod, rank, &self.placement, source));
        Ok(self.group.all_gather(&lack)?.into_iter().flatten().next())
    }

    /// Makes the copies of this round's placement. Every pod's state is copied, since more may be about to leave.
    fn hand_over(&mut self, source: Source) -> Result<(), Abort> {
        if !self.placement.is_redundant() {
            return Ok(());
        } else if let Some(why) = self.lack(&source)? {
            self.pod.say(format!("the pods have no room for the state of one that leaves: {why}"));
            return Ok(());
        }
        self.pod
            .say(format!("a pod is leaving, and hands its state of step {} to the others", source.steps().0));
        self.transfer(source)
    }

    /// An attempt with no trainers, in which each rank fetches what it lacks. If it is cut short, the pods regroup.
    fn transfer(&mut self, source: Source) -> Result<(), Abort> {
        let (pod, group, mut all) = (self.pod, self.group, None);
        let is_done = |state: &State| state.restored_ranks == pod.ranks.len();
        pod.state().restored_ranks = 0;
        self.attempt(source, || {
            wait(pod, "the pods are sending each other their state", |state| {
                state.is_over() || is_done(state)
            });
            announce_stop(pod, group);
            // Another pod may still be fetching a part from this one.
            let is_done = is_done(&pod.state());
            all = group.all_gather(&is_done).ok();
            pod.end_attempt(Cause::Changed("the state was moved".into()));
        })?;
        if all.is_none_or(|all| all.contains(&false)) {
            return Err(Abort::Regroup);
        }
        // No pod may begin the next round while another's news of this one is on its way.
        group.all_gather(&())?;
        forget_stop(pod, group);
        Ok(())
    }

    /// The inner error says why no checkpoint has all that is in memory.
    pub fn save(&mut self, plan: Option<Plan>, hands_over: bool) -> Result<Result<(), String>, Abort> {
        let Some(plan) = plan.filter(|plan| plan.serial > 0) else { return Ok(Ok(())) };
        let (pod, group, serial) = (self.pod, self.group, plan.serial);
        let source = restore::from_memory(pod, group, self.ranks, plan)?;
        pod.change(|state| state.restored(self.roster.generation, source.steps(), true));
        if self.decision.policy.checkpoint.is_none() {
            if hands_over {
                self.hand_over(source)?;
            }
            return Ok(Err("the job has no checkpoint.uri".into()));
        } else if self.published(serial)?.is_ok() {
            return Ok(Ok(()));
        } else if pod.state().status.alert.is_none() {
            pod.say(format!("writing a checkpoint of step {}", source.steps().0));
        }
        let has_run = self.attempt(source, || {
            for engine in pod.ranks.clone().filter_map(|rank| pod.engine(rank)) {
                _ = engine.send(Input::Event(Event::Save));
            }
            pod.wait(Duration::MAX, |state| state.is_over() || state.shares == (pod.ranks.len(), 0));
            // Another pod may still be fetching a part from this one.
            announce_stop(pod, group);
            _ = group.all_gather(&());
            pod.end_attempt(Cause::Changed("a checkpoint was written".into()));
        })?;
        if !has_run {
            group.all_gather(&())?;
        }
        let saved = self.published(serial)?;
        forget_stop(pod, group);
        Ok(saved)
    }

    /// Waits for every write that is under way.
    fn published(&self, serial: Serial) -> Result<Result<(), String>, Abort> {
        wait(self.pod, "a checkpoint is being written", |state| state.shares.1 == 0);
        self.group.all_gather(&())?;
        let (answer, answered) = mpsc::channel();
        _ = self.publisher.send(ToPublisher::Ask(answer));
        let wanted = self.pod.state().checkpoint_uri().map(|uri| (uri, serial));
        let is_published = answered.recv().ok().flatten() == wanted;
        let error =
            self.pod.state().status.progress.checkpoint_error.clone().unwrap_or("it was interrupted".into());
        Ok(self.group.all_gather(&is_published.then_some(()).ok_or(error))?.swap_remove(0))
    }

    /// Links the ranks and runs them while `body` does. False if the attempt is over before that.
    fn attempt(&mut self, source: Source, body: impl FnOnce()) -> Result<bool, Abort> {
        let (pod, group, stamp, mut wanted) =
            (self.pod, self.group, self.decision.record.stamp, Wanted::new());
        for local in pod.ranks.clone() {
            let remotes = neighbours(&self.placement, source.plan(), local).into_iter();
            for remote in remotes.filter(|remote| !pod.ranks.contains(remote)) {
                let link = LinkId { local, remote, channel: Channel::Control(stamp) };
                wanted.insert(link, self.roster.peers[remote / pod.ranks.len()]);
            }
        }
        let links = match connect(pod, self.lobby, self.roster, &wanted, |state| !state.is_over()) {
            Err(Abort::Regroup) => {
                announce_stop(pod, group);
                return Ok(false);
            }
            links => links?,
        };
        let target = Target { job: self.lobby.job_name(), stamp };
        let attempt = Attempt { pod, placement: self.placement.clone(), source, target };
        let addresses = self.roster.peers.iter().flat_map(|&peer| pod.ranks.clone().map(move |_| peer));
        let data = self.lobby.data_links(self.roster.generation, stamp, addresses.collect());
        let ran = attempt.run(self.ranks, links, Some(data), || {
            body();
            announce_stop(pod, group);
        });
        ran.map(|()| true).map_err(Abort::Fail)
    }
}

fn announce_stop(pod: &Pod, group: &Group) {
    let Some(stop) = pod.state().stop().cloned() else { return };
    group.announce_stop(stop);
}

/// A group that has closed meanwhile has left a stop of its own, which must be reported.
fn forget_stop(pod: &Pod, group: &Group) {
    pod.change(|state| {
        if !group.is_closed() {
            state.forget_stop();
        }
    });
}

pub(super) fn connect(
    pod: &Pod,
    lobby: &Lobby,
    roster: &Roster,
    wanted: &Wanted,
    is_of_use: impl Fn(&State) -> bool,
) -> Result<BTreeMap<LinkId, TcpStream>, Abort> {
    let links = lobby.rendezvous(roster.generation, wanted, |why| {
        pod.set_waiting(pod.ranks.start, Some(why));
        let state = pod.state();
        !state.has_ended() && is_of_use(&state)
    });
    pod.set_waiting(pod.ranks.start, None);
    links.map_err(cannot_connect)?.ok_or(Abort::Regroup)
}

/// Shows `why` in the status meanwhile.
pub(super) fn wait(pod: &Pod, why: &str, is_ready: impl Fn(&State) -> bool) {
    pod.set_waiting(pod.ranks.start, Some(why.into()));
    pod.wait(Duration::MAX, |state| state.has_ended() || is_ready(state));
    pod.set_waiting(pod.ranks.start, None);
}

pub(super) fn cannot_connect(error: std::io::Error) -> Abort {
    Abort::Fail(Failure::runtime(format!("cannot link the sidecars: {error}")))
}
