//! Forms the group of pods, and has it decide and carry out one round after another.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use shardkeep_collective::{Channel, LinkId, Lobby};
use shardkeep_core::{Placement, Plan};
use shardkeep_pod::{Failure, Roster};

use super::rescue;
use super::round::{Round, cannot_connect, connect, wait};
use crate::attempt::{Backend, LocalRank};
use crate::checkpoint::publisher;
use crate::checkpoint::share::ToPublisher;
use crate::group::{Abort, Group, Notice, Reader};
use crate::pod::Pod;
use crate::state::State;
use crate::state::decision::{Next, decide};
use crate::state::stop::Cause;

/// Between tries to write a checkpoint without which the pods cannot end.
const RETRY_PAUSE: Duration = Duration::from_secs(5);

struct Supervisor<'a, D: Backend> {
    pod: &'a Arc<Pod>,
    lobby: Lobby,
    ranks: Vec<LocalRank<D>>,
    publisher: mpsc::Sender<ToPublisher>,
}

/// Until the pod has ended.
pub(crate) fn run<D: Backend>(pod: &Arc<Pod>, lobby: Lobby, ranks: Vec<LocalRank<D>>) {
    let mut supervisor = Supervisor { pod, lobby, ranks, publisher: publisher::start(pod) };
    while !pod.state().has_ended() {
        if let Err(Abort::Fail(failure)) = supervisor.run_group() {
            pod.fail(failure);
        } else if let Some(group) = pod.group() {
            group.close();
        }
    }
}

impl<D: Backend> Supervisor<'_, D> {
    fn run_group(&mut self) -> Result<(), Abort> {
        let pod = self.pod;
        let why = "the roster has not arrived; it comes once every pod has an address";
        wait(pod, why, |state| state.roster().is_some());
        let roster = pod.state().roster().cloned().ok_or(Abort::Regroup)?;
        let missing = &roster.policy.missing;
        let members: Vec<_> = (0..pod.count()).filter(|index| !missing.contains(index)).collect();
        let (local, (first, rest)) = (pod.index(), members.split_at(members.len().min(1)));
        let channel = if missing.is_empty() { Channel::Group } else { Channel::Survivors(missing.len()) };
        let others = if first == [local] { rest } else { first };
        let wanted =
            others.iter().map(|&remote| (LinkId { local, remote, channel }, roster.peers[remote])).collect();
        let is_current = |state: &State| {
            state
                .roster()
                .is_some_and(|new| new.generation == roster.generation && new.policy.missing == *missing)
        };
        let links = connect(pod, &self.lobby, &roster, &wanted, is_current)?;
        let position = |pod| members.partition_point(|&member| member < pod);
        let links = links.into_iter().map(|(id, stream)| (position(id.remote), stream)).collect();
        let (group, readers) = Group::new(roster.generation, members.len(), links, self.publisher.clone())
            .map_err(cannot_connect)?;
        let group = Arc::new(group);
        pod.handles().group = Some(group.clone());
        for (reader, group) in readers.into_iter().zip(std::iter::repeat(group.clone())) {
            pod.spawn("group", move |pod| listen(pod, &group, &reader));
        }
        let beating = group.clone();
        pod.state().status.outages.clear();
        pod.spawn("heartbeat", move |pod| {
            beating.send_heartbeats(local, || {
                let outage = pod.stores.outage();
                pod.state().status.outages.insert(local, outage.clone());
                outage
            });
        });
        while is_current(&pod.state()) && !group.is_closed() && !pod.state().has_ended() {
            if missing.is_empty() {
                self.run_round(&group, &roster)?;
            } else {
                let is_done =
                    rescue::run(pod, &group, &mut self.ranks, first == [local], self.lobby.job_name())?;
                let pause = if is_done { Duration::MAX } else { RETRY_PAUSE };
                pod.wait(pause, |state| !is_current(state) || group.is_closed() || state.has_ended());
            }
        }
        Ok(())
    }

    fn run_round(&mut self, group: &Group, roster: &Roster) -> Result<(), Abort> {
        let pod = self.pod;
        let why = "this pod's launcher is not there; its container may be starting";
        wait(pod, why, |state| state.can_report() || group.is_closed());
        let report = pod.change(|state| {
            group.begin_round();
            state.report()
        });
        let own = (report, Vec::from_iter(self.ranks.iter().map(|rank| rank.retained.report())));
        pod.set_waiting(pod.ranks.start, Some("not every pod is here, with its launcher".into()));
        let gathered = group.all_gather(&own);
        pod.set_waiting(pod.ranks.start, None);
        if let (Err(_), Some(stop)) = (&gathered, own.0.stop) {
            pod.change(|state| state.merge_stop(stop));
        }
        let (reports, retained): (Vec<_>, Vec<_>) = gathered?.into_iter().unzip();
        if retained.iter().any(|ranks| ranks.len() != pod.ranks.len()) {
            return Err(Abort::Fail(Failure::runtime("the pods disagree on ranksPerPod")));
        }

        let mut decision = decide(&reports);
        let place = |copies| Arc::new(Placement::new(&pod.config.grid, &roster.nodes, copies));
        let mut placement = place(decision.copies() as usize);
        let hands_over = decision.hands_over(&reports);
        if hands_over && !placement.is_redundant() {
            placement = place(1);
        }
        let plan = Plan::new(&placement, &retained.concat());
        if plan.is_err() {
            decision.lose_state();
        }
        pod.change(|state| state.adopt(&decision));
        let Self { lobby, ranks, publisher, .. } = self;
        let mut round = Round { pod, lobby, ranks, publisher, group, roster, decision: &decision, placement };
        match &decision.next {
            Next::Train(why) => round.train(plan, why.as_ref())?,
            Next::Again => {}
            _ => {
                let saved = round.save(plan.ok(), hands_over).inspect_err(|_| pod.change(State::rejoin))?;
                pod.change(|state| state.finish_saving(&decision, saved));
                pod.wait(RETRY_PAUSE, |state| {
                    state.is_over() || state.is_leaving() || state.record.has_store_failed
                });
            }
        }
        Ok(())
    }
}

fn listen(pod: &Pod, group: &Group, reader: &Reader) {
    let why = group.listen(reader, |notice| match notice {
        Notice::Stopped(round, stop) => pod.change(|state| {
            if round == group.round() {
                state.merge_stop(stop);
            }
        }),
        Notice::Failed(failure) => pod.fail(failure),
        Notice::Heartbeat(from, outage) => _ = pod.state().status.outages.insert(from, outage),
    });
    // The other links stay up for now: the pod may have hung up on a decision that others have yet to be sent.
    pod.change(|state| {
        if group.mark_closed() {
            state.end_attempt(Cause::Changed(why));
        }
    });
}
