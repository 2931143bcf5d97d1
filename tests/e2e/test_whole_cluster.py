"""What happens to the control plane. It leaves the kubelets slow for a while, so these tests come last."""

import contextlib
import os
import shutil
import sys
import time
from pathlib import Path

import pytest
from devtools.packaged import PackagedCluster
from devtools.shell import Failure, wait_until
from e2e_job import Job
from e2e_prometheus import Prometheus

sys.path.insert(0, str(Path(__file__).parents[1] / "stores"))

import store_relay
import store_servers

CUT_OFF_SECONDS, OUTAGE_SECONDS = 120, 30

# It runs out of memory, is then killed with its container as under cgroup v2, and then ends well.
THREE_LIVES = """
import os, signal, sys
life = len(os.listdir(sys.argv[1]))
open(f"{sys.argv[1]}/{life}", "w").close()
if life == 0:
    print(len([bytearray(b"x") * (16 << 20) for _ in range(100)]))
if life == 1:
    signal.pause()
"""


@pytest.fixture
def store(namespace, tmp_path):
    """SeaweedFS, which pods reach by name, with a private CA. Gives a switch and a job's spec."""
    folder, host = namespace.trainer.work / "store", f"store.{namespace.name}.svc.cluster.local"
    folder.mkdir()
    ca, identity = store_servers.certify(folder, f"DNS:{host}")
    shutil.copy(store_relay.__file__, folder)
    with (
        store_servers.seaweedfs(tmp_path) as server,
        store_relay.Relay(server.address, str(folder / "socket")) as switch,
    ):
        for path in [folder, *folder.iterdir()]:
            os.chown(path, namespace.trainer.user, -1)
        inside = [f"/work/store/{name}" for name in ["socket", *(path.name for path in identity)]]
        namespace.start_pod("store", "python", "/work/store/store_relay.py", "9000", *inside)
        service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"name": "store"}}
        namespace.apply(
            {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "store"}, "spec": service}
        )
        namespace.kubectl("create", "configmap", "ca", f"--from-file={ca}")
        variables = server.s3(f"https://{host}:9000") | {"SSL_CERT_FILE": "/ca/ca.crt"}
        runtime = {
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "volumeMounts": [{"name": "ca", "mountPath": "/ca"}],
        }
        yield switch, {"runtime": runtime, "pod": {"volumes": [{"name": "ca", "configMap": {"name": "ca"}}]}}
    namespace.kubectl("delete", "pods", "--selector=name", "--wait=false")


@contextlib.contextmanager
def lasting(seconds):
    end = time.monotonic() + seconds
    yield
    time.sleep(max(0, end - time.monotonic()))


@contextlib.contextmanager
def outage(switch, job):
    """What is done inside makes the job need the store."""
    switch.is_down = True
    with lasting(OUTAGE_SECONDS):
        yield
        wait_until(
            "the status to name the store",
            lambda: (
                "the store s3://bucket/job is down" in job.namespace.condition("Running", job.name)["message"]
            ),
            pause=2,
        )


def test_jobs_outlive_a_drain_kubelets_that_are_cut_off_and_a_store_that_is_down(namespace, store):
    """One story, so that its long waits overlap."""
    (switch, access), cluster = store, namespace.cluster
    pair, single = Job(namespace, "pair"), Job(namespace, replicas=1, recovery={"standby": False}, **access)
    prometheus = Prometheus(namespace)
    single.wait_for_training()
    pair.wait_for_training()

    [pod] = single.pods()
    node, lives = pod["spec"]["nodeName"], single.lives()
    assert "set checkpoint" in namespace.condition("Evictable")["message"]
    wait_until("the budget", lambda: namespace.get("pdb", "--selector=shardkeep.dev/job=job")["items"])
    with pytest.raises(Failure, match="disruption budget"):
        single.drain(node, seconds=4)
    (single.folder / "hold").touch()
    namespace.patch(checkpoint={"uri": "s3://bucket/job", "everySteps": 10000})
    single.drain(node)
    single.wait_until("the new trainer", (single.folder / "held").exists)
    wait_until("its pod", lambda: (single.status()["phase"], single.status()["readyPods"]) == ("Running", 1))
    namespace.kubectl("wait", "pod/prometheus", "--for=condition=Ready", "--timeout=2m")

    def pods():
        return [pod["metadata"] for job in (pair, single) for pod in job.pods()]

    def alive(pods):
        return [pod["uid"] for pod in pods if "deletionTimestamp" not in pod]

    before = pods()
    with cluster.kubelets_cut_off(), lasting(CUT_OFF_SECONDS):
        start = time.monotonic()
        with outage(switch, single):
            (single.folder / "hold").unlink()
        switch.is_down = False
        single.wait_until("the job to resume", lambda: single.lives() - lives)
        wait_until("the pods to seem dead", lambda: pair.status()["readyPods"] == 0, pause=2)

        def shows_both_jobs():
            boards = [prometheus.dashboard(job.name) for job in (pair, single)]
            # The pair has no checkpoint, and no restart. The operator's writes may have stopped.
            blank = [title for title in boards[0] if not any(any(board[title]) for board in boards)]
            if set(blank) - {"Operator's writes"} or not boards[0]["Operator's writes"]:
                raise Failure(f"these panels are blank: {blank}")
            return True

        wait_until("the dashboard", shows_both_jobs, pause=5)
        time.sleep(max(0, start + CUT_OFF_SECONDS - OUTAGE_SECONDS - time.monotonic()))
        with outage(switch, single):
            (single.folder / "stop").touch()
        assert alive(pods()) == alive(before)

    pair.wait_for_training()
    assert (alive(pods()), len(pair.lives())) == (alive(before), 1)
    switch.is_down = False
    status = single.completes()
    assert status["checkpoint"].startswith(f"step-{status['step']:08}-")
    assert pair.completes()["restarts"] == 0


@pytest.mark.parametrize("has_gate", [True, False], ids=["gate on", "gate off"])
def test_a_trainer_that_runs_out_of_memory_beside_another_container_does_not_hang(
    namespace, request, has_gate
):
    if isinstance(cluster := namespace.cluster, PackagedCluster):
        cluster.set_restart_rules(has_gate)
        request.addfinalizer(lambda: cluster.set_restart_rules(True))
    elif not has_gate:
        pytest.skip("kind has whichever gates its Kubernetes turns on")
    folder = namespace.trainer.work / namespace.name
    folder.mkdir()
    folder.chmod(0o777)
    trainer = {"name": "trainer", "command": ["python", "-c", THREE_LIVES, f"/work/{namespace.name}"]}
    containers = [
        trainer | {"resources": {"limits": {"memory": "128Mi"}}},
        {"name": "proxy", "command": ["sleep", "infinity"]},
    ]
    namespace.apply(namespace.job(pod={"containers": containers, "terminationGracePeriodSeconds": 1}))
    wait_until("the second life", (folder / "1").exists, 300)
    wait_until("the status", lambda: namespace.status().get("readyPods") == len(namespace.pods()) == 1)
    [pod] = namespace.pods()
    has_rule = "restartPolicyRules" in pod["spec"]["containers"][0]
    assert has_rule == has_gate or not isinstance(cluster, PackagedCluster)

    wait_until("the kill", lambda: namespace.kill(namespace.pods()[0], "trainer") is None)
    namespace.wait_for_end("Complete", seconds=300)
    assert (folder / "2").exists()
    # The rule brings the container back beside its sidecar. Without it the pod is replaced.
    assert (namespace.status()["roster"]["generation"] == 1) == has_rule
