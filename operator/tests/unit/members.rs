use std::time::Duration;

use serde_json::json;
use shardkeep_crds::Phase;

use super::{World, assert_holds, ended, failed, pod_for};
use crate::objects::with_restart_rule;
use crate::policy::Action::{CreatePod, CreateSecret, DeletePod, WriteDisruptionBudget, WriteRoster};
use crate::policy::{self, look_again};
use crate::view::Cause;

#[test]
fn an_evicted_pod_is_replaced_for_free_but_only_once_it_has_written_its_checkpoint() {
    let mut world = World::with_checkpoint();
    world.job.spec.recovery.max_restarts = 0;
    world.delete(1);
    assert_eq!(world.settle(), None);
    assert_holds(&world.says("Running"), &["gpt2-1-abcde-1 was deleted or evicted"]);
    *world.trainer(1) = failed("Interrupted", "SIGTERM");
    let roster = world.settle().unwrap();
    assert_eq!(json!((roster.generation, roster.names)), json!([2, ["gpt2-0-abcde-1", "gpt2-1-abcde-2"]]));
    assert_eq!((roster.past.step, world.record().restarts, world.record().phase), (20, 1, Phase::Running));
}

#[test]
fn a_pod_on_a_dead_node_is_given_up_on_time_and_deleted_by_force() {
    let mut world = World::with_checkpoint();
    world.pods[0]["status"]["conditions"] = json!([
        {"type": "ContainersReady", "status": "True"},
        {"type": "Ready", "status": "False", "lastTransitionTime": world.now()},
    ]);
    world.seconds += 29;
    let status = world.record();
    assert_eq!(look_again(&world.job, &status, &world.observed(), world.now()), Some(Duration::from_secs(1)));
    assert_eq!(world.actions(), []);
    world.seconds += 1;
    world.record();
    let replace = [
        DeletePod { pod: "gpt2-0-abcde-1".into(), force: true },
        WriteDisruptionBudget { min_available: 2 },
        CreateSecret,
        CreatePod { index: 0, generation: 2 },
    ];
    assert_eq!(world.actions(), replace);
}

#[test]
fn sidecars_that_keep_dying_at_one_step_use_up_the_budget() {
    let mut world = World::with_checkpoint();
    for _ in 0..4 {
        assert_eq!(world.record().phase, Phase::Running);
        world.sidecar(1)["lastState"] = ended(137, "OOMKilled", "");
        world.record();
        world.seconds += 60;
        world.settle();
    }
    assert_holds(
        &world.says("Failed"),
        &["RuntimeFailed", "maxRestarts", "spec.runtime.resources.limits.memory"],
    );
}

#[test]
fn a_killed_trainer_container_that_kubelet_restarts_is_no_loss() {
    let mut world = World::at_step(20);
    world.pods[1] = with_restart_rule(&world.job, &world.pods[1]).unwrap();
    *world.trainer(1) = ended(137, "OOMKilled", "");
    assert_eq!((world.settle(), world.record().roster.pods), (None, vec![1, 1]));
    // An API server with the feature gate off has dropped the rule, so nothing will restart the container.
    world.pods[1]["spec"]["containers"][0].as_object_mut().unwrap().remove("restartPolicyRules");
    assert_holds(&world.says("Failed"), &["raise its resources.limits.memory"]);
}

#[test]
fn suspending_and_resizing_keep_the_pods_until_they_have_a_checkpoint() {
    let mut world = World::with_checkpoint();
    world.job.spec.suspend = true;
    assert!(world.settle().unwrap().policy.suspends && world.pods.len() == 2);
    *world.trainer(0) = failed("Stopped", "");
    world.settle();
    assert_eq!(
        (world.says("Suspended"), world.pods.len()),
        ("Suspended: the job waits at step 20".into(), 0)
    );

    assert!(!world.record().roster.is_live);

    (world.job.spec.suspend, world.job.spec.replicas) = (false, 3);
    let roster = world.settle().unwrap();
    assert_eq!((roster.peers.len(), roster.past.step, roster.policy.suspends), (3, 20, false));
    assert_eq!((world.record().restarts, world.record().phase), (0, Phase::Running));
}

#[test]
fn a_job_with_no_checkpoint_is_never_stopped_but_one_that_has_not_started_is() {
    let mut world = World::at_step(20);
    world.job.spec.replicas = 3;
    assert_eq!((world.settle(), world.pods.len()), (None, 2));
    let mut world = World::launched();
    world.job.spec.suspend = true;
    assert_eq!((world.settle(), world.pods.len(), world.record().phase), (None, 0, Phase::Suspended));
}

#[test]
fn a_checkpoint_folder_needs_a_volume_which_may_be_the_trainers() {
    let mut world = World::new();
    world.job.spec.checkpoint = serde_json::from_value(json!({"uri": "/data/gpt2"})).unwrap();
    assert_holds(&pod_for(&world.job, 0, 1).unwrap_err(), &["set checkpoint.volume"]);
    let mounts = json!([{"name": "other", "mountPath": "/dat"}, {"name": "data", "mountPath": "/data"}]);
    world.job.spec.template.as_mut().unwrap().spec.containers[0]
        .rest
        .insert("volumeMounts".into(), mounts.clone());
    let pod = pod_for(&world.job, 0, 1).unwrap();
    assert_eq!(pod["spec"]["initContainers"][1]["volumeMounts"].as_array().unwrap().last(), Some(&mounts[1]));
    let volumes = json!([{"name": "data", "emptyDir": {}}]);
    world.job.spec.template.as_mut().unwrap().spec.rest.insert("volumes".into(), volumes);
    assert_holds(&pod_for(&world.job, 0, 1).unwrap_err(), &["no volume that outlives the pod"]);
}

#[test]
fn a_pod_has_one_volume_for_each_claim_and_what_was_read_only_stays_so() {
    let mut world = World::new();
    let volume = json!({"persistentVolumeClaim": {"claimName": "a"}});
    world.job.spec.checkpoint = serde_json::from_value(json!({"uri": "/a/gpt2", "volume": volume})).unwrap();
    let spec = &mut world.job.spec.template.as_mut().unwrap().spec;
    let data = json!({"name": "data", "persistentVolumeClaim": {"claimName": "a", "readOnly": true}});
    let other = json!({"name": "other", "persistentVolumeClaim": {"claimName": "b"}});
    spec.rest.insert("volumes".into(), json!([data, other]));
    spec.containers[0].rest.insert("volumeMounts".into(), json!([{"name": "data", "mountPath": "/data"}]));
    let pod = pod_for(&world.job, 0, 1).unwrap();
    let (volumes, mount) = (&pod["spec"]["volumes"], &pod["spec"]["containers"][0]["volumeMounts"][0]);
    assert_eq!(volumes[0], other);
    assert_eq!(volumes[1]["persistentVolumeClaim"], volume["persistentVolumeClaim"]);
    assert_eq!(*mount, json!({"name": volumes[1]["name"], "mountPath": "/data", "readOnly": true}));
}

#[test]
fn a_job_that_has_lost_every_copy_is_suspended_without_waiting_for_pods() {
    let mut world = World::with_checkpoint();
    (world.job.spec.recovery.peer_copies, world.job.spec.suspend) = (1, true);
    world.pods.clear();
    world.record();
    assert_eq!(world.record().phase, Phase::Suspended);
}

#[test]
fn a_policy_that_refuses_a_replacement_only_holds_the_job_up() {
    let mut world = World::with_checkpoint();
    world.pods.pop();
    world.reports.refusal = Some(Cause::new("InvalidTemplate", "denied"));
    assert_eq!(world.says("Running"), "Blocked: denied");
}

#[test]
fn a_fatal_code_counts_when_the_whole_container_is_killed() {
    let mut world = World::with_checkpoint();
    let rule = json!({"action": "FailJob", "onExitCodes": {"operator": "In", "values": [137]}});
    world.job.spec.pod_failure_policy = serde_json::from_value(json!({"rules": [rule]})).unwrap();
    assert_eq!(with_restart_rule(&world.job, &world.pods[1]), None);
    *world.trainer(1) = ended(137, "OOMKilled", "");
    assert_holds(&world.says("Failed"), &["PodFailurePolicy", "raise its resources.limits.memory"]);
}

#[test]
fn a_pod_whose_sidecar_answers_is_kept_however_long_its_node_is_silent() {
    let mut world = World::at_step(20);
    world.pods[0]["status"]["conditions"] = json!([
        {"type": "ContainersReady", "status": "True"},
        {"type": "Ready", "status": "False", "lastTransitionTime": world.now()},
    ]);
    world.seconds = 120;
    let last = Some(world.now());
    for (seconds, answers, phase) in
        [(200, true, Phase::Running), (149, false, Phase::Running), (150, false, Phase::Failed)]
    {
        world.seconds = seconds;
        let mut observed = world.observed();
        observed.pods[0].hear(answers, last);
        assert_eq!(policy::status(&world.job, &observed, &world.reports, world.now()).phase, phase);
    }
}

#[test]
fn a_replacement_gets_the_runtime_that_the_others_run() {
    let mut world = World::launched();
    world.pods[0]["spec"]["initContainers"][0]["image"] = json!("shardkeep:released");
    world.settle();
    world.pods.pop();
    world.settle();
    assert_eq!(world.pods[1]["spec"]["initContainers"][1]["image"], "shardkeep:released");
}

#[test]
fn survivors_with_copies_are_told_who_is_missing_once_it_has_stopped_saving() {
    let mut world = World::with_checkpoint();
    world.job.spec.recovery.peer_copies = 1;
    world.settle();
    world.job.status.as_mut().unwrap().roster.can_hand_over = Some(true);
    let written = |world: &mut World| {
        world.record();
        world.actions().into_iter().find_map(|action| match action {
            WriteRoster(roster) => Some(json!((roster.generation, roster.names, roster.policy.missing))),
            _ => None,
        })
    };
    world.delete(0);
    assert_eq!(written(&mut world), None);
    world.pods.remove(0);
    assert_eq!(written(&mut world), Some(json!([1, ["", "gpt2-1-abcde-1"], [0]])));
    let roster = world.settle().unwrap();
    assert_eq!((roster.generation, roster.policy.missing), (2, Vec::new()));
}
