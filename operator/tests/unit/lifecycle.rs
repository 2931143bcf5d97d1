use std::time::Duration;

use serde_json::json;
use shardkeep_crds::Phase;
use shardkeep_pod::{MAX_METRICS, Progress};

use super::{World, assert_holds, failed};
use crate::policy::Action::{
    AnnounceRoster, CreatePod, CreateSecret, CreateService, DeletePod, RequestMemory, WriteDisruptionBudget,
    WriteRoster,
};
use crate::policy::{announcements, look_again, reason};
use crate::view::Cause;

#[test]
fn a_new_job_gets_its_service_and_secret_before_its_pods() {
    let expected = [
        CreateService,
        CreateSecret,
        CreatePod { index: 0, generation: 1 },
        CreatePod { index: 1, generation: 1 },
    ];
    assert_eq!(World::new().actions(), expected);
}

#[test]
fn a_pod_that_goes_before_the_start_is_made_again() {
    let mut world = World::launched();
    world.delete(0);
    assert_eq!(
        (world.record().phase, world.actions()),
        (Phase::Pending, vec![CreateSecret, CreatePod { index: 0, generation: 2 }])
    );
}

#[test]
fn the_roster_is_published_only_after_the_start_is_recorded() {
    let mut world = World::launched();
    assert_eq!(world.actions(), []);
    assert_eq!(world.record().roster.generation, 1);
    let actions = world.actions();
    let [WriteDisruptionBudget { .. }, WriteRoster(roster), AnnounceRoster { .. }, AnnounceRoster { .. }] =
        &actions[..]
    else {
        panic!("{actions:?}")
    };
    let peers = ["10.0.1.0:29402", "10.0.1.1:29402"];
    assert_eq!(json!((roster.generation, &roster.peers, roster.master)), json!([1, peers, "10.0.1.0:29500"]));
    assert_eq!(json!((&roster.names, &roster.nodes)), json!([world.names(), ["192.168.0.0", "192.168.0.1"]]));
}

#[test]
fn a_quiet_job_causes_no_writes() {
    let mut world = World::training();
    let status = world.record();
    assert_eq!((status.phase, status.ready_pods, status.observed_generation), (Phase::Running, 2, 1));
    world.seconds += 3600;
    assert_eq!((world.actions(), world.record()), (vec![], status));
}

#[test]
fn a_pending_job_says_what_it_waits_for() {
    let mut world = World::launched();
    *world.trainer(1) = json!({"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}});
    assert_eq!(world.says("Running"), "ImagePullBackOff: pod gpt2-1-abcde-1: container main: no such image");
    let unplaced =
        json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "full"});
    world.pods[0]["status"] = json!({"conditions": [unplaced]});
    assert_eq!(world.says("Running"), "Unschedulable: pod gpt2-0-abcde-1: full");
}

#[test]
fn a_quota_holds_the_job_and_an_invalid_template_fails_it() {
    let mut world = World::new();
    world.reports.refusal = Some(Cause::new(reason::BLOCKED, "over quota"));
    assert_eq!((world.says("Running"), world.record().phase), ("Blocked: over quota".into(), Phase::Pending));
    world.reports.refusal = Some(Cause::new(reason::INVALID_TEMPLATE, "no image"));
    assert_eq!(world.says("Failed"), "InvalidTemplate: no image");
    assert_eq!(world.actions(), []);
}

#[test]
fn progress_is_bounded_and_never_goes_back() {
    let mut world = World::training();
    let metrics = (0..100).map(|n| (format!("{n}{}", "é".repeat(500)), "9".repeat(500))).collect();
    world.reports.progress = Some(Progress { generation: 1, step: 7, metrics, ..Progress::default() });
    let status = world.record();
    assert!(status.metrics.len() == MAX_METRICS && json!(status).to_string().len() < 2304);
    world.reports.progress = Some(Progress::default());
    assert_eq!(world.record(), status);
}

#[test]
fn the_plan_and_the_bandwidth_stay_in_the_status_until_a_pod_reports_others() {
    let mut world = World::training();
    for (reported, shown) in [(Some("4Mi"), "4Mi"), (None, "4Mi"), (Some("2Mi"), "2Mi")] {
        let (plan, bandwidth) = (reported.map(String::from), reported.map(|size| format!("of {size}")));
        world.reports.progress = Some(Progress { generation: 1, plan, bandwidth, ..Progress::default() });
        let status = world.record();
        assert_eq!(status.plan.as_deref(), Some(shown));
        assert_eq!(status.bandwidth, Some(format!("of {shown}")));
    }
}

#[test]
fn only_a_new_reason_is_an_event() {
    let mut world = World::training();
    let before = world.record();
    world.reports.progress =
        Some(Progress { generation: 1, step: 1, waiting: Some("rank 1".into()), ..Progress::default() });
    assert_holds(&world.says("Running"), &["waiting: rank 1"]);
    assert_eq!(announcements(&before, &world.record()), []);
    world.delete(1);
    let after = world.record();
    assert_eq!(
        Vec::from_iter(
            announcements(&before, &after).iter().map(|(cause, is_bad)| (cause.reason.as_str(), *is_bad))
        ),
        [("StateLost", true)]
    );
}

#[test]
fn pods_that_outlast_the_job_are_deleted_after_a_grace_and_stopped_ones_are_kept() {
    let mut world = World::training();
    *world.trainer(0) = failed("TrainerFailed", "");
    world.pods[0]["status"]["phase"] = json!("Failed");
    let status = world.record();
    world.seconds += 14;
    assert_eq!(world.actions(), []);
    assert_eq!(look_again(&world.job, &status, &world.observed(), world.now()), Some(Duration::from_secs(1)));
    world.seconds += 1;
    assert_eq!(world.actions(), [DeletePod { pod: "gpt2-1-abcde-1".into(), force: false }]);
    world.pods.clear();
    assert_eq!((world.actions(), world.record()), (vec![], status));
}

#[test]
fn deleted_objects_are_made_again_and_hold_up_no_job_that_has_started() {
    let mut world = World::with_checkpoint();
    world.others.clear();
    let actions = world.actions();
    assert!(
        matches!(actions[..], [CreateService, WriteDisruptionBudget { .. }, WriteRoster(_)]),
        "{actions:?}"
    );
    assert!(!CreateSecret.is_required(&world.job) && CreateSecret.is_required(&World::new().job));
    world.settle();
    world.pods[1]["status"] = json!({"hostIP": "192.168.0.1"});
    assert!(world.actions().contains(&CreateSecret));
}

#[test]
fn a_sidecar_requests_the_memory_that_it_holds() {
    let mut world = World::training();
    world.pods[1]["status"]["qosClass"] = json!("Burstable");
    world.reports.progress =
        Some(Progress { generation: 1, host_bytes: (3 << 30) + 5, ..Progress::default() });
    world.record();
    assert_eq!(world.actions(), [RequestMemory { pod: "gpt2-1-abcde-1".into(), bytes: 3 << 30 }]);
    world.pods[1]["spec"]["initContainers"][1]["resources"] = json!({"requests": {"memory": "3Gi"}});
    assert_eq!(world.actions(), []);
}
