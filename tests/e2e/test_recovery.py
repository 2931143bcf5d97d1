"""Jobs outlive what a cluster does to them, and complete."""

import functools
import json

import pytest
from devtools.shell import wait_until
from e2e_job import Job


def name(pod):
    return pod["metadata"]["name"]


def test_with_a_peer_copy_no_step_is_lost(namespace, operator):
    job = Job(
        namespace,
        resources={"limits": {"memory": "2Gi"}},
        recovery={"peerCopies": 1, "maxRestarts": 1, "nodeTimeoutSeconds": 1},
        checkpoint={"uri": "/data/job", "everySteps": 10000},
    ).wait_for_training()
    cluster = namespace.cluster
    job.outlives((job.folder / "hog").touch)
    job.outlives(lambda: namespace.kill(job.pods()[1], "trainer"))

    def lose_one_pod_and_then_the_other_with_no_room_for_replacements():
        namespace.kubectl("create", "quota", "full", "--hard=pods=0")
        wait_until("the quota", lambda: namespace.get("quota/full")["status"].get("hard"))
        wait_until("a poll", lambda: "canHandOver" in job.status()["roster"])
        operator.restart()
        namespace.kill(job.pods()[0], "shardkeep")
        job.wait_until("the survivor's checkpoint", lambda: list(job.folder.glob("job/*/manifest.json")))
        namespace.kubectl("delete", "pods", "--all")
        namespace.kubectl("delete", "quota/full")

    job.outlives(lose_one_pod_and_then_the_other_with_no_room_for_replacements)

    leaders_node, lives = operator.leader()["spec"]["nodeName"], job.lives()
    [victim] = [pod for pod in job.pods() if pod["spec"]["nodeName"] != leaders_node]
    node = victim["spec"]["nodeName"]
    cluster.power(node, False)
    try:
        job.wait_until("the pod to be given up", lambda: name(victim) not in map(name, job.pods()))
        job.wait_for_training(other_than=lives)
    finally:
        cluster.power(node, True)
        cluster.kubectl("wait", f"node/{node}", "--for=condition=Ready", "--timeout=3m")
    assert job.completes()["restarts"] >= 4
    namespace.wait_for_events(("Warning", "Restarted"))


def test_a_default_job_outlives_a_drain_of_each_node_and_the_loss_of_its_secret(namespace):
    job = Job(namespace).wait_for_training()
    namespace.kubectl("delete", "secrets", "--selector=shardkeep.dev/job")
    # Both pods may be on one node. After the first drain, both are on the other.
    first = job.pods()[0]["spec"]["nodeName"]
    for node in sorted(namespace.cluster.workers(), key=lambda node: node != first):
        job.outlives(functools.partial(job.drain, node))

    path = f"/api/v1/namespaces/{namespace.name}/pods/{name(job.pods()[0])}:29401/proxy/status"
    shown = json.loads(namespace.cluster.kubectl("get", "--raw", path))
    assert (shown["step"] > 0, shown["lastRestart"]) == (True, None)
    assert job.completes()["restarts"] >= 2
    job.assert_bits_of_an_undisturbed_run()


def test_with_a_checkpoint_a_job_is_evicted_suspended_and_resized(namespace):
    job = Job(
        namespace,
        recovery={"maxRestarts": 0, "standby": False},
        checkpoint={"uri": "/data/job", "everySteps": 10000},
    ).wait_for_training()

    def evict():
        wait_until("the budget to allow it", lambda: namespace.evict(job.pods()[1]))

    def suspend_and_resume_on_three_pods():
        namespace.patch(suspend=True)
        namespace.kubectl("wait", "--for=condition=Suspended", "trainingjob/job", "--timeout=3m")
        wait_until("the pods to go", lambda: not job.pods())
        job.replicas = 3
        namespace.patch(suspend=False, replicas=3)

    def scale_to_one_pod():
        job.replicas = 1
        namespace.kubectl("scale", "trainingjob/job", "--replicas=1")

    job.outlives(evict)
    with pytest.raises(Exception, match=r"cannot mount another spec\.checkpoint\.volume"):
        namespace.patch(checkpoint={"volume": {"hostPath": {"path": "/elsewhere"}}})
    job.outlives(suspend_and_resume_on_three_pods)
    job.outlives(scale_to_one_pod)
    status = job.completes()
    assert namespace.condition("Checkpointed")["status"] == "True"
    assert status["checkpoint"].startswith(f"step-{status['step']:08}-")
    assert len(list(job.folder.glob("job/step-*"))) == 2
