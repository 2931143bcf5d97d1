use serde_json::{Value, json};
use shardkeep_crds::Phase;

use super::{World, failed};
use crate::objects::pod_group;
use crate::policy::Action::{CreateGroup, CreatePod, EndGroup};

const GROUP: &str = "shardkeep-abcde-12345-1";

fn in_gang(gang: Value) -> World {
    let mut world = World::new();
    world.job.spec.gang = serde_json::from_value(gang).unwrap();
    world.job.spec.recovery.peer_copies = 1;
    world
}

#[test]
fn volcano_and_coscheduling_get_a_group_before_the_pods_that_name_it() {
    for (gang, spec, scheduler, key) in [
        (
            json!({"system": "volcano", "queue": "q"}),
            json!({"minMember": 2, "queue": "q", "minResources": {}}),
            "volcano",
            "/annotations/scheduling.k8s.io~1group-name",
        ),
        (
            json!({"system": "coscheduling"}),
            json!({"minMember": 2, "minResources": {}}),
            "scheduler-plugins-scheduler",
            "/labels/scheduling.x-k8s.io~1pod-group",
        ),
    ] {
        let mut world = in_gang(gang);
        assert!(matches!(world.actions()[..], [.., CreateGroup, CreatePod { .. }, CreatePod { .. }]));
        let group = pod_group(&world.job, &world.job.status.as_ref().unwrap().roster).unwrap();
        assert_eq!((&group["metadata"]["name"], &group["spec"]), (&json!(GROUP), &spec));
        world.settle();
        assert_eq!(world.pods[1]["metadata"].pointer(key).unwrap(), GROUP);
        assert_eq!(world.pods[1]["spec"]["schedulerName"], scheduler);
    }
}

#[test]
fn under_kueue_a_replacement_waits_for_the_old_pod_and_joins_its_group() {
    let mut world = in_gang(json!({"system": "kueue", "queue": "q"}));
    world.settle();
    world.delete(1);
    world.settle();
    assert_eq!(world.pods.len(), 2);
    world.pods[1]["status"]["phase"] = json!("Failed");
    world.settle();
    let metadata = &world.pods[2]["metadata"];
    assert_eq!(metadata["labels"]["kueue.x-k8s.io/queue-name"], "q");
    assert_eq!(metadata["labels"]["kueue.x-k8s.io/pod-group-name"], GROUP);
    assert_eq!(metadata["annotations"]["kueue.x-k8s.io/pod-group-total-count"], "2");
}

#[test]
fn a_gang_is_ended_once_when_its_job_ends_or_is_resized() {
    let ends = EndGroup { group: GROUP.into(), pod: "gpt2-1-abcde-1".into() };
    let mut world = in_gang(json!({"system": "kueue", "queue": "q"}));
    world.settle();
    *world.trainer(0) = failed("TrainerFailed", "");
    world.record();
    assert_eq!((world.actions(), world.settle(), world.actions()), (vec![ends.clone()], None, vec![]));

    let mut world = in_gang(json!({"system": "volcano"}));
    world.obey();
    world.job.spec.replicas = 3;
    world.record();
    assert_eq!(world.actions()[0], ends);
    world.settle();
    assert_eq!(
        world.pods[2]["metadata"]["annotations"]["scheduling.k8s.io/group-name"],
        "shardkeep-abcde-12345-2"
    );
}

#[test]
fn a_group_asks_for_all_that_its_pods_request() {
    let mut world = in_gang(json!({"system": "volcano"}));
    let spec = &mut world.job.spec;
    spec.runtime.resources = serde_json::from_value(json!({"requests": {"memory": "1k"}})).unwrap();
    spec.template.as_mut().unwrap().spec.containers[0].resources =
        serde_json::from_value(json!({"requests": {"cpu": "250m"}, "limits": {"cpu": 4, "memory": "2e3"}}))
            .unwrap();
    let group = pod_group(&world.job, &world.job.status.as_ref().unwrap().roster).unwrap();
    assert_eq!(group["spec"]["minResources"], json!({"cpu": "500m", "memory": "6000000m"}));
}

#[test]
fn kueues_label_on_the_job_makes_a_gang_whose_time_limits_wait_in_the_queue() {
    let mut world = World::new();
    world.job.metadata.labels = Some([("kueue.x-k8s.io/queue-name".into(), "q".into())].into());
    (world.job.spec.active_deadline_seconds, world.job.spec.start_deadline_seconds) = (Some(5), Some(5));
    world.job.status = None;
    world.record();
    world.obey();
    let labels = &world.pods[1]["metadata"]["labels"];
    assert_eq!(
        json!([labels["kueue.x-k8s.io/queue-name"], labels["kueue.x-k8s.io/pod-group-pod-index"]]),
        json!(["q", "1"])
    );
    let gated =
        json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"}]});
    world.pods[1]["status"] = gated;
    for (seconds, is_admitted, phase) in [
        (0, false, Phase::Pending),
        (100, false, Phase::Pending),
        (100, true, Phase::Pending),
        (105, true, Phase::Failed),
    ] {
        if is_admitted {
            world.pods[1]["status"] = json!({});
        }
        world.seconds = seconds;
        assert_eq!(world.record().phase, phase, "{seconds}");
    }
}
