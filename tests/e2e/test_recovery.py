"""Jobs outlive what a cluster does to them, and complete."""

import functools
import json
import os
import re

import pytest
from devtools.shell import wait_until


class Job:
    """Runs programs/counter.py."""

    def __init__(self, namespace, **spec):
        self.namespace, self.folder = namespace, namespace.trainer.work / namespace.name
        self.folder.mkdir()
        os.chmod(self.folder, 0o777)
        if "checkpoint" in spec:
            spec["checkpoint"]["volume"] = {"hostPath": {"path": namespace.cluster.node_path(self.folder)}}
        # As one user, so that the checkpoints can be removed again.
        pod = {"securityContext": {"runAsUser": namespace.trainer.user}}
        job = namespace.job("programs/counter.py", f"/work/{namespace.name}", replicas=2, pod=pod, **spec)
        job["spec"]["template"]["spec"]["containers"][0]["resources"] = {"limits": {"memory": "2Gi"}}
        namespace.apply(job)
        self.seen = set()
        self.wait_for_training(2)

    def logs(self):
        pods = [
            pod["metadata"] for pod in self.namespace.pods() if "deletionTimestamp" not in pod["metadata"]
        ]
        return [self.namespace.kubectl("logs", pod["name"]) for pod in pods]

    def step(self):
        return int(re.findall(r"^step (\d+)$", self.logs()[0], re.M)[-1])

    def wait_for_training(self, pods, after=0):
        """Until new trainers take steps. They must go on from where the old ones were `after`."""

        def new_start():
            assert self.namespace.status().get("phase") != "Failed", self.namespace.status()
            logs = self.logs()
            starts = {
                (re.findall(r"^from step (\d+)$(?=\nstep [\d\nstep ]*\Z)", log, re.M) or [None])[-1]
                for log in logs
            }
            return len(logs) == pods and len(starts) == 1 and starts - self.seen - {None}

        found = []
        wait_until("new trainers", lambda: found.extend(new_start() or ()) or found, 120, 0.5)
        # The last step in a log may not have committed.
        assert int(found[0]) >= after - 1
        self.seen.add(found[0])
        wait_until("two more steps", lambda: self.step() > int(found[0]) + 2)

    def outlives(self, harm, pods=2):
        step = self.step()
        harm()
        self.wait_for_training(pods, after=step)

    def completes(self):
        (self.folder / "stop").touch()
        self.namespace.wait_for_end("Complete")
        return self.namespace.status()


def name(pod):
    return pod["metadata"]["name"]


def test_with_a_peer_copy_no_step_is_lost(namespace, operator):
    job, cluster = (
        Job(namespace, recovery={"peerCopies": 1, "maxRestarts": 1, "nodeTimeoutSeconds": 1}),
        namespace.cluster,
    )
    job.outlives((job.folder / "hog").touch)
    job.outlives(lambda: namespace.kill(namespace.pods()[1], "trainer"))

    def delete_a_pod_while_the_operator_restarts():
        operator.restart()
        namespace.kubectl("delete", "pod", name(namespace.pods()[0]), "--wait=false")

    job.outlives(delete_a_pod_while_the_operator_restarts)

    leaders_node = operator.leader()["spec"]["nodeName"]
    [victim] = [pod for pod in namespace.pods() if pod["spec"]["nodeName"] != leaders_node]
    node, step = victim["spec"]["nodeName"], job.step()
    cluster.power(node, False)
    try:
        wait_until("the pod to be given up", lambda: name(victim) not in map(name, namespace.pods()), 120, 1)
        job.wait_for_training(2, after=step)
    finally:
        cluster.power(node, True)
        cluster.kubectl("wait", f"node/{node}", "--for=condition=Ready", "--timeout=1m")
    assert job.completes()["restarts"] == 4
    namespace.wait_for_events(("Warning", "Restarted"))


def test_a_default_job_outlives_a_drain_of_each_node_and_the_loss_of_its_secret(namespace):
    job = Job(namespace, recovery={"standby": False})
    namespace.kubectl("delete", "secrets", "--selector=shardkeep.dev/job")

    def drain(node):
        own = ["--pod-selector=shardkeep.dev/job=job", "--delete-emptydir-data", "--timeout=100s"]
        try:
            namespace.kubectl("drain", node, *own)
        finally:
            namespace.kubectl("uncordon", node)

    for node in [pod["spec"]["nodeName"] for pod in namespace.pods()]:
        job.outlives(functools.partial(drain, node))

    path = f"/api/v1/namespaces/{namespace.name}/pods/{name(namespace.pods()[0])}:29401/proxy/status"
    shown = json.loads(namespace.cluster.kubectl("get", "--raw", path))
    assert (shown["step"] > 0, shown["lastRestart"]) == (True, None)
    assert job.completes()["restarts"] >= 2


def test_with_a_checkpoint_a_job_is_evicted_suspended_and_resized(namespace):
    job = Job(
        namespace,
        recovery={"maxRestarts": 0, "standby": False},
        checkpoint={"uri": "/data/job", "everySteps": 10000},
    )

    def evict():
        wait_until("the budget to allow it", lambda: namespace.evict(namespace.pods()[1]), 30)

    def suspend_and_resume():
        namespace.patch(suspend=True)
        namespace.kubectl("wait", "--for=condition=Suspended", "trainingjob/job", "--timeout=1m")
        wait_until("the pods to go", lambda: not namespace.pods())
        namespace.patch(suspend=False)

    job.outlives(evict)
    with pytest.raises(Exception, match=r"cannot mount another spec\.checkpoint\.volume"):
        namespace.patch(checkpoint={"volume": {"hostPath": {"path": "/elsewhere"}}})
    job.outlives(suspend_and_resume)
    for pods in [3, 1]:
        job.outlives(
            lambda pods=pods: namespace.kubectl("scale", "trainingjob/job", f"--replicas={pods}"), pods
        )
    status = job.completes()
    assert (status["restarts"], namespace.condition("Checkpointed")["status"]) == (1, "True")
    assert status["checkpoint"].startswith(f"step-{status['step']:08}-")
    assert len(list(job.folder.glob("job/step-*"))) == 2
