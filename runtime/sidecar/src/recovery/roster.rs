//! Follows the roster, through which the operator replaces pods and changes the policy.

use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fs, io};

use shardkeep_pod::{Failure, Roster, reason};

use crate::pod::Pod;
use crate::state::State;
use crate::state::stop::Cause;

/// Kubernetes swaps a mounted file through symbolic links, which polling follows most simply.
const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// Once there is a roster, a new one is seldom urgent.
const LATER_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Until the job ends. `name` is this pod's, if rosters have names.
pub(crate) fn follow(pod: &Pod, path: &Path, name: Option<&str>) {
    let mut known = Vec::new();
    loop {
        let taken = fs::read(path).and_then(|text| match text.is_empty() || text == known {
            true => Ok(()),
            false => take(pod, serde_json::from_slice(&text)?, name).map(|()| known = text),
        });
        if let Some(error) = taken.err().filter(|error| error.kind() != io::ErrorKind::NotFound) {
            pod.fail(Failure::runtime(format!("cannot read the roster {}: {error}", path.display())));
        }
        let is_in_group = pod.group().is_some_and(|group| !group.is_closed());
        if pod.wait(if is_in_group { LATER_POLL_INTERVAL } else { POLL_INTERVAL }, State::has_ended) {
            return;
        }
    }
}

fn take(pod: &Pod, mut roster: Roster, name: Option<&str>) -> io::Result<()> {
    if roster.names.get(pod.index()).map(String::as_str) != name {
        // A new pod first sees the roster from before it.
        if pod.state().roster().is_some() {
            pod.end(Failure::new(reason::POD_LOST, "another pod has taken this one's place"));
        }
        return Ok(());
    }
    if roster.peers.len() != pod.count() {
        return Err(io::Error::other(format!(
            "it lists {} pods, but the job has {}",
            roster.peers.len(),
            pod.count()
        )));
    }
    roster.nodes.resize(pod.count(), String::new());
    let period = roster.policy.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.every_steps);
    pod.save_period.store(period, Ordering::Relaxed);
    pod.change(|state| {
        if let Some(group) = pod.handles().group.take_if(|group| group.generation != roster.generation) {
            state.end_attempt(Cause::Changed("a pod was replaced".into()));
            group.close();
        }
        state.set_roster(roster);
    });
    Ok(())
}
