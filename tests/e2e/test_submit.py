"""`shardkeep submit` and `shardkeep logs`, as a user who has only the `edit` role in one namespace."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import tutorial
import yaml
from devtools import tools
from devtools.shell import Failure, run, wait_until

TRAIN = """
import itertools, os, pathlib, time, zlib
import torch, torch.distributed as dist
import shardkeep
from parts.model import model

dist.init_process_group("gloo")
optimizer = torch.optim.SGD(model.parameters(), lr=1)
shardkeep.shard(model, optimizer)
read = zlib.crc32(pathlib.Path("mes données/été 1.bin").read_bytes())
print("attempt", os.environ["TORCHELASTIC_RESTART_COUNT"], "read", read, *sorted(os.listdir()), sep=",")
for _ in shardkeep.resumable(itertools.count()):
    model(-torch.ones(500)).backward()
    optimizer.step()
    print("step", shardkeep.step())
    time.sleep(0.2)
    dist.all_reduce(stop := torch.tensor(int(os.path.exists("/work/stop-submitted"))))
    if stop:
        break
assert (model.weight.round() == shardkeep.step()).all(), "a step was lost or taken twice"
"""
WRITE = """
import glob, os, time, traceback
print("begun")
try:
    open("result.txt", "w")
except OSError:
    traceback.print_exc()
# No rank is killed before it has failed too.
open("/work/has-failed-" + os.environ["RANK"], "w").close()
while len(glob.glob("/work/has-failed-*")) < 4:
    time.sleep(0.05)
exit(1)
"""
MODEL = "import torch\nmodel = torch.nn.Linear(500, 1, bias=False)\ntorch.nn.init.zeros_(model.weight)"


class User:
    def __init__(self, namespace, home: Path) -> None:
        self.folder, self.home = home / "project", home
        self.folder.mkdir()
        namespace.kubectl("create", "serviceaccount", "user")
        account = f"--serviceaccount={namespace.name}:user"
        namespace.kubectl("create", "rolebinding", "user", "--clusterrole=edit", account)
        config = json.loads(namespace.kubectl("config", "view", "--minify", "--flatten", "--output=json"))
        config["users"][0]["user"] = {"token": namespace.kubectl("create", "token", "user").strip()}
        config["contexts"][0]["context"]["namespace"] = namespace.name
        (home / "kubeconfig").write_text(json.dumps(config))
        path = [Path(sys.executable).parent, tools.client("kubectl").parent, os.environ["PATH"]]
        variables = {"KUBECONFIG": str(home / "kubeconfig"), "PATH": ":".join(map(str, path))}
        self.options = {"cwd": self.folder, "env": os.environ | variables}
        wait_until("the role", lambda: self.run("kubectl", "auth", "can-i", "create", "trainingjobs"))

    def run(self, *command) -> str:
        return run(*command, timeout=300, **self.options)

    def start(self, name: str, *command) -> tuple[subprocess.Popen, Path]:
        """The process, and the file of its output."""
        with (log := self.home / name).open("w") as file:
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "start_new_session": True}
            return subprocess.Popen(command, **options, **self.options), log

    def write(self, files: dict) -> None:
        for name, contents in files.items():
            (path := self.folder / name).parent.mkdir(exist_ok=True)
            path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())


@pytest.fixture
def user(namespace, tmp_path):
    user = User(namespace, tmp_path)
    yield user
    for log in tmp_path.glob("*.log"):
        print(log.name, log.read_text(), sep="\n")


def test_a_submitted_project_outlives_its_client_and_a_pod_and_logs_shows_both_attempts(namespace, user):
    with pytest.raises(Failure, match="Forbidden"):
        user.run("kubectl", "get", "nodes")
    noise = random.Random(0).randbytes(2_200_000)
    user.write({"train.py": TRAIN, "parts/model.py": MODEL, "mes données/été 1.bin": noise, ".env": "A=1"})
    manifest = user.home / "job.json"
    manifest.write_text(json.dumps(namespace.job("-V", replicas=2, recovery={"standby": False})))
    client, log = user.start("submit.log", "shardkeep", "submit", "-f", manifest, "--", "python", "train.py")
    wait_until("steps", lambda: "[rank 1] step 2\n" in log.read_text() or client.poll() is not None, 240)
    os.killpg(client.pid, signal.SIGINT)
    assert client.wait(60) == 130
    assert "detached, and the job goes on" in log.read_text()

    (user.folder / "train.py").unlink()
    user.run("kubectl", "delete", "pod", namespace.pods()[1]["metadata"]["name"])
    follower, followed = user.start("follow.log", "shardkeep", "logs", "--follow", "job")
    wait_until(
        "the new pod's steps", lambda: re.search(r"(?s)1] attempt,1.*1] step", followed.read_text()), 240
    )
    (namespace.trainer.work / "stop-submitted").touch()
    assert follower.wait(120) == 0
    steps = namespace.status()["step"]
    assert followed.read_text().endswith(f"shardkeep: the job is complete at step {steps}\n")
    assert not re.search("is missing|may lack|not kept", followed.read_text())

    seen = f"read,{zlib.crc32(noise)},.shardkeep-project,mes données,parts,train.py"
    for output in user.run("shardkeep", "logs", "job"), followed.read_text():
        for rank in 0, 1:
            attempts = re.findall(rf"^\[rank {rank}] attempt,(.*)", output, re.M)
            assert attempts == [f"0,{seen}", f"1,{seen}"]
            taken = [int(step) for step in re.findall(rf"^\[rank {rank}] step (\d+)$", output, re.M)]
            # The iteration that was cut short may print twice, or not at all if it had committed.
            assert taken == sorted(taken)
            assert max(len(taken) - len(set(taken)), len({*range(1, steps + 1)} - set(taken))) <= 1
    assert re.findall("^attempt,(.)", user.run("shardkeep", "logs", "--rank=1", "job"), re.M) == ["0", "1"]

    user.run("kubectl", "delete", "trainingjob", "job")
    left = ["kubectl", "get", "secrets,configmaps", "--output=name"]
    wait_until("the project and the logs to go", lambda: "/job-" not in user.run(*left))


def test_a_job_says_why_it_waits_and_once_that_nothing_would_keep_the_file_it_writes(namespace, user):
    user.write({"train.py": WRITE})
    job = namespace.job("train.py", replicas=2, ranksPerPod=2, recovery={"maxRestarts": 0}, keepPods="Never")
    user.write({"job.json": json.dumps(job)})
    namespace.kubectl("create", "quota", "none", "--hard=pods=0")
    client, log = user.start("submit.log", "shardkeep", "submit", "-f", "job.json")
    wait_until("the reason", lambda: re.search("the job waits: Blocked: .*quota", log.read_text()))
    namespace.kubectl("delete", "quota", "none")
    assert client.wait(240) == 1
    wait_until("the pods to go", lambda: not namespace.pods())
    later, kept = user.start("logs.log", "shardkeep", "logs", "job")
    assert later.wait(60) == 0
    for output in log.read_text(), kept.read_text():
        assert (output.count("Traceback"), output.count("the job failed: ReadOnlyFolder")) == (1, 1)
        assert sorted(re.findall(r"^\[rank (.)] begun$", output, re.M)) == list("0123")
        assert output.count("--volume CLAIM") == 1


def test_the_tutorial_works_on_a_cluster(namespace, trainer, user):
    (results := trainer.work / "results").mkdir()
    results.chmod(0o777)
    size = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    source = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": namespace.cluster.node_path(results)}}
    claim = {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": "results"}
    for kind, spec in ("PersistentVolume", source), ("PersistentVolumeClaim", claim):
        namespace.apply(
            {"apiVersion": "v1", "kind": kind, "metadata": {"name": "results"}, "spec": size | spec}
        )
    tutorial.save_files(user.folder)
    # The nodes have no registry to pull the tutorial's image from.
    job = yaml.safe_load(tutorial.FILES["job.yaml"])
    del job["spec"]["template"]["spec"]["containers"][0]["image"]
    # Kubelet never starts a pod that has two volumes for one claim.
    again = {"persistentVolumeClaim": {"claimName": "results"}}
    job["spec"]["checkpoint"] = {"uri": "/results/checkpoints/tutorial", "volume": again}
    user.write({"job.yaml": yaml.safe_dump(trainer.adopt(job)), "out/stale": "from part 3"})

    plain, log = user.start("plain.log", *tutorial.LOCAL[0])
    _, submitted, status, logs, _ = (user.run(*command) for command in tutorial.ON_A_CLUSTER)
    assert plain.wait(120) == 0
    assert tutorial.errors(submitted) == pytest.approx(tutorial.errors(log.read_text()) * 2, abs=0.0011)
    assert sorted(logs.splitlines()) == sorted(submitted.splitlines())
    assert re.search(r"tutorial +Complete +\d +200 ", status)
    assert (results / "tutorial/out/model.safetensors").exists()
    assert not (results / "tutorial/out/stale").exists()
    assert any((results / "checkpoints/tutorial").iterdir())
