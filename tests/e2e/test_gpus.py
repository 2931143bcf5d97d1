"""Both ways of asking for GPUs, on nodes that have none."""

import json

import pytest
from devtools.shell import wait_until


@pytest.fixture
def advertised_gpus(namespace):
    """Kubelet admits a pod for a resource that a node's status has, even with no device plugin behind it."""
    nodes = [node["metadata"]["name"] for node in namespace.get("nodes")["items"]]
    patch = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "2"}}})
    for node in nodes:
        namespace.kubectl("patch", "node", node, "--subresource=status", "--type=merge", "--patch", patch)
    # The scheduler goes by what each kubelet then reports.
    wait_until(
        "the GPUs",
        lambda: all(
            "nvidia.com/gpu" in node["status"]["allocatable"] for node in namespace.get("nodes")["items"]
        ),
    )


@pytest.mark.usefixtures("advertised_gpus")
def test_a_pod_with_the_device_plugins_gpus_reports_the_missing_driver(namespace):
    namespace.apply(
        namespace.job("-c", "print('trained')", device="cuda", ranksPerPod=2, recovery={"maxRestarts": 1})
    )
    failed = namespace.wait_for_end("Failed")
    assert failed["reason"] == "NoGpu"
    assert "device: cuda needs the NVIDIA driver" in failed["message"]

    [pod] = namespace.pods()
    [first_node] = namespace.status()["roster"]["avoidedNodes"]
    assert pod["spec"]["nodeName"] != first_node
    [trainer] = pod["spec"]["containers"]
    assert trainer["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert [container["name"] for container in pod["spec"]["initContainers"]] == ["shardkeep-inject"]
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
    assert "trained" not in namespace.kubectl("logs", pod["metadata"]["name"])


def test_trainer_and_sidecar_share_one_claim_that_waits_for_its_class(namespace):
    gpu = {"deviceClassName": "gpu.nvidia.com"}
    namespace.apply(namespace.job("-c", "", device="cuda", ranksPerPod=2, gpu=gpu))
    namespace.wait_for_pending("gpu.nvidia.com")

    [pod], [claim] = namespace.pods(), namespace.get("resourceclaims")["items"]
    [request] = claim["spec"]["devices"]["requests"]
    assert request["exactly"] == gpu | {"allocationMode": "ExactCount", "count": 2}
    for container in (pod["spec"]["containers"][0], pod["spec"]["initContainers"][-1]):
        assert container["resources"] == {"claims": [{"name": "shardkeep-gpus"}]}


def test_the_sidecar_for_gpus_starts_in_the_runtimes_own_image(namespace):
    command = ["/opt/shardkeep/bin/shardkeep-dynamic", "--version"]
    run = [
        "run",
        "dynamic",
        "--image=shardkeep:dev",
        "--restart=Never",
        "--image-pull-policy=Never",
        "--command",
    ]
    namespace.kubectl(*run, "--", *command)
    namespace.kubectl("wait", "pod/dynamic", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=60s")
