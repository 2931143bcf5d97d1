use serde_json::json;
use shardkeep_crds::Phase;

use super::{World, assert_holds, ended, failed};
use crate::policy::look_again;

#[test]
fn a_pod_that_the_cluster_takes_before_it_has_run_is_replaced_for_free() {
    let harms: [fn(&mut World); 4] = [
        |world| world.fail(1, "Terminated", "the node is shutting down", true),
        |world| world.fail(1, "Evicted", "the node was low on memory", true),
        |world| world.pods[1]["status"] = json!({"phase": "Failed"}),
        |world| {
            world.pods[1]["status"]["conditions"] = json!([{"type": "TerminationTarget", "status": "True"}]);
            *world.trainer(1) = ended(137, "Error", "");
        },
    ];
    for harm in harms {
        let mut world = World::launched();
        world.job.spec.recovery.max_restarts = 0;
        harm(&mut world);
        world.settle();
        assert_eq!((world.record().phase, world.names()[1]), (Phase::Running, "gpt2-1-abcde-2"));
    }
}

#[test]
fn a_notice_of_disruption_alone_loses_no_pod() {
    let mut world = World::at_step(3);
    world.pods[1]["status"]["conditions"] = json!([{"type": "DisruptionTarget", "status": "True"}]);
    assert_eq!((world.settle(), world.record().phase), (None, Phase::Running));
}

#[test]
fn a_pod_over_its_own_storage_limit_fails_the_job_by_name() {
    let mut world = World::with_checkpoint();
    world.fail(1, "Evicted", "Pod ephemeral local storage usage exceeds the total limit", false);
    assert_holds(&world.says("Failed"), &["PodFailed", "gpt2-1-abcde-1", "ephemeral local storage"]);
}

#[test]
fn replacements_avoid_bad_nodes_wait_ever_longer_and_use_the_budget() {
    let harms: [(fn(&mut World), _); 2] = [
        (|world| *world.trainer(1) = failed("NoGpu", "no driver"), "NoGpu"),
        (|world| world.fail(1, "Evicted", "Pod was rejected: The node had condition", false), "PodFailed"),
    ];
    for (harm, reason) in harms {
        let mut world = World::launched();
        for pause in [0, 5, 10] {
            harm(&mut world);
            let status = world.record();
            world.obey();
            let wait = look_again(&world.job, &status, &world.observed(), world.now());
            assert_eq!((wait.unwrap_or_default().as_secs(), world.pods.len() == 2), (pause, pause == 0));
            world.seconds += pause as i64;
            world.obey();
        }
        let terms = &world.pods[1]["spec"]["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"];
        let avoided =
            terms[0]["preference"]["matchFields"].as_array().unwrap().iter().map(|term| &term["values"][0]);
        assert_eq!(json!(Vec::from_iter(avoided)), json!(["node-3-1", "node-2-1", "node-1-1"]));
        harm(&mut world);
        assert_holds(&world.says("Failed"), &[reason, "maxRestarts"]);
    }
}

#[test]
fn a_job_that_gets_further_between_losses_is_never_held_back() {
    let mut world = World::with_checkpoint();
    for step in 21..25 {
        world.pods.pop();
        world.settle();
        assert_eq!(world.pods.len(), 2);
        world.step_to(step);
    }
}
