//! Which pods a job has had, and what their logs say. It does no IO.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;
use shardkeep_crds::{RosterStatus, TrainingJob};
use shardkeep_pod::{GENERATION_LABEL, INDEX_LABEL};

use crate::console::lines::split_prefix;
use crate::console::{Message, Stream};
use crate::launch::{FAILURE_LINES, JOB_FAILED};

/// One pod in a job's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodId {
    pub generation: u64,
    pub index: usize,
}

impl PodId {
    /// That of a pod or a kept log, unless it is left from a deleted job of the same name.
    pub fn of(object: &Value, job: &TrainingJob) -> Option<Self> {
        let label = |name: &str| object["metadata"]["labels"][name].as_str()?.parse::<u64>().ok();
        let mut owners = object["metadata"]["ownerReferences"].as_array()?.iter();
        owners.find(|owner| owner["uid"].as_str() == job.metadata.uid.as_deref())?;
        Some(Self { generation: label(GENERATION_LABEL)?, index: label(INDEX_LABEL)? as usize })
    }
}

impl std::fmt::Display for PodId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "pod {} of generation {}", self.index, self.generation)
    }
}

/// A pod that exists, and its trainer's container.
pub struct Pod {
    pub name: String,
    pub container: String,
    pub restarts: u64,
    pub is_running: bool,
    pub has_ended: bool,
    /// No container of it will run again.
    pub has_stopped: bool,
}

impl Pod {
    pub fn of(pod: &Value, job: &TrainingJob) -> Option<(PodId, Self)> {
        let container = job.spec.trainer()?.name.clone();
        let mut statuses = pod["status"]["containerStatuses"].as_array().into_iter().flatten();
        let status = statuses.find(|status| status["name"] == container).unwrap_or(&Value::Null);
        let this = Self {
            name: pod["metadata"]["name"].as_str()?.to_owned(),
            container,
            restarts: status["restartCount"].as_u64().unwrap_or(0),
            is_running: status["state"]["running"].is_object(),
            // Kubelet also ends a container that has never started.
            has_ended: status["state"]["terminated"]["startedAt"].is_string(),
            has_stopped: matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed")),
        };
        Some((PodId::of(pod, job)?, this))
    }
}

/// The pods that the roster proves to have existed: the first of each index, and those that it has listed last.
pub fn proven(roster: &RosterStatus) -> BTreeSet<PodId> {
    let of_index = |(index, &latest): (usize, &u64)| {
        let first = (latest > roster.founded).then_some(roster.founded.max(1));
        let generations = first.into_iter().chain((latest <= roster.generation).then_some(latest));
        generations.map(move |generation| PodId { generation, index })
    };
    roster.pods.iter().enumerate().flat_map(of_index).collect()
}

/// How many generations had a new pod that is none of these.
pub fn unknown_generations(roster: &RosterStatus, known: impl Iterator<Item = PodId>) -> usize {
    let known = BTreeSet::from_iter(known.map(|pod| pod.generation));
    (roster.founded + 1..=roster.generation).filter(|generation| !known.contains(generation)).count()
}

/// The time that `kubectl logs --timestamps` gives a line, and the line without it and its newline.
pub fn split_time(line: &[u8]) -> Option<(Timestamp, &[u8])> {
    let (time, text) = line.split_at(line.iter().position(|&byte| byte == b' ')?);
    Some((str::from_utf8(time).ok()?.parse().ok()?, text.strip_suffix(b"\n").unwrap_or(text).get(1..)?))
}

/// What to show for a line of a pod's log. Every pod ends with the job's failure, which the status has once.
pub fn message(pod: usize, ranks_per_pod: usize, line: &[u8]) -> Option<Message> {
    let own = line.strip_prefix(b"shardkeep: ");
    let (rank, text) = match split_prefix(line) {
        _ if own.is_some_and(|own| {
            [JOB_FAILED, FAILURE_LINES].iter().any(|start| own.starts_with(start.as_bytes()))
        }) =>
        {
            return None;
        }
        Some(labelled) if ranks_per_pod > 1 => labelled,
        _ if ranks_per_pod == 1 && own.is_none() => (pod, line),
        _ => return Some(Message::Notice(Some(pod), String::from_utf8_lossy(line).into_owned())),
    };
    Some(Message::Output((rank, Stream::Out), [text, b"\n"].concat()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_roster_shows_which_logs_there_should_be() {
        let roster =
            RosterStatus { founded: 1, generation: 3, pods: vec![1, 3, 4], ..RosterStatus::default() };
        let found = Vec::from_iter(proven(&roster).iter().map(|pod| (pod.index, pod.generation)));
        assert_eq!(found, [(0, 1), (1, 1), (2, 1), (1, 3)]);
        assert_eq!(unknown_generations(&roster, proven(&roster).into_iter()), 1);
        assert!(proven(&RosterStatus { founded: 1, pods: vec![1, 1], ..RosterStatus::default() }).is_empty());
    }

    #[test]
    fn a_line_is_given_to_its_rank() {
        let shown = |ranks_per_pod, line: &str| {
            let line = format!("2026-01-02T03:04:05.000000006+01:00 {line}\n");
            match message(1, ranks_per_pod, split_time(line.as_bytes()).unwrap().1) {
                Some(Message::Output((rank, _), text)) => format!("{rank}: {}", text.escape_ascii()),
                Some(Message::Notice(_, text)) => text,
                _ => "nothing".into(),
            }
        };
        assert_eq!(
            [shown(1, "[rank 7] a"), shown(1, ""), shown(2, "[rank 3]  a")],
            ["1: [rank 7] a\\n", "1: \\n", "3:  a\\n"]
        );
        assert_eq!(shown(1, "shardkeep: restart 1"), "shardkeep: restart 1");
        assert_eq!(shown(1, "shardkeep: the job failed: Odd: why"), "nothing");
        assert_eq!(split_time(b"unable to retrieve container logs"), None);
    }
}
