use serde_json::json;
use shardkeep_pod::Progress;

use super::{World, assert_holds, failed, job, pod_of};
use crate::policy::Action::DeletePod;
use crate::view::Owned;

/// How many pods the disruption budget keeps, once it has been written.
fn kept(world: &mut World) -> u32 {
    world.settle();
    if let Owned::DisruptionBudget(pods) = world.others[0] { pods } else { 0 }
}

#[test]
fn pods_go_one_at_a_time_each_after_the_last_has_been_replaced() {
    let mut world = World::with_checkpoint();
    assert_eq!(kept(&mut world), 1);
    world.delete(1);
    assert_eq!(kept(&mut world), 2);
    world.pods.remove(1);
    assert_eq!(kept(&mut world), 2);
    assert_holds(&world.says("Evictable"), &["Recovering"]);
    world.step_to(21);
    assert_eq!(kept(&mut world), 1);
}

#[test]
fn a_job_that_could_not_survive_keeps_every_pod_and_says_what_to_set() {
    let axes = |outer, inner| json!([{"name": "a", "role": outer}, {"name": "b", "role": inner, "size": 2}]);
    let copies = json!({"peerCopies": 1});
    for (mut spec, pods, words) in [
        (json!({"replicas": 1, "recovery": copies}), 1, "set checkpoint"),
        (json!({"replicas": 1, "checkpoint": {"uri": "s3://a/b"}}), 0, "Recoverable"),
        (json!({"replicas": 3, "recovery": copies}), 2, "Recoverable"),
        (
            json!({"replicas": 2, "ranksPerPod": 2, "processGroups": axes("replicate", "shard")}),
            1,
            "Recoverable",
        ),
        (
            json!({"replicas": 2, "ranksPerPod": 2, "processGroups": axes("model", "replicate"), "recovery": copies}),
            2,
            "set checkpoint",
        ),
    ] {
        let mut world = World::new();
        spec["template"] = json!(world.job.spec.template);
        world.job = job(spec);
        assert_eq!(kept(&mut world), pods);
        assert_holds(&world.says("Evictable"), &[words]);
    }
}

#[test]
fn a_store_that_fails_protects_nothing() {
    let mut world = World::new();
    world.job.spec.replicas = 1;
    world.job.spec.checkpoint = serde_json::from_value(json!({"uri": "s3://a/b"})).unwrap();
    world.settle();
    let generation = world.record().roster.generation;
    world.reports.progress =
        Some(Progress { generation, checkpoint_error: Some("full".into()), ..Progress::default() });
    assert_eq!(kept(&mut world), 1);
    assert_holds(&world.says("Evictable"), &["WouldLoseState", "checkpoints fail"]);
}

#[test]
fn the_long_grace_period_lasts_only_while_there_is_state_to_save() {
    let mut world = World::with_checkpoint();
    assert_eq!(pod_of(&world.job, 0)["spec"]["terminationGracePeriodSeconds"], 900);
    world.delete(1);
    world.pods[1]["metadata"]["annotations"] = pod_of(&world.job, 1)["metadata"]["annotations"].clone();
    world.pods[1]["metadata"]["deletionGracePeriodSeconds"] = json!(900);
    world.settle();
    assert_eq!(world.pods.len(), 3);
    *world.trainer(1) = failed("Interrupted", "");
    assert!(world.actions().contains(&DeletePod { pod: "gpt2-1-abcde-1".into(), force: false }));

    world
        .job
        .spec
        .template
        .as_mut()
        .unwrap()
        .spec
        .rest
        .insert("terminationGracePeriodSeconds".into(), json!(60));
    let pod = pod_of(&world.job, 1);
    assert_eq!(pod["spec"]["terminationGracePeriodSeconds"], 60);
    world.pods[1]["metadata"]["annotations"] = pod["metadata"]["annotations"].clone();
    assert_eq!(world.actions(), []);
}

fn default_job(can_hand_over: Option<bool>) -> World {
    let mut world = World::training();
    world.reports.progress = Some(Progress { generation: 1, step: 3, can_hand_over, ..Progress::default() });
    world.settle();
    world.reports.progress = None;
    world
}

#[test]
fn a_default_job_lets_a_pod_go_only_if_the_others_can_take_its_state() {
    for (can_hand_over, pods, words) in
        [(Some(true), 1, "Recoverable"), (Some(false), 2, "more memory"), (None, 2, "peerCopies")]
    {
        let mut world = default_job(can_hand_over);
        assert_eq!(kept(&mut world), pods);
        assert_holds(&world.says("Evictable"), &[words]);
    }
}

#[test]
fn its_pod_is_replaced_if_it_had_notice_and_another_is_left() {
    let mut world = default_job(Some(true));
    world.delete(1);
    *world.trainer(1) = failed("Interrupted", "");
    assert_eq!(world.settle().unwrap().generation, 2);
    let harms: [fn(&mut World); 2] =
        [|world| world.pods.clear(), |world| *world.trainer(1) = failed("PodLost", "")];
    for harm in harms {
        let mut world = default_job(Some(true));
        harm(&mut world);
        assert_holds(&world.says("Failed"), &["StateLost"]);
    }
}

#[test]
fn a_checkpoint_that_is_added_opens_the_budget_only_once_the_pods_have_written_to_it() {
    let mut world = World::new();
    world.job.spec.replicas = 1;
    world.settle();
    let generation = world.record().roster.generation;
    world.job.spec.checkpoint = serde_json::from_value(json!({"uri": "gs://a/b"})).unwrap();
    for (can, error, pods, words) in [
        (false, None, 1, "yet to test"),
        (false, Some("403"), 1, "checkpoints fail"),
        (true, None, 0, "Recoverable"),
    ] {
        let (can_hand_over, checkpoint_error) = (Some(can), error.map(String::from));
        world.reports.progress =
            Some(Progress { generation, step: 1, can_hand_over, checkpoint_error, ..Progress::default() });
        assert_eq!(kept(&mut world), pods);
        assert_holds(&world.says("Evictable"), &[words]);
    }
}
