//! Follows the roster, through which the operator replaces pods and changes the policy.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fs, io};

use shardkeep_pod::{Failure, Roster, reason};

use crate::checkpoint::publisher;
use crate::pod::Pod;
use crate::state::State;
use crate::state::stop::Cause;

/// Kubernetes swaps a mounted file through symbolic links, which polling follows most simply.
const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// Once there is a roster, a new one is seldom urgent.
const LATER_POLL_INTERVAL: Duration = Duration::from_millis(200);

const PROBE: &str = "probe";
const PROBE_PAUSE: Duration = Duration::from_secs(5);

/// Until the job ends. `name` is this pod's, if rosters have names.
pub(crate) fn follow(pod: &Arc<Pod>, path: &Path, name: Option<&str>) {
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

fn take(pod: &Arc<Pod>, mut roster: Roster, name: Option<&str>) -> io::Result<()> {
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
    let new_uri = pod.change(|state| {
        let is_new = |uri: &String| pod.index() == 0 && state.roster().is_some() && !has_uri(state, uri);
        let new_uri =
            roster.policy.checkpoint.as_ref().map(|checkpoint| checkpoint.uri.clone()).filter(is_new);
        state.is_store_new |= new_uri.is_some();
        let has_lost_more = state.policy().missing != roster.policy.missing;
        if let Some(group) =
            pod.handles().group.take_if(|group| group.generation != roster.generation || has_lost_more)
        {
            state.end_attempt(Cause::Changed("a pod was replaced".into()));
            group.close();
        }
        state.set_roster(roster);
        new_uri
    });
    if let Some(uri) = new_uri {
        pod.spawn("probe", move |pod| test_store(pod, &uri));
    }
    Ok(())
}

/// The operator allows evictions on the strength of a store only once a write to it has worked.
fn test_store(pod: &Pod, uri: &str) {
    loop {
        let tested =
            pod.stores.open(uri).and_then(|store| store.put_probe(PROBE).map(|()| store.delete_probe(PROBE)));
        match tested {
            _ if !has_uri(&pod.state(), uri) => return,
            Ok(()) => {
                return pod.change(|state| {
                    (state.is_store_new, state.status.progress.checkpoint_error) = (false, None)
                });
            }
            Err(error) => publisher::complain(pod, &error),
        }
        if pod.wait(PROBE_PAUSE, State::has_ended) {
            return;
        }
    }
}

fn has_uri(state: &State, uri: &str) -> bool {
    state.checkpoint_uri().as_deref() == Some(uri)
}
