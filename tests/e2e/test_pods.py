"""What the operator makes, and what it says when it cannot."""

import time

import pytest
from devtools.shell import Failure, wait_until

LOOK_AROUND = """
import os, socket, sys
import shardkeep
print(sys.argv[1], socket.gethostname(), os.environ["WORLD_SIZE"], os.path.exists("/var/run/secrets"))
"""


def test_the_longest_name_runs_and_deleting_the_job_removes_all_it_made(namespace):
    name = "n" * 58
    job = namespace.job("-c", LOOK_AROUND, "$(GREETING)", name=name, replicas=2)
    job["spec"]["template"]["metadata"] = {"labels": {"team": "a"}, "annotations": {"note": "b"}}
    job["spec"]["template"]["spec"]["containers"][0]["env"] = [{"name": "GREETING", "value": "hello"}]
    namespace.apply(job)
    namespace.wait_for_end("Complete", name)

    pod = namespace.pods(name)[1]["metadata"]
    assert (pod["labels"]["team"], pod["annotations"]["note"]) == ("a", "b")
    assert f"hello {name}-1 2 False" in namespace.kubectl("logs", pod["name"])
    assert namespace.get(f"service/{name}")["spec"]["clusterIP"] == "None"

    def owned() -> list[dict]:
        return namespace.get("pods,services,secrets,configmaps", "--selector=shardkeep.dev/job")["items"]

    assert sorted(item["kind"] for item in owned()) == ["ConfigMap", "Pod", "Pod", "Secret", "Service"]
    namespace.kubectl("delete", f"trainingjob/{name}")
    wait_until("the job's objects to go", lambda: not owned())


def test_a_template_field_that_the_operator_does_not_know_reaches_the_api_server(namespace):
    # No field is newer than the operator and known to this cluster, so the proof is in the refusal.
    namespace.apply(namespace.job("-V", pod={"fieldOfTheFuture": True}))
    failed = namespace.wait_for_end("Failed")
    assert failed["reason"] == "InvalidTemplate"
    assert 'unknown field "spec.fieldOfTheFuture"' in failed["message"]


def test_a_job_waits_for_a_taken_name_and_a_quota_and_says_so(namespace, operator):
    namespace.kubectl("create", "service", "clusterip", "job", "--tcp=80")
    namespace.kubectl("create", "quota", "half", "--hard=pods=1")
    namespace.apply(namespace.job("-V", replicas=2))
    namespace.wait_for_pending("a Service named job exists already")
    namespace.kubectl("delete", "service/job")
    assert namespace.wait_for_pending("exceeded quota: half")["reason"] == "Blocked"
    # Each change of the first pod, as it starts, is a reason to try again.
    wait_until("the first pod", lambda: namespace.status().get("readyPods") == 1)
    leader = operator.leader()
    start, writes = time.monotonic(), operator.count(leader, "writes_total")
    wait_until(
        "more tries",
        lambda: operator.count(leader, "writes_total") >= writes + 10 or time.monotonic() > start + 6,
    )
    assert operator.count(leader, "writes_total") < writes + 10
    namespace.kubectl("delete", "quota/half")
    namespace.wait_for_end("Complete")


def test_a_job_completes_where_all_need_limits_and_beside_a_container_that_never_ends(namespace):
    namespace.kubectl("create", "quota", "limits", "--hard=limits.cpu=8,limits.memory=8Gi")
    resources = {"limits": {"cpu": "1", "memory": "256Mi"}, "requests": {"cpu": "10m"}}
    commands = {"forever": ["sleep", "infinity"], "trainer": ["python", "-V"]}
    containers = [
        {"name": name, "command": words, "resources": resources} for name, words in commands.items()
    ]
    namespace.apply(namespace.job(pod={"containers": containers, "terminationGracePeriodSeconds": 1}))
    namespace.wait_for_end("Complete")


def test_the_status_says_why_a_job_is_stuck(namespace):
    lacks_volume = namespace.job("-V", name="volume")
    pod = lacks_volume["spec"]["template"]["spec"]
    pod["volumes"].append({"name": "key", "secret": {"secretName": "no-file"}})
    pod["containers"][0]["volumeMounts"].append({"name": "key", "mountPath": "/key"})
    lacks_variable = namespace.job("-V", name="variable")
    lacks_variable["spec"]["template"]["spec"]["containers"][0]["envFrom"] = [
        {"secretRef": {"name": "no-env"}}
    ]
    stuck = {
        'secret "no-file" not found': lacks_volume,
        'secret "no-env" not found': lacks_variable,
        "needs gang.system to be installed": namespace.job("-V", name="gang", gang={"system": "volcano"}),
    }
    for job in [
        *stuck.values(),
        namespace.job("-V", pod={"nodeSelector": {"no": "node"}}, startDeadlineSeconds=10),
    ]:
        namespace.apply(job)
    for words, job in stuck.items():
        namespace.wait_for_pending(words, job["metadata"]["name"])
    failed = namespace.wait_for_end("Failed")
    assert failed["reason"] == "StartDeadlineExceeded"
    assert "didn't match Pod's node affinity/selector" in failed["message"]


def test_a_fatal_exit_code_fails_the_job_at_once_and_its_pods_can_be_dropped(namespace):
    rule = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}}
    namespace.apply(namespace.job("-c", "exit(42)", podFailurePolicy={"rules": [rule]}, keepPods="Never"))
    assert namespace.wait_for_end("Failed")["reason"] == "PodFailurePolicy"
    assert namespace.status()["restarts"] == 0
    wait_until("the pods to go", lambda: not namespace.pods())


def test_pods_pass_the_restricted_level_when_the_trainer_does(namespace):
    namespace.kubectl("label", f"namespace/{namespace.name}", "pod-security.kubernetes.io/enforce=restricted")
    security = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    trainer = {"name": "main", "image": "absent", "imagePullPolicy": "Never", "command": ["train"]}
    template = {"spec": {"containers": [trainer | {"securityContext": security}]}}
    namespace.apply(namespace.job() | {"spec": {"template": template}})
    assert namespace.wait_for_pending("container main")["reason"] == "ErrImageNeverPull"


@pytest.mark.parametrize("verb", ["get", "list", "watch"])
def test_the_operator_cannot_read_secrets(trainer, verb):
    operator = "--as=system:serviceaccount:shardkeep:shardkeep-operator"
    with pytest.raises(Failure, match=r"failed:\nno"):
        trainer.cluster.kubectl("auth", "can-i", verb, "secrets", operator)
