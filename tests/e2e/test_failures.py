"""Every failure ends the job, says why, and leaves no pod running."""

import pytest
from devtools.shell import Failure, wait_until

CRASH = """
import os, sys, time
if os.environ["RANK"] == "1":
    sys.exit("the last words: $$(HOME) %s \\"é\\"")
time.sleep(3600)
"""


def test_a_failing_trainer_is_named_with_its_last_output(namespace):
    job = namespace.job("-c", CRASH, replicas=2)
    forever = {"name": "forever", "command": ["sleep", "infinity"]}
    job["spec"]["template"]["spec"] |= {"terminationGracePeriodSeconds": 1}
    job["spec"]["template"]["spec"]["containers"].insert(0, forever)
    namespace.apply(namespace.trainer.adopt(job))

    failed = namespace.wait_for_end("Failed")
    assert failed["reason"] == "TrainerFailed"
    assert "rank 1" in failed["message"]
    assert 'the last words: $(HOME) %s "é"' in failed["message"]
    namespace.wait_for_events(("Warning", "TrainerFailed"))
    namespace.wait_for_pods_to_stop()


def delete_every_pod(namespace, _pod: dict) -> None:
    namespace.kubectl("delete", "pods", "--all", "--wait=false")


def kill_sidecar(namespace, pod: dict) -> None:
    namespace.kill(pod, "shardkeep")


@pytest.mark.parametrize("harm", [delete_every_pod, kill_sidecar])
def test_with_no_copy_lost_state_fails_the_job(namespace, harm):
    namespace.apply(namespace.job("programs/endless.py", replicas=2, recovery={"standby": False}))
    wait_until("a step", lambda: namespace.status().get("step"), pause=1)
    for change in [["patch", "--type=merge", '--patch={"spec":{"suspend":true}}'], ["scale", "--replicas=3"]]:
        with pytest.raises(Failure, match=r"would lose its state, because it has no spec\.checkpoint"):
            namespace.kubectl(*change, "trainingjob/job")
    pods = namespace.pods()
    harm(namespace, pods[1])

    assert namespace.wait_for_end("Failed")["reason"] == "StateLost"
    assert namespace.status()["step"] > 0
    namespace.wait_for_pods_to_stop()
    assert harm is delete_every_pod or {pod["metadata"]["uid"] for pod in namespace.pods()} <= {
        pod["metadata"]["uid"] for pod in pods
    }


def test_a_command_that_is_not_in_the_image_fails_the_job(namespace):
    namespace.apply(namespace.job(pod={"containers": [{"name": "main", "command": ["pyhton"]}]}))
    failed = namespace.wait_for_end("Failed")
    assert failed["reason"] == "TrainerFailed"
    assert "pyhton" in failed["message"]


def test_a_failing_init_container_fails_the_job(namespace):
    fetch = {"name": "fetch", "command": ["python", "-c", "exit(22)"]}
    namespace.apply(namespace.job("-V", pod={"initContainers": [fetch]}))
    assert "init container fetch exited with code 22" in namespace.wait_for_end("Failed")["message"]
