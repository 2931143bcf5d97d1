//! The little that decisions need to know of a pod. Only this is cached, so big templates cost nothing.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateTerminated, ContainerStatus, Pod, PodCondition, PodStatus,
};
use k8s_openapi::jiff::Timestamp;
use kube::Resource;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use shardkeep_crds::quantity;

use crate::names::{
    GENERATION_LABEL, GROUP_ANNOTATION, INDEX_LABEL, INJECTOR, KILLED, LONG_GRACE_ANNOTATION,
    RETRIABLE_ANNOTATION, ROSTER_ANNOTATION, SHORT_GRACE_SECONDS, SIDECAR, TRAINER_ANNOTATION,
};

/// The reason of a [breakdown](PodView::breakdown) for which Kubernetes gives none.
pub const UNEXPLAINED: &str = "Unknown";

/// An object other than a pod that a job is seen to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owned {
    Service,
    NetworkPolicy,
    Roster,
    /// With its `minAvailable`.
    DisruptionBudget(u32),
}

/// A pod from the API server, with little of its spec.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Pod)]
pub struct WatchedPod {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: PodStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Spec {
    node_name: String,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Container {
    name: String,
    image: String,
    resources: Value,
    restart_policy_rules: Vec<IgnoredAny>,
}

/// One of a job's pods.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodView {
    pub name: String,
    pub index: u32,
    /// The generation that it was made for.
    pub made_for: u64,
    pub ip: Option<IpAddr>,
    /// The address of its node.
    pub node: String,
    pub node_name: String,
    /// The runtime's image.
    pub image: Option<String>,
    /// The bytes of memory that its sidecar requests, if that can be raised in place.
    pub resizable_bytes: Option<u64>,
    pub ready: bool,
    /// The end of its grace period, once it is deleted.
    pub deleted: Option<Timestamp>,
    /// The length of that period. With none, only a finalizer keeps it.
    pub grace_seconds: Option<i64>,
    pub has_long_grace: bool,
    /// Since when neither its node nor its sidecar has been heard from.
    pub silent_since: Option<Timestamp>,
    /// None of its containers will run again.
    pub stopped: bool,
    /// The digest of the roster that it was last told to look for.
    pub roster: Option<String>,
    /// Its gang, and whether it marks that as ended.
    pub group: Option<(String, bool)>,
    pub trainer: State,
    /// A sidecar that has ever ended counts as ended, because the next one starts empty.
    pub sidecar: State,
    /// What keeps it from starting.
    pub obstacle: Option<Cause>,
    /// Why it failed as a whole: an eviction, or an init container.
    pub breakdown: Option<Cause>,
    /// Why the cluster is taking it away, through no fault of its own.
    pub disruption: Option<Cause>,
}

/// How far a container has come.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Waiting,
    Running,
    Ended(Exit),
}

/// How a container ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Exit {
    pub code: i32,
    /// Kubelet's word for it, such as `OOMKilled`.
    pub reason: String,
    /// The termination message, or else the end of the log.
    pub message: String,
}

/// A condition's reason and message.
#[derive(Clone, Debug, PartialEq)]
pub struct Cause {
    pub reason: String,
    pub message: String,
}

impl Cause {
    pub fn new(reason: &str, message: impl Into<String>) -> Self {
        Self { reason: reason.to_owned(), message: message.into() }
    }
}

impl From<&ContainerStateTerminated> for Exit {
    fn from(ended: &ContainerStateTerminated) -> Self {
        Self { code: ended.exit_code, reason: text(&ended.reason), message: text(&ended.message) }
    }
}

impl std::fmt::Display for Exit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "exited with code {} ({})", self.code, self.reason)?;
        if self.message.is_empty() { Ok(()) } else { write!(f, ": {}", self.message.trim_end()) }
    }
}

impl PodView {
    /// `None` for a pod that the operator did not make.
    pub fn of(WatchedPod { metadata, spec, status }: &WatchedPod) -> Option<Self> {
        let annotation = |key: &str| metadata.annotations.as_ref()?.get(key);
        let container = |name: &str| containers(status).find(|container| container.name == name);
        let label = |key: &str| metadata.labels.as_ref()?.get(key);
        let stopped = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let specified =
            |name: &str| spec.containers.iter().chain(&spec.init_containers).find(|one| one.name == name);
        let trainer = annotation(TRAINER_ANNOTATION)?;
        // An API server whose feature gate is off drops the rule in silence.
        let is_restarted =
            !stopped && specified(trainer).is_some_and(|one| !one.restart_policy_rules.is_empty());
        let trainer = match container(trainer).map(|trainer| state(trainer.state.as_ref())) {
            Some(State::Ended(exit)) if exit.code == KILLED && is_restarted => State::Waiting,
            state => state.unwrap_or_default(),
        };
        // A sidecar with no container is in the trainer's, whose launcher says how it ended.
        let hosted = if trainer == State::Running { State::Running } else { State::Waiting };
        Some(Self {
            name: metadata.name.clone()?,
            index: label(INDEX_LABEL)?.parse().ok()?,
            made_for: label(GENERATION_LABEL)?.parse().ok()?,
            node: text(&status.host_ip),
            node_name: spec.node_name.clone(),
            image: specified(INJECTOR).map(|injector| injector.image.clone()),
            // A resize may not change a pod's class.
            resizable_bytes: (specified(SIDECAR)
                .filter(|_| status.qos_class.as_deref() == Some("Burstable")))
            .map(|sidecar| quantity(&sidecar.resources["requests"]["memory"]).unwrap_or(0.0) as u64),
            ip: status.pod_ip.as_ref().and_then(|ip| ip.parse().ok()),
            ready: condition(status, "Ready", "True").is_some(),
            deleted: metadata.deletion_timestamp.as_ref().map(|at| at.0),
            grace_seconds: metadata.deletion_grace_period_seconds,
            has_long_grace: annotation(LONG_GRACE_ANNOTATION).is_some(),
            silent_since: silent_since(status),
            stopped,
            roster: annotation(ROSTER_ANNOTATION).cloned(),
            group: annotation(GROUP_ANNOTATION)
                .map(|name| (name.clone(), annotation(RETRIABLE_ANNOTATION).is_some())),
            trainer,
            sidecar: container(SIDECAR).map_or(hosted, first_life),
            obstacle: obstacle(status),
            breakdown: breakdown(status),
            // The second is Kueue's.
            disruption: (["DisruptionTarget", "TerminationTarget"].iter())
                .find_map(|type_| condition(status, type_, "True"))
                .map(|found| Cause::new(&text(&found.reason), text(&found.message))),
        })
    }

    /// Takes in whether the sidecar of a pod whose node is silent answers, and when it `last` did.
    pub fn hear(&mut self, answers: bool, last: Option<Timestamp>) {
        self.silent_since = self.silent_since.max(last).filter(|_| !answers);
    }

    /// Whether it is using up a grace period that was meant for saving state, with none left to save.
    pub fn lingers(&self) -> bool {
        let is_long = self.has_long_grace && self.grace_seconds > Some(SHORT_GRACE_SECONDS.into());
        is_long && self.trainer != State::Running && !self.stopped
    }

    /// Whether it waits in a queue, such as Kueue's.
    pub fn is_gated(&self) -> bool {
        self.obstacle.as_ref().is_some_and(|obstacle| obstacle.reason == "SchedulingGated")
    }
}

fn text(field: &Option<String>) -> String {
    field.clone().unwrap_or_default()
}

fn containers(status: &PodStatus) -> impl Iterator<Item = &ContainerStatus> {
    status.init_container_statuses.iter().chain(&status.container_statuses).flatten()
}

fn state(state: Option<&ContainerState>) -> State {
    match state {
        Some(ContainerState { terminated: Some(ended), .. }) => State::Ended(ended.into()),
        Some(ContainerState { running: Some(_), .. }) => State::Running,
        _ => State::Waiting,
    }
}

fn first_life(container: &ContainerStatus) -> State {
    state(container.last_state.as_ref().filter(|last| last.terminated.is_some()).or(container.state.as_ref()))
}

fn condition<'a>(status: &'a PodStatus, type_: &str, value: &str) -> Option<&'a PodCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == type_ && condition.status == value)
}

/// Only the node controller marks a pod unready while its containers are ready, so no Node need be read.
fn silent_since(status: &PodStatus) -> Option<Timestamp> {
    let unready = condition(status, "ContainersReady", "True").and(condition(status, "Ready", "False"))?;
    let is_kubelets = unready.reason.as_deref() == Some("ReadinessGatesNotReady");
    unready.last_transition_time.as_ref().filter(|_| !is_kubelets).map(|at| at.0)
}

fn obstacle(status: &PodStatus) -> Option<Cause> {
    if let Some(unplaced) = condition(status, "PodScheduled", "False") {
        return Some(Cause::new(
            unplaced.reason.as_deref().unwrap_or("Unschedulable"),
            text(&unplaced.message),
        ));
    }
    containers(status).find_map(|container| {
        let waiting = container.state.as_ref()?.waiting.as_ref()?;
        let reason =
            waiting.reason.as_deref().filter(|r| !["ContainerCreating", "PodInitializing"].contains(r))?;
        Some(Cause::new(reason, format!("container {}: {}", container.name, text(&waiting.message))))
    })
}

fn breakdown(status: &PodStatus) -> Option<Cause> {
    if status.phase.as_deref() != Some("Failed") {
        return None;
    }
    if let Some(reason) = &status.reason {
        return Some(Cause::new(reason, text(&status.message)));
    }
    // Sidecars are killed when the trainer ends, which is no cause of anything.
    if status.container_statuses.iter().flatten().any(|container| first_life(container) != State::Waiting) {
        return None;
    }
    let failed =
        status.init_container_statuses.iter().flatten().rev().find_map(|container| {
            match first_life(container) {
                State::Ended(exit) if exit.code != 0 => {
                    Some(format!("init container {} {exit}", container.name))
                }
                _ => None,
            }
        });
    Some(
        failed.map_or_else(
            || Cause::new(UNEXPLAINED, "it had not started"),
            |how| Cause::new("InitFailed", how),
        ),
    )
}
