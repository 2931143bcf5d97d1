"""1.5 GiB of state on two pods whose containers have 1.4 GiB of memory between them, PyTorch included."""

import json
import re

import pytest


def limited(namespace, **spec):
    job = namespace.job(
        "programs/large.py",
        replicas=2,
        chunks={"size": "4Mi"},
        runtime={"resources": {"limits": {"memory": "160Mi"}}},
        **spec,
    )
    job["spec"]["template"]["spec"]["containers"][0]["resources"] = {"limits": {"memory": "550Mi"}}
    return job


def test_a_model_larger_than_its_pods_is_refused_and_then_trains_from_disk(namespace):
    namespace.apply(limited(namespace))
    failed = namespace.wait_for_end("Failed")
    assert failed["reason"] == "DoesNotFit"
    assert "(it has 160Mi)" in failed["message"]
    assert "set offload.device: nvme and offload.parameters: true" in failed["message"]

    offload = {"device": "nvme", "parameters": True, "volume": {"emptyDir": {"sizeLimit": "1Gi"}}}
    namespace.apply(limited(namespace, name="offloaded", offload=offload))
    namespace.wait_for_end("Complete", "offloaded", seconds=300)
    for pod in namespace.pods("offloaded"):
        log = namespace.kubectl("logs", pod["metadata"]["name"])
        result = json.loads(re.findall(r'{"losses".*}', log)[-1])
        assert result["diskBytes"] == 768 << 20
        # Adam's first step lowers every weight by its rate, so each layer's output by 1024 times that.
        assert result["losses"][:2] == pytest.approx([1, (1 - 1024e-6) ** (2 * 96)], rel=0.01)
        assert result["losses"][2] < result["losses"][1]
        assert [status["restartCount"] for status in pod["status"]["initContainerStatuses"]] == [0, 0]
