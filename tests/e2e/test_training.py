"""The main path: helm install (see conftest.py), kubectl apply, kubectl wait."""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from devtools.shell import run, wait_until

NO_STANDBY = {"standby": False}


def result(output: str) -> dict:
    return json.loads(output.rpartition("result ")[2].splitlines()[0])


def test_two_nodes_train_distilgpt2_as_one_plain_process_does(namespace, trainer):
    model = trainer.fetch_model("distilbert/distilgpt2")
    check = "import importlib.util as u; assert u.find_spec('torch') and not u.find_spec('shardkeep')"
    pod = {"initContainers": [{"name": "has-no-shardkeep", "command": ["python", "-c", check]}]}
    chunks = {"size": "16Mi", "cacheSize": "64Mi"}  # The model is 312Mi.
    namespace.apply(
        namespace.job("programs/gpt2.py", model, replicas=2, chunks=chunks, pod=pod, recovery=NO_STANDBY)
    )
    # The plain process runs meanwhile, on one thread, since idle ones would spin on the pods' cores.
    with ThreadPoolExecutor() as pool:
        options = {"cwd": trainer.work, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
        reference = pool.submit(run, sys.executable, "programs/gpt2.py", "model", "--plain", **options)
        namespace.wait_for_end("Complete", seconds=600)
    plain = result(reference.result())

    pods = namespace.pods()
    assert len({pod["spec"]["nodeName"] for pod in pods}) == 2
    ranks = [result(namespace.kubectl("logs", pod["metadata"]["name"])) for pod in pods]
    losses = [(a + b) / 2 for a, b in zip(*(rank["losses"] for rank in ranks), strict=True)]
    print("largest difference:", max(abs(a - b) for a, b in zip(losses, plain["losses"], strict=True)))
    assert len(losses) == 20
    assert losses == pytest.approx(plain["losses"], abs=1e-3)

    whole = 16 * plain["parameters"]  # A weight, a gradient and two moments.
    print("bytes of state:", [rank["stateBytes"] for rank in ranks], "of", whole)
    assert [rank["stateBytes"] / whole for rank in ranks] == pytest.approx([0.5, 0.5], abs=0.06)

    header, row = (line.split() for line in namespace.kubectl("get", "trainingjobs").splitlines())
    assert header == ["NAME", "PHASE", "READY", "STEP", "LOSS", "RESTARTS", "AGE"]
    assert row[:4] + row[5:6] == ["job", "Complete", "0", "20", "0"]
    assert float(row[4]) == pytest.approx(ranks[0]["losses"][-1], abs=1e-3)
    namespace.wait_for_events(("Normal", "Starting"), ("Normal", "Training"), ("Normal", "Finished"))


def test_a_job_shows_progress_and_trains_on_while_the_operator_is_down(namespace, trainer):
    def scale_operator(replicas: int) -> None:
        scale = ["scale", "deployment/shardkeep-operator", f"--replicas={replicas}"]
        namespace.cluster.kubectl("--namespace=shardkeep", *scale)

    namespace.apply(namespace.job("programs/endless.py", "/work/stop", replicas=2, recovery=NO_STANDBY))
    namespace.kubectl("wait", "--for=condition=Running", "trainingjob/job", "--timeout=2m")
    wait_until("progress", lambda: namespace.status()["step"] > 0 and namespace.status()["readyPods"] == 2)
    assert float(namespace.status()["metrics"]["loss"]) >= 0
    pods = [pod["metadata"] for pod in namespace.pods()]
    metrics = namespace.metrics(namespace.pods()[0], 29401)
    for name in ["step", "step_seconds", "memory_bytes", "moved_bytes_total", "wait_seconds_total", "logged"]:
        assert any(map(float, re.findall(rf"^shardkeep_{name}\b\S* (\S+)$", metrics, re.M))), name

    def steps() -> int:
        return namespace.kubectl("logs", pods[0]["name"]).count("stepped")

    scale_operator(0)
    try:
        operator = ["--namespace=shardkeep", "get", "pods", "--output=name"]
        wait_until("the operator to stop", lambda: not namespace.cluster.kubectl(*operator))
        before = steps()
        wait_until("more steps", lambda: steps() > before)
        (trainer.work / "stop").touch()
        namespace.wait_for_pods_to_stop()
    finally:
        scale_operator(2)
    namespace.wait_for_end("Complete")
    assert namespace.status()["step"] == steps()
    assert [pod["metadata"]["uid"] for pod in namespace.pods()] == [pod["uid"] for pod in pods]
