//! What to change in the cluster, and when to look again.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use shardkeep_crds::{GangSystem, KeepPods, Phase, RosterStatus, TrainingJob, TrainingJobStatus};
use shardkeep_pod::Roster;

use super::{Observed, blame, ending, eviction, members, recorded, timers};
use crate::objects;
use crate::view::{Owned, PodView};

/// One write to the API server. Each is safe to repeat.
#[derive(Clone, Debug, PartialEq, strum::IntoStaticStr)]
pub enum Action {
    CreateService,
    CreateSecret,
    CreateClaimTemplate,
    CreateNetworkPolicy,
    CreateGroup,
    WriteDisruptionBudget {
        min_available: u32,
    },
    /// Raises the request of a running sidecar.
    RequestMemory {
        pod: String,
        bytes: u64,
    },
    /// Gives back what a gang holds, and marks this one of its pods to say so.
    EndGroup {
        group: String,
        pod: String,
    },
    DeleteJob,
    CreatePod {
        index: u32,
        generation: u64,
    },
    WriteRoster(Box<Roster>),
    AnnounceRoster {
        pod: String,
        digest: String,
    },
    /// With `force`, without waiting for its node to confirm.
    DeletePod {
        pod: String,
        force: bool,
    },
}

impl Action {
    /// Whether the actions after this one must wait until it succeeds. A job that has started is never held up
    /// for an object that its running pods can do without.
    pub fn is_required(&self, job: &TrainingJob) -> bool {
        match self {
            Self::CreateService
            | Self::CreateSecret
            | Self::CreateClaimTemplate
            | Self::CreateNetworkPolicy
            | Self::CreateGroup => !recorded(job).roster.is_live,
            Self::WriteDisruptionBudget { .. } | Self::RequestMemory { .. } => false,
            _ => true,
        }
    }
}

/// The writes that the job needs, in order.
pub fn actions(
    job: &TrainingJob,
    observed: &Observed,
    has_network_policies: bool,
    now: Timestamp,
) -> Vec<Action> {
    let status = recorded(job);
    let delete = |pod: &PodView| {
        let force = blame::deadline(job, pod).is_some_and(|at| at <= now);
        (if force { pod.grace_seconds != Some(0) } else { pod.deleted.is_none() || pod.lingers() })
            .then(|| Action::DeletePod { pod: pod.name.clone(), force })
    };
    if status.phase.is_finished() {
        let has_come = |time: Option<Timestamp>| time.is_some_and(|at| at <= now);
        let keeps = job.spec.keep_pods == KeepPods::Always
            || job.spec.keep_pods == KeepPods::OnFailure && status.phase == Phase::Failed;
        let unwanted = observed
            .all()
            .filter(|pod| if pod.stopped { !keeps } else { has_come(timers::end_of_grace(&status)) });
        let expiry = has_come(timers::expiry(job, &status)).then_some(Action::DeleteJob);
        return groups_to_end(observed.all(), None)
            .into_iter()
            .chain(unwanted.filter_map(delete))
            .chain(expiry)
            .collect();
    }
    if ending::ending(observed).is_some() {
        return Vec::new();
    }
    let current = (!status.roster.pods.is_empty()).then(|| objects::group_name(job, &status.roster));
    let mut actions = groups_to_end(observed.strays.iter(), current.as_deref());
    actions.extend(observed.strays.iter().filter_map(delete));
    if !status.roster.pods.is_empty() {
        let lacks = |object| !observed.others.contains(&object);
        actions.extend(lacks(Owned::Service).then_some(Action::CreateService));
        actions.extend(
            (has_network_policies && lacks(Owned::NetworkPolicy)).then_some(Action::CreateNetworkPolicy),
        );
    }
    // Before any replacement, whose readiness would let the next pod go.
    actions.extend(write_budget(&status, observed));
    // Also before, since the survivors must hear of a loss even if its replacement is refused.
    actions.extend(publish_roster(job, &status.roster, observed, now));
    actions.extend(create_missing(job, &status.roster, observed, now));
    actions.extend(request_memory(job, &status.roster, observed));
    actions
}

/// When time alone will change a decision.
pub fn look_again(
    job: &TrainingJob,
    status: &TrainingJobStatus,
    observed: &Observed,
    now: Timestamp,
) -> Option<Duration> {
    let of_pods = observed.all().map(|pod| blame::deadline(job, pod));
    let times = of_pods.chain(timers::all(job, status)).flatten().filter(|&at| at > now);
    times.min().and_then(|at| at.duration_since(now).try_into().ok())
}

/// Ends each gang of these pods, unless it is the `current` one or has been ended.
pub fn groups_to_end<'a>(pods: impl Iterator<Item = &'a PodView>, current: Option<&str>) -> Vec<Action> {
    // Kueue lets go of replaced pods first, so the mark goes on a newest one.
    let mut best = BTreeMap::new();
    for pod in pods {
        if let Some((group, is_marked)) =
            pod.group.as_ref().filter(|(group, _)| Some(group.as_str()) != current)
        {
            let candidate = (*is_marked, pod.made_for, &pod.name);
            best.entry(group).and_modify(|best| *best = candidate.max(*best)).or_insert(candidate);
        }
    }
    let unmarked = best.into_iter().filter(|(_, (is_marked, ..))| !is_marked);
    unmarked.map(|(group, (.., pod))| Action::EndGroup { group: group.clone(), pod: pod.clone() }).collect()
}

fn write_budget(status: &TrainingJobStatus, observed: &Observed) -> Option<Action> {
    let min_available = eviction::min_available(status);
    let written = observed.others.iter().find_map(|object| match object {
        Owned::DisruptionBudget(written) => Some(*written),
        _ => None,
    });
    (written.unwrap_or(0) != min_available).then_some(Action::WriteDisruptionBudget { min_available })
}

fn create_missing(
    job: &TrainingJob,
    roster: &RosterStatus,
    observed: &Observed,
    now: Timestamp,
) -> Vec<Action> {
    // Kueue would delete a replacement as one too many.
    let is_in_the_way = |pod: &PodView| !pod.stopped && !pod.node.is_empty();
    if objects::gang(job).is_some_and(|gang| gang.system == GangSystem::Kueue)
        && observed.strays.iter().any(is_in_the_way)
        || roster.retry_time.as_ref().is_some_and(|at| now < at.0)
    {
        return Vec::new();
    }
    let newcomers = (0..).zip(&roster.pods).filter(|(_, made_for)| **made_for > roster.generation);
    let missing = newcomers.filter(|(index, _)| observed.pod(*index).is_none());
    let pods: Vec<_> = missing.map(|(index, &generation)| Action::CreatePod { index, generation }).collect();
    // These are not watched, so they are made whenever a pod is about to need them, in case they were deleted.
    let is_due = !pods.is_empty() || observed.stalled().is_some();
    let claim = job.spec.gpu.as_ref().map(|_| Action::CreateClaimTemplate);
    let group = objects::group_api(job).map(|_| Action::CreateGroup);
    [Some(Action::CreateSecret), claim, group].into_iter().flatten().filter(|_| is_due).chain(pods).collect()
}

/// Only a running job knows the size of its state. One pod in each pass, so that a refusal costs one write.
fn request_memory(job: &TrainingJob, roster: &RosterStatus, observed: &Observed) -> Option<Action> {
    let bytes = roster.memory_bytes;
    let is_short = |pod: &&PodView| {
        pod.ready && pod.deleted.is_none() && pod.resizable_bytes.is_some_and(|has| has < bytes)
    };
    // A queue has admitted the pods at the size that they have.
    let pod = observed.pods.iter().find(is_short).filter(|_| objects::gang(job).is_none())?;
    Some(Action::RequestMemory { pod: pod.name.clone(), bytes })
}

fn publish_roster(
    job: &TrainingJob,
    recorded: &RosterStatus,
    observed: &Observed,
    now: Timestamp,
) -> Vec<Action> {
    let missing =
        Vec::from_iter((0..recorded.pods.len()).filter(|&at| recorded.pods[at] > recorded.generation));
    let members = Vec::from_iter(observed.pods.iter().filter(|pod| pod.made_for <= recorded.generation));
    // A replacement may never come, so the others are told to write a checkpoint. An earlier release, which
    // never says whether it can hand over, would not understand.
    let can_save = job.spec.keeps_copies()
        && job.spec.checkpoint.is_some()
        && recorded.can_hand_over.is_some()
        && !observed.strays.iter().any(|pod| blame::may_be_saving(job, pod, now));
    let is_due = members.len() + missing.len() == recorded.pods.len() && (missing.is_empty() || can_save);
    let Some(roster) =
        objects::roster(job, recorded, &members, missing, members::is_stopping(job)).filter(|_| is_due)
    else {
        return Vec::new();
    };
    let digest = objects::digest(&roster);
    let untold = members.iter().filter(|pod| pod.roster.as_ref() != Some(&digest));
    let mut actions: Vec<_> =
        untold.map(|pod| Action::AnnounceRoster { pod: pod.name.clone(), digest: digest.clone() }).collect();
    if !actions.is_empty() || !observed.others.contains(&Owned::Roster) {
        actions.insert(0, Action::WriteRoster(roster.into()));
    }
    actions
}
