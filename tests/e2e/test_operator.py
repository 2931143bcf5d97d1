"""Jobs come to no harm from what happens to the operator, and the operator none from a job."""

import json
import time
from datetime import datetime

import pytest
from devtools.shell import wait_until
from e2e_namespace import Namespace

IDLE = ["-c", "import signal; signal.pause()"]
NOWHERE = {"nodeSelector": {"no": "node"}}
LATE = "import socket, time; time.sleep(60 * socket.gethostname().endswith('-0'))"


@pytest.fixture(scope="module", autouse=True)
def latecomer(trainer):
    """Its minute passes while other tests run."""
    namespace = Namespace(trainer, "late")
    namespace.create()
    pod = {"initContainers": [{"name": "late", "command": ["python", "-c", LATE]}]}
    namespace.apply(namespace.job("programs/endless.py", "/work", replicas=2, pod=pod))
    return namespace


def names(namespace, job="job"):
    return [pod["metadata"]["name"] for pod in namespace.pods(job)]


def wait_for_running(namespace):
    wait_until("running pods", lambda: namespace.status().get("readyPods") == 2)
    namespace.kubectl("wait", "--for=condition=Running", "trainingjob/job", "--timeout=1m")


def seconds(stamp):
    return datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp()


def test_a_deadline_and_a_ttl_fire_across_restarts(namespace, operator):
    namespace.apply(namespace.job(*IDLE, pod=NOWHERE, activeDeadlineSeconds=5))
    wait_until("the start", lambda: namespace.status().get("startTime"))
    operator.restart()
    status = wait_until("the end", lambda: "completionTime" in (now := namespace.status()) and now)
    # Only now, or the job might be gone before its end is seen.
    namespace.patch(ttlSecondsAfterFinished=5)
    operator.restart()
    wait_until("the job to go", lambda: not namespace.get("trainingjobs")["items"])

    assert "DeadlineExceeded" in [condition["reason"] for condition in status["conditions"]]
    # Neither is early. The operator's unit tests have the exact times.
    assert seconds(status["completionTime"]) - seconds(status["startTime"]) >= 5
    assert time.time() - seconds(status["completionTime"]) >= 5


def test_killing_the_leader_as_it_makes_pods_leaves_exactly_the_right_ones(namespace, operator):
    leader = operator.leader()
    namespace.apply(namespace.job(*IDLE, replicas=100, pod={"schedulerName": "nobody"}))
    wait_until("a pod", lambda: namespace.kubectl("get", "pods", "--output=name"), pause=0)
    operator.home.kill(leader, "operator")
    operator.leader()
    wait_until("every pod", lambda: len(namespace.pods()) >= 100)
    labels = [pod["metadata"]["labels"] for pod in namespace.pods()]
    found = [(label["shardkeep.dev/pod-index"], label["shardkeep.dev/generation"]) for label in labels]
    assert found == [(str(index), "1") for index in range(100)]


def test_a_pod_is_replaced_once_despite_a_finalizer_and_a_leader_whose_cache_lags(namespace, operator):
    namespace.apply(namespace.job(*IDLE, replicas=2))
    wait_for_running(namespace)
    first, old = names(namespace)
    namespace.kubectl("patch", "pod", old, "--patch", '{"metadata": {"finalizers": ["example.com/keep"]}}')

    stale = operator.leader()
    operator.home.kill(stale, "operator", "SIGSTOP")
    try:
        namespace.kubectl("delete", "pod", old, "--wait=false")
        wait_until("a new generation", lambda: namespace.status()["restarts"] == 1)
    finally:
        operator.home.kill(stale, "operator", "SIGCONT")
    wait_until("the old leader to give up", lambda: operator.count(stale, "leader") == 0)
    wait_for_running(namespace)
    assert sorted(names(namespace)) == [first, old, old.removesuffix("1") + "2"]
    namespace.kubectl("patch", "pod", old, "--patch", '{"metadata": {"finalizers": null}}')


def test_a_job_that_cannot_be_read_holds_up_no_other(namespace):
    namespace.apply(namespace.job("-V", name="bad", pod=NOWHERE))
    patch = json.dumps({"status": {"restarts": 5_000_000_000}})
    wait_until("its status", lambda: namespace.status("bad"))
    namespace.kubectl("patch", "trainingjob/bad", "--subresource=status", "--type=merge", "--patch", patch)
    namespace.wait_for_events(("Warning", "Unreadable"))
    namespace.apply(namespace.job("-V"))
    namespace.wait_for_end("Complete")


def test_rank_0_may_be_a_minute_late(latecomer):
    latecomer.wait_for_end("Complete", seconds=180)
    assert (latecomer.status()["step"], latecomer.status()["restarts"]) == (1, 0)


def test_a_quiet_job_causes_no_writes_and_outlives_the_chart(namespace, operator):
    namespace.apply(namespace.job(*IDLE, replicas=2))
    wait_for_running(namespace)
    leader, pods = operator.leader(), namespace.pods()

    def writes_over_two_polls():
        writes, passes = operator.count(leader, "writes_total"), operator.count(leader, "pass_seconds_count")
        wait_until("two polls", lambda: operator.count(leader, "pass_seconds_count") >= passes + 2, pause=1)
        return operator.count(leader, "writes_total") - writes

    # The first may still see the end of the start.
    assert writes_over_two_polls() == 0 or writes_over_two_polls() == 0

    try:
        operator.cluster.helm("uninstall", "shardkeep", "--namespace=shardkeep", "--wait")
        operator.install(f"--set=watchNamespaces={{{namespace.name}}},networkPolicy.metricsFrom=null")
        namespace.apply(namespace.job("-V", name="fenced"))
        namespace.wait_for_end("Complete", "fenced")
        assert len(namespace.get("networkpolicies")["items"]) == 2
    finally:
        operator.install()
    operator.leader()
    assert namespace.status()["phase"] == "Running"
    assert [pod["status"] for pod in namespace.pods()] == [pod["status"] for pod in pods]


def test_the_operator_is_restricted_and_logs_json(operator):
    level = "pod-security.kubernetes.io/enforce=restricted"
    operator.cluster.kubectl(
        "label", "namespace/shardkeep", level, "--dry-run=server", "--warnings-as-errors"
    )
    leader = operator.leader()["metadata"]["name"]
    lines = wait_until("a log", lambda: operator.home.kubectl("logs", leader)).splitlines()
    assert all(json.loads(line)["level"] for line in lines)


@pytest.mark.parametrize(("role", "verb"), [("view", "watch"), ("edit", "create")])
def test_roles_aggregate(namespace, role, verb):
    namespace.kubectl("create", "rolebinding", role, f"--clusterrole={role}", "--user=someone")
    assert wait_until(
        "the right", lambda: namespace.kubectl("auth", "can-i", verb, "trainingjobs", "--as=someone")
    )
