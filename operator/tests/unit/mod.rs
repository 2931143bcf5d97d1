//! The operator's pure parts. They are private, so `lib.rs` includes these tests as a module.

mod blame;
mod endings;
mod evictions;
mod gangs;
mod lifecycle;
mod members;
mod pods;
mod timers;

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use shardkeep_crds::{TrainingJob, TrainingJobStatus};
use shardkeep_pod::{Failure, Outcome, Progress, Roster};

use crate::names;
use crate::objects::{self, RuntimeDefaults};
use crate::policy::{self, Action, Observed, Reports};
use crate::view::{Owned, PodView};

fn job(spec: Value) -> TrainingJob {
    let metadata = json!({"name": "gpt2", "namespace": "ml", "uid": "abcde-12345", "generation": 1});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

fn pod_of(job: &TrainingJob, index: u32) -> Value {
    pod_for(job, index, 1).unwrap()
}

fn pod_for(job: &TrainingJob, index: u32, generation: u64) -> Result<Value, String> {
    let listen = [0, 0, 0, 0].into();
    let defaults = RuntimeDefaults { image: "shardkeep:dev".into(), pull_policy: "Never".into(), listen };
    objects::pod(job, index, generation, &defaults)
}

fn running() -> Value {
    json!({"running": {}})
}

fn ended(code: i32, reason: &str, message: &str) -> Value {
    json!({"terminated": {"exitCode": code, "reason": reason, "message": message}})
}

fn outcome(failure: Option<Failure>) -> String {
    let metrics = [("loss".into(), "2.5".into())].into();
    let progress = Progress { generation: 1, step: 20, metrics, ..Progress::default() };
    serde_json::to_string(&Outcome { progress, failure }).unwrap()
}

fn failed(reason: &str, message: &str) -> Value {
    ended(1, "Error", &outcome(Some(Failure::new(reason, message))))
}

/// A job of two pods, and the pods as the API server would hold them.
struct World {
    job: TrainingJob,
    pods: Vec<Value>,
    others: Vec<Owned>,
    reports: Reports,
    seconds: i64,
}

impl World {
    fn new() -> Self {
        let template = json!({"spec": {"containers": [{"name": "main", "command": ["train"]}]}});
        let job = job(json!({"replicas": 2, "template": template}));
        let mut world =
            Self { job, pods: Vec::new(), others: Vec::new(), reports: Reports::default(), seconds: 0 };
        world.record();
        world
    }

    /// Both pods exist and run, and the operator has yet to look.
    fn launched() -> Self {
        let mut world = Self::new();
        world.obey();
        world
    }

    fn training() -> Self {
        let mut world = Self::launched();
        world.settle();
        world
    }

    /// The same, once pod 0 has reported a step.
    fn at_step(step: u64) -> Self {
        let mut world = Self::training();
        world.reports.progress = Some(Progress { generation: 1, step, ..Progress::default() });
        world.record();
        world.reports.progress = None;
        world
    }

    /// The same at step 20, with a checkpoint.
    fn with_checkpoint() -> Self {
        let mut world = Self::at_step(20);
        world.job.spec.checkpoint =
            serde_json::from_value(json!({"uri": "/data/gpt2", "volume": {"nfs": {}}})).unwrap();
        assert_eq!(world.settle().unwrap().policy.checkpoint.unwrap().uri, "/checkpoints/gpt2");
        world
    }

    /// Pod 0 reports a step of the current generation.
    fn step_to(&mut self, step: u64) {
        let generation = self.record().roster.generation;
        self.reports.progress = Some(Progress { generation, step, ..Progress::default() });
        self.settle();
        self.reports.progress = None;
    }

    /// Carries out the actions, in a cluster whose pods start and go at once. Returns any roster that is written.
    fn obey(&mut self) -> Option<Roster> {
        let (mut written, named) = (None, |pod: &Value, name: &str| pod["metadata"]["name"] == name);
        for action in self.actions() {
            match action {
                Action::CreatePod { index, generation } => {
                    let mut pod = pod_for(&self.job, index, generation).unwrap();
                    pod["spec"]["nodeName"] = json!(format!("node-{generation}-{index}"));
                    pod["status"] = json!({
                        "phase": "Running",
                        "podIP": format!("10.0.{generation}.{index}"),
                        "hostIP": format!("192.168.0.{index}"),
                        "conditions": [{"type": "Ready", "status": "True"}],
                        "initContainerStatuses": [{"name": "shardkeep", "state": running()}],
                        "containerStatuses": [{"name": "main", "state": running()}],
                    });
                    self.pods.push(pod);
                }
                Action::AnnounceRoster { pod, digest } => {
                    let told = self.pods.iter_mut().find(|other| named(other, &pod)).unwrap();
                    told["metadata"]["annotations"][names::ROSTER_ANNOTATION] = json!(digest);
                }
                Action::DeletePod { pod, .. } => self.pods.retain(|other| !named(other, &pod)),
                Action::EndGroup { pod, .. } => {
                    let marked = self.pods.iter_mut().find(|other| named(other, &pod)).unwrap();
                    marked["metadata"]["annotations"][names::RETRIABLE_ANNOTATION] = json!("false");
                }
                Action::WriteRoster(roster) => {
                    self.others.push(Owned::Roster);
                    written = Some(*roster);
                }
                Action::CreateService => self.others.push(Owned::Service),
                Action::WriteDisruptionBudget { min_available } => {
                    self.others.insert(0, Owned::DisruptionBudget(min_available));
                }
                _ => {}
            }
        }
        written
    }

    /// Enough passes for nothing more to change. Returns the last roster that was written.
    fn settle(&mut self) -> Option<Roster> {
        let mut written = None;
        for _ in 0..6 {
            self.record();
            written = self.obey().or(written);
        }
        written
    }

    fn names(&self) -> Vec<&str> {
        self.pods.iter().filter_map(|pod| pod["metadata"]["name"].as_str()).collect()
    }

    fn trainer(&mut self, index: usize) -> &mut Value {
        &mut self.pods[index]["status"]["containerStatuses"][0]["state"]
    }

    fn sidecar(&mut self, index: usize) -> &mut Value {
        &mut self.pods[index]["status"]["initContainerStatuses"][0]
    }

    /// Kubelet has failed the pod, with `DisruptionTarget` if the cluster is to blame.
    fn fail(&mut self, index: usize, reason: &str, message: &str, is_disrupted: bool) {
        let notice =
            json!({"type": "DisruptionTarget", "status": "True", "reason": reason, "message": message});
        let conditions = Vec::from_iter(is_disrupted.then_some(notice));
        self.pods[index]["status"] =
            json!({"phase": "Failed", "reason": reason, "message": message, "conditions": conditions});
    }

    fn delete(&mut self, index: usize) {
        self.pods[index]["metadata"]["deletionTimestamp"] = json!("2030-01-01T00:00:00Z");
    }

    fn observed(&self) -> Observed {
        let view = |pod: &Value| PodView::of(&serde_json::from_value(pod.clone()).unwrap()).unwrap();
        Observed::new(&self.job, self.pods.iter().map(view).collect(), self.others.clone())
    }

    fn now(&self) -> Timestamp {
        Timestamp::from_second(self.seconds).unwrap()
    }

    fn actions(&self) -> Vec<Action> {
        policy::actions(&self.job, &self.observed(), false, self.now())
    }

    /// Writes the status, as a pass does.
    fn record(&mut self) -> TrainingJobStatus {
        let status = policy::status(&self.job, &self.observed(), &self.reports, self.now());
        self.job.status.insert(status).clone()
    }

    /// Records, and returns `Reason: message` of the condition.
    fn says(&mut self, type_: &str) -> String {
        let condition = self.record().conditions.into_iter().find(|c| c.type_ == type_).expect(type_);
        format!("{}: {}", condition.reason, condition.message)
    }
}

#[track_caller]
fn assert_holds(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} are not all in: {text}");
}
