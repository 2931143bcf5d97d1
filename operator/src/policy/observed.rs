//! What decisions are made from.

use std::net::IpAddr;

use shardkeep_crds::{TrainingJob, TrainingJobStatus};

use crate::view::{Owned, PodView, State};

/// What exists of a job.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// Those that the status lists, in index order.
    pub pods: Vec<PodView>,
    /// Those that have been replaced.
    pub strays: Vec<PodView>,
    pub others: Vec<Owned>,
}

impl Observed {
    pub fn new(job: &TrainingJob, pods: Vec<PodView>, others: Vec<Owned>) -> Self {
        let listed = recorded(job).roster.pods;
        let (mut pods, strays): (Vec<_>, _) =
            pods.into_iter().partition(|pod| listed.get(pod.index as usize) == Some(&pod.made_for));
        pods.sort_by_key(|pod| pod.index);
        Self { pods, strays, others }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &PodView> {
        self.pods.iter().chain(&self.strays)
    }

    pub(super) fn pod(&self, index: u32) -> Option<&PodView> {
        self.pods.get(self.pods.binary_search_by_key(&index, |pod| pod.index).ok()?)
    }

    /// Pod 0 is worth waiting for at an ending, since its outcome has the metrics and the checkpoint.
    pub(super) fn first_is_running(&self) -> bool {
        self.pod(0).is_some_and(|pod| {
            pod.trainer == State::Running && pod.deleted.is_none() && pod.silent_since.is_none()
        })
    }

    /// A pod that has a node, and does not say why it has not started. Its events may.
    pub fn stalled(&self) -> Option<&PodView> {
        self.pods
            .iter()
            .find(|pod| !pod.node.is_empty() && pod.ip.is_none() && pod.obstacle.is_none() && !pod.stopped)
    }

    /// Where pod `index`'s sidecar can be reached, if it can.
    pub fn sidecar_ip(&self, index: u32) -> Option<IpAddr> {
        self.pod(index).filter(|pod| pod.sidecar == State::Running && pod.deleted.is_none())?.ip
    }

    /// The address of each of so many sidecars, once all of them run.
    pub(super) fn sidecar_ips(&self, count: usize) -> Option<Vec<IpAddr>> {
        (0..count as u32).map(|index| self.sidecar_ip(index)).collect()
    }
}

/// The status as it was last written.
pub fn recorded(job: &TrainingJob) -> TrainingJobStatus {
    job.status.clone().unwrap_or_default()
}
