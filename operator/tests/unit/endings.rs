use serde_json::json;
use shardkeep_crds::Phase;
use shardkeep_pod::Failure;

use super::{World, assert_holds, ended, failed, outcome};

#[test]
fn a_job_completes_with_the_first_pods_last_progress() {
    let mut world = World::training();
    *world.trainer(1) = ended(0, "Completed", "{}");
    assert_eq!(world.record().phase, Phase::Running);
    *world.trainer(0) = ended(0, "Completed", &outcome(None));
    let status = world.record();
    assert_eq!((status.phase, status.step, &*status.metrics["loss"]), (Phase::Complete, 20, "2.5"));
}

#[test]
fn a_pod_lost_after_every_rank_finished_does_not_fail_the_job() {
    let mut world = World::training();
    *world.trainer(1) = ended(0, "Completed", &outcome(None));
    world.pods.remove(0);
    assert_eq!(world.record().phase, Phase::Complete);
}

#[test]
fn a_trainers_failure_wins_over_its_echoes() {
    let mut world = World::training();
    *world.trainer(0) = failed("PodLost", "the sidecar is gone");
    *world.trainer(1) = failed("TrainerFailed", "rank 1: boom");
    world.sidecar(1)["state"] = ended(0, "Completed", "");
    assert_eq!(world.says("Failed"), "TrainerFailed: rank 1: boom");
}

#[test]
fn with_no_copy_a_deleted_pod_is_lost_state_however_its_trainer_ends() {
    let mut world = World::at_step(3);
    world.delete(1);
    *world.trainer(1) = ended(137, "Error", "");
    assert_holds(&world.says("Failed"), &["StateLost", "gpt2-1-abcde-1 was deleted"]);
}

#[test]
fn with_no_copy_a_pod_that_vanished_is_not_made_again() {
    let mut world = World::at_step(3);
    world.pods.clear();
    world.settle();
    assert!(world.pods.is_empty());
    assert_holds(&world.says("Failed"), &["StateLost", "pod 0 was deleted"]);
}

#[test]
fn with_no_copy_an_evicted_pod_is_lost_state() {
    let mut world = World::at_step(3);
    world.fail(0, "Evicted", "low on memory", true);
    assert_holds(&world.says("Failed"), &["StateLost", "Evicted", "low on memory"]);
}

#[test]
fn running_out_of_memory_names_the_limit_to_raise() {
    let mut world = World::at_step(3);
    world.sidecar(1)["lastState"] = ended(137, "OOMKilled", "");
    assert_holds(&world.says("Failed"), &["StateLost", "spec.runtime.resources.limits.memory"]);
    let mut world = World::at_step(3);
    *world.trainer(1) = ended(137, "OOMKilled", "loading");
    assert_holds(&world.says("Failed"), &["StateLost", "loading", "its resources.limits.memory"]);
}

#[test]
fn a_failure_before_the_start_is_not_lost_state() {
    let mut world = World::launched();
    world.sidecar(0)["lastState"] = ended(2, "Error", "unknown flag");
    assert_holds(&world.says("Failed"), &["RuntimeFailed", "unknown flag"]);
    let mut world = World::launched();
    let fetch = json!({"name": "fetch", "state": ended(22, "Error", "")});
    world.pods[1]["status"] = json!({"phase": "Failed", "initContainerStatuses": [fetch]});
    assert_holds(&world.says("Failed"), &["PodFailed", "init container fetch exited with code 22"]);
}

#[test]
fn an_outcome_that_kubelet_cut_short_is_still_read() {
    let whole = outcome(Some(Failure::new("UnevenSteps", "rank 3 said: \u{1b}[31m\"é\"\n\\ and more")));
    for end in (whole.find(" said").unwrap()..whole.len()).filter(|end| whole.is_char_boundary(*end)) {
        let mut world = World::training();
        *world.trainer(0) = ended(1, "Error", &whole[..end]);
        assert_holds(&world.says("Failed"), &["UnevenSteps: rank 3"]);
    }
}

#[test]
fn a_log_that_looks_like_success_does_not_hide_a_failure() {
    let mut world = World::at_step(3);
    *world.trainer(0) = ended(137, "Error", "{\"loss\": 1}");
    assert_holds(&world.says("Failed"), &["StateLost", "code 137"]);
}
