"""What a cluster does to jobs in the ordinary course of things."""

import json

import pytest
from devtools.shell import Failure, wait_until

IDLE = ["-c", "import signal; signal.pause()"]
FILL = "import signal; open('/tmp/big', 'wb').write(bytes(8 << 20)); signal.pause()"
UNTIL = "import os, sys, time\nwhile not os.path.exists(sys.argv[1]): time.sleep(0.2)"


def test_a_job_that_could_not_survive_blocks_a_drain_and_gets_deleted_objects_back(namespace):
    job = namespace.job(*IDLE)
    job["spec"]["template"]["spec"]["containers"][0]["resources"] = {
        "limits": {"cpu": "50m", "memory": "128Mi"}
    }
    namespace.apply(job)
    wait_until("the reason", lambda: "set checkpoint" in namespace.condition("Evictable").get("message", ""))
    namespace.kubectl("wait", "--for=condition=Running", "trainingjob/job", "--timeout=1m")
    [pod] = namespace.pods()
    assert pod["status"]["qosClass"] == "Guaranteed"

    kinds, own = "services,configmaps,networkpolicies,poddisruptionbudgets", "--selector=shardkeep.dev/job"
    namespace.kubectl("delete", kinds, own, "--wait=false")
    wait_until("the objects", lambda: len(namespace.get(kinds, own)["items"]) == 4)
    with pytest.raises(Failure, match="disruption budget"):
        namespace.evict(pod)


def test_a_pod_over_its_own_storage_limit_fails_the_job(namespace):
    job = namespace.job("-c", FILL)
    job["spec"]["template"]["spec"]["containers"][0]["resources"] = {"limits": {"ephemeral-storage": "1Mi"}}
    namespace.apply(job)
    failed = namespace.wait_for_end("Failed")
    assert (failed["reason"], "ephemeral" in failed["message"]) == ("PodFailed", True), json.dumps(failed)


def test_a_pod_that_is_preempted_before_it_has_run_is_replaced_for_free(namespace):
    # Both pods want one port of one node.
    ports = [{"containerPort": 80, "hostPort": 8099}]
    there = {"nodeSelector": {"kubernetes.io/hostname": namespace.cluster.workers()[0]}}
    gate = namespace.trainer.work / namespace.name
    fetch = {"name": "fetch", "command": ["python", "-c", UNTIL, f"/work/{gate.name}"]}
    pod = there | {"initContainers": [fetch], "terminationGracePeriodSeconds": 1}
    job = namespace.job("-V", pod=pod, recovery={"maxRestarts": 0})
    job["spec"]["template"]["spec"]["containers"][0]["ports"] = ports
    namespace.apply(job)
    [first] = wait_until("the pod", lambda: [pod for pod in namespace.pods() if pod["status"].get("podIP")])

    namespace.kubectl("create", "priorityclass", namespace.name, "--value=1000")
    urgent = there | {"ports": ports, "priorityClassName": namespace.name}
    wait_until("the class", lambda: namespace.start_pod("urgent", "sleep", "infinity", **urgent) is None)
    wait_until("the preemption", lambda: namespace.get("pod/urgent")["spec"].get("nodeName"))
    namespace.kubectl("delete", "pod/urgent", "--wait=false")
    gate.touch()
    namespace.wait_for_end("Complete")
    assert first["metadata"]["uid"] not in [pod["metadata"]["uid"] for pod in namespace.pods()]
