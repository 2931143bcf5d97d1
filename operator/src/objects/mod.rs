//! The objects that a job owns, as JSON, which keeps the template fields that no Rust type knows.

mod checkpoint;
mod claims;
mod common;
mod gang;
mod gpu;
mod log;
mod placement;
mod pod;
mod resources;

use std::net::{Ipv4Addr, SocketAddr};

use hmac::{Hmac, Mac};
use k8s_openapi::ByteString;
use kube::ResourceExt;
use serde_json::{Value, json};
use sha2::Sha256;
use shardkeep_crds::{RosterStatus, TrainingJob};
use shardkeep_pod::{Past, Policy, Roster};

pub use common::shared_name;
pub use gang::{gang, group_api, group_name, pod_group};
pub use gpu::claim_template;
pub use log::kept_log;
pub use pod::{RuntimeDefaults, has_long_grace, pod, with_restart_rule};
pub use resources::with_trainers_limits;

use self::common::metadata;
use crate::names::{JOB_LABEL, MASTER_PORT, PEER_PORT, ROSTER_KEY, SECRET_KEY, STATUS_PORT};
use crate::view::PodView;

/// Gives pod `i` the DNS name `NAME-i.NAME`, for the user's own tools. The runtime uses no DNS.
pub fn service(job: &TrainingJob) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata(job, &job.name_any()),
        "spec": {"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {JOB_LABEL: job.name_any()}},
    })
}

/// Lets in the job's own pods, and `status_readers` as far as the sidecars' status and metrics.
pub fn network_policy(job: &TrainingJob, status_readers: &Value) -> Value {
    let own = json!({"matchLabels": {JOB_LABEL: job.name_any()}});
    let ingress =
        json!([{"from": [{"podSelector": own}]}, {"from": status_readers, "ports": [{"port": STATUS_PORT}]}]);
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": metadata(job, &shared_name(job)),
        "spec": {"podSelector": own, "policyTypes": ["Ingress"], "ingress": ingress},
    })
}

/// Refuses any eviction that would leave fewer ready pods than this.
pub fn disruption_budget(job: &TrainingJob, min_available: u32) -> Value {
    json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": metadata(job, &shared_name(job)),
        "spec": {"minAvailable": min_available, "selector": {"matchLabels": {JOB_LABEL: job.name_any()}}},
    })
}

/// What sidecars prove to each other. It follows from the operator's `key`, so that one which is made again is the
/// same that the running sidecars have.
pub fn secret(job: &TrainingJob, key: &Hmac<Sha256>) -> Value {
    let derived = key.clone().chain_update(job.uid().unwrap_or_default()).finalize().into_bytes();
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": metadata(job, &shared_name(job)),
        "immutable": true,
        "data": {SECRET_KEY: ByteString(derived.to_vec())},
    })
}

/// The roster of these pods, in index order, with gaps for the `missing`. `None` if there are none, or one has no
/// address.
pub fn roster(
    job: &TrainingJob,
    recorded: &RosterStatus,
    members: &[&PodView],
    missing: Vec<usize>,
    suspends: bool,
) -> Option<Roster> {
    members.first()?;
    let (gap, mut pods) =
        (PodView { ip: Some(Ipv4Addr::UNSPECIFIED.into()), ..PodView::default() }, members.to_vec());
    missing.iter().for_each(|&index| pods.insert(index.min(pods.len()), &gap));
    let mut policy = Policy { suspends, missing, ..job.spec.policy() };
    for (told, given) in policy.checkpoint.iter_mut().zip(&job.spec.checkpoint) {
        told.uri = checkpoint::uri(given);
    }
    Some(Roster {
        generation: recorded.generation,
        master: SocketAddr::new(pods.first()?.ip?, MASTER_PORT),
        peers: pods.iter().map(|pod| Some(SocketAddr::new(pod.ip?, PEER_PORT))).collect::<Option<_>>()?,
        names: pods.iter().map(|pod| pod.name.clone()).collect(),
        nodes: pods.iter().map(|pod| pod.node.clone()).collect(),
        // Whoever can read the uid can read the job's status too.
        status_token: job.uid(),
        past: Past {
            step: recorded.step,
            restarts: recorded.restarts,
            checkpoint: recorded.checkpoint.clone(),
        },
        policy,
    })
}

/// Differs between any two rosters that a pod may be told of in turn.
pub fn digest(roster: &Roster) -> String {
    format!("{}-{:08x}", roster.generation, crc32fast::hash(json!(roster.policy).to_string().as_bytes()))
}

/// One object for all pods, so the cost of a roster grows only with their number.
pub fn config_map(job: &TrainingJob, roster: &Roster) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": metadata(job, &shared_name(job)),
        "data": {ROSTER_KEY: json!(roster).to_string()},
    })
}
