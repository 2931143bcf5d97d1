"""What `shardkeep submit` sends and refuses, and what `logs` makes of a job whose pods are gone.

A stand-in takes kubectl's place. tests/e2e/test_submit.py has the real one.
"""

import base64
import io
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile

import pytest
import yaml

KUBECTL = """
import json, os, pathlib, sys
folder, words = pathlib.Path(sys.argv[0]).parent, [word for word in sys.argv[1:] if word[0] != "-"]
with open(folder / "calls", "a") as calls:
    print(json.dumps([sys.argv[1:], given := sys.stdin.read()]), file=calls)
if words[0] == "get":
    answer = folder / words[1].partition(".")[0]
    print(answer.read_text() if answer.exists() else "")
elif '"Secret"' in given and "REFUSES" in os.environ:
    sys.exit("exceeded quota")
elif words[0] == "create":
    created = json.loads(given)
    created.setdefault("metadata", {}).update(uid="u", namespace="team")
    print(json.dumps(created))
"""
TRAIN = ("--image=pytorch", "--", "python", "train.py")


class Cluster:
    def __init__(self, sandbox):
        self.sandbox, self.folder = sandbox, sandbox.folder.with_name("bin")
        self.folder.mkdir()
        (self.folder / "kubectl").write_text(f"#!{sys.executable}{KUBECTL}")
        (self.folder / "kubectl").chmod(0o755)
        self.write({"train.py": "print(1)"})

    def write(self, files):
        for name, contents in files.items():
            (path := self.sandbox.folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())

    def run(self, *args, **variables):
        return self.sandbox.start(*args, env={"PATH": str(self.folder), "HOME": str(self.folder)} | variables)

    def send(self, into):
        """Submits the folder. Returns what starts the launchers, with `into` as their volume."""
        assert "no volume" not in self.run("submit", "--detach", "--volume=results", *TRAIN).exits(0).stderr
        job, secrets = (json.loads(given) for _, given in self.calls[-2:])
        (part := self.folder / "part").write_bytes(base64.b64decode(secrets["items"][0]["data"]["part"]))
        [variable] = job["spec"]["template"]["spec"]["containers"][0]["env"]
        delivery = json.loads(variable["value"]) | {
            "parts": [str(part)],
            "into": str(into),
            "start": str(into),
        }
        env = {variable["name"]: json.dumps(delivery)}
        return lambda pods=2: self.sandbox.start("run", f"--set=replicas={pods}", "--", "true", env=env)

    @property
    def calls(self):
        calls = self.folder / "calls"
        return [json.loads(line) for line in calls.read_text().splitlines()] if calls.exists() else []


@pytest.fixture
def cluster(sandbox):
    return Cluster(sandbox)


def test_the_folder_is_sent_in_secrets_that_the_job_owns_without_what_is_ignored_or_secret(cluster, sandbox):
    noise = random.Random(0).randbytes(2_500_000)
    sent = {".gitignore": "\ufeffdata/\r\n*.log\r\n", "my données/é 1.bin": noise, "data/small.csv": "1"}
    left = ["data/big.csv", "a.log", ".env", "deep/.aws/config", "env/pyvenv.cfg", "env/x.py", ".git/config"]
    cluster.write(sent | dict.fromkeys(left, "x"))
    (sandbox.folder / "link").symlink_to("/etc/passwd")
    command = cluster.run("submit", "--detach", "--include=./data/small.csv", *TRAIN, "$(HOME)").exits(0)

    job, secrets = (json.loads(given) for _, given in cluster.calls)
    assert command.stdout == job["metadata"]["name"] + "\n"
    assert job["spec"]["template"]["spec"]["containers"][0]["command"] == ["python", "train.py", "$$(HOME)"]
    assert "--namespace=team" in cluster.calls[1][0]
    assert [secret["metadata"]["ownerReferences"][0]["uid"] for secret in secrets["items"]] == ["u"] * 3
    packed = b"".join(base64.b64decode(secret["data"]["part"]) for secret in secrets["items"])
    with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
        assert {member.name for member in tar if member.isfile()} == {*sent, "train.py"}
        assert tar.extractfile("my données/é 1.bin").read() == noise
    assert "credentials, unless you --include it: .env, deep/.aws\n" in command.stderr
    assert "without what they lead to: link\n" in command.stderr
    assert "the job has no volume and no checkpoint" in command.stderr


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_git_decides_what_is_ignored_and_credentials_stay_even_if_it_tracks_them(cluster, sandbox):
    (cluster.folder / "git").symlink_to(shutil.which("git"))
    (cluster.folder / "excludes").write_text("mine.yaml")
    secret = ["data/kaggle.json", "secrets/db.yaml", "wandb_key.txt"]
    tracked = ["pkg/data/loader.py", "data/gone.py", *secret]
    cluster.write(dict.fromkeys([*tracked, "pkg/data/big.csv", "new/mine.yaml", "new/a.py"], "x"))
    cluster.write({".gitignore": "data/", "new/a.py": "f'postgres://me:{password}@db:5432/x'"})
    env = {"PATH": str(cluster.folder), "HOME": str(cluster.folder)}
    for words in ["init"], ["config", "core.excludesFile", "~/excludes"], ["add", "--force", *tracked]:
        subprocess.run(["git", *words], cwd=sandbox.folder, env=env, check=True)
    (sandbox.folder / "data/gone.py").unlink()
    _, *sent, left = cluster.run("submit", "--dry-run", *TRAIN).exits(0).stderr.splitlines()
    assert [name.strip() for name in sent] == [".gitignore", "new/a.py", "pkg/data/loader.py", "train.py"]
    assert left.endswith(": data/kaggle.json, secrets, wandb_key.txt")
    assert "  new/mine.yaml\n" in cluster.run("submit", "--dry-run", "--include=.", *TRAIN).exits(0).stderr
    command = cluster.run("submit", *TRAIN[:-1], sandbox.folder.resolve() / "train.py")
    assert "elsewhere: write train.py" in command.exits(2).stderr


def test_a_volume_gets_the_edits_and_keeps_all_that_submit_did_not_write(cluster, sandbox):
    volume = cluster.folder / "volume"

    def files():
        paths = (path for path in volume.rglob("*") if path.is_file() and path.name != ".shardkeep-project")
        return {str(path.relative_to(volume)): path.read_text() for path in paths}

    cluster.write(dict.fromkeys(["out/model.pt", "out/same.pt", "old/old.py", "used.txt"], "local"))
    launch = cluster.send(volume)
    launch().exits(0)
    results = {"out/model.pt": "large", "out/same.pt": "local", "out/new.pt": "large"}
    for name, text in results.items():
        (volume / name).write_text(text)
    os.utime(volume / "out/same.pt", (1, 1))
    (volume / "used.txt").unlink()
    launch().exits(0)
    assert files() == results | {"old/old.py": "local", "train.py": "print(1)"}

    for name in "out/same.pt", "old/old.py", "used.txt":
        (sandbox.folder / name).unlink()
    cluster.write({"train.py": "print(2)", "out/new.pt": "local"})
    assert "kept the volume's own out/model.pt, out/new.pt," in cluster.send(volume)().exits(0).stderr
    assert files() == results | {"train.py": "print(2)"}

    (volume / "train.py").write_text("print(3)")
    assert "it has another train.py" in cluster.send(volume)(pods=1).exits(1).stderr
    (volume / ".shardkeep-project").unlink()
    assert "it has another out/model.pt" in cluster.send(volume)(pods=1).exits(1).stderr
    assert files() == results | {"train.py": "print(3)"}


def test_a_dry_run_prints_a_manifest_and_needs_no_cluster(cluster):
    flags = ("--dry-run", "--name=no", "-n", "b", "--set=replicas=3", "--set=template.spec.hostIPC=true")
    command = cluster.run("submit", *flags, *TRAIN, "on", "1e3").exits(0)
    job = yaml.safe_load(command.stdout)
    pod = job["spec"]["template"]["spec"]
    assert (job["metadata"], job["spec"]["replicas"]) == ({"name": "no", "namespace": "b"}, 3)
    assert (pod["hostIPC"], pod["containers"][0]["command"]) == (True, ["python", "train.py", "on", "1e3"])
    assert (command.stderr.splitlines()[1:], cluster.calls) == (["  train.py"], [])


@pytest.mark.parametrize(
    ("files", "args", "says"),
    [
        ({}, TRAIN[1:], "give --image"),
        ({}, TRAIN[:1], "nothing to run"),
        ({}, ("--name=My job", *TRAIN), "lower-case"),
        ({}, ("--include=../tmp", *TRAIN), "nothing of that name"),
        ({}, (*TRAIN[:2], "torchrun", "--nnodes=2", "train.py"), "contradicts"),
        ({}, (*TRAIN, "--output_dir", "out"), "has --output_dir out, but files"),
        ({"train.py": "\nsave(model, 'out')"}, TRAIN, "line 2 of train.py is `save(model, 'out')`, but"),
        ({".gitignore": "*.csv", "a.csv": ""}, (*TRAIN, "--data=a.csv"), "add --include a.csv"),
        ({"hub.py": f"\nlogin('hf_{'a' * 34}')"}, TRAIN, "line 2 of hub.py looks like a key"),
        (
            {"db.yaml": ":".join(["db: postgres://me", "password@db/x"])},
            TRAIN,
            "line 1 of db.yaml looks like",
        ),
        ({}, (*TRAIN[:-1], "trian.py"), "the working folder has no trian.py"),
        ({}, ("--volume=a", "--set=checkpoint.uri=ckpt", *TRAIN), "checkpoint.uri=/project/checkpoints/NAME"),
        ({"a.bin": 9 << 20, "b.bin": 1 << 20}, TRAIN, "are:\n    9.0 MiB  a.bin\n    1.0 MiB  b.bin\n"),
    ],
)
def test_a_refusal_names_its_fix_and_sends_nothing(cluster, files, args, says):
    noise = random.Random(0).randbytes
    cluster.write({name: noise(what) if isinstance(what, int) else what for name, what in files.items()})
    assert says in cluster.run("submit", *args).exits(2).stderr
    assert cluster.calls == []


def test_a_job_whose_project_cannot_be_sent_is_deleted(cluster):
    log = cluster.run("submit", "--name=a", *TRAIN, REFUSES="1").exits(1).stderr
    assert "cannot send the project: exceeded quota. The job has been deleted" in log
    assert cluster.calls[-1][0][1:4] == ["delete", "trainingjob", "a"]
    assert "kubectl must be on PATH" in cluster.run("submit", *TRAIN, PATH="/nowhere").exits(1).stderr


def test_logs_merges_what_was_kept_and_names_what_was_not(cluster):
    def kept(index, generation, *lines, uid="u", missing=""):
        labels = {"shardkeep.dev/pod-index": str(index), "shardkeep.dev/generation": str(generation)}
        log = "".join(f"2026-01-01T00:00:0{second}Z {text}\n" for second, text in lines)
        metadata = {"labels": labels, "ownerReferences": [{"uid": uid}]}
        return {"metadata": metadata, "data": {"log": log, "missing": missing}}

    assert "there is no job a " in cluster.run("logs", "trainingjob/a").exits(2).stderr
    job = yaml.safe_load(cluster.run("submit", "--dry-run", "--set=replicas=2", *TRAIN).exits(0).stdout)
    failed = {"type": "Failed", "status": "True", "reason": "Odd", "message": "why\nand how"}
    job["metadata"]["uid"] = "u"
    job["status"] = {
        "phase": "Failed",
        "conditions": [failed | {"lastTransitionTime": "2026-01-01T00:00:09Z"}],
        "roster": {"founded": 1, "generation": 2, "pods": [1, 2]},
    }
    ending = (8, "shardkeep: the job failed: Odd: why"), (9, "shardkeep: | and how")
    logs = [
        kept(0, 1, (1, "a"), (3, "c"), *ending),
        kept(1, 2, (2, "b"), *ending, missing="only its last 3 lines were kept"),
        kept(1, 1, (1, "another job's"), uid="other"),
    ]
    (cluster.folder / "trainingjobs").write_text(json.dumps(job))
    (cluster.folder / "configmaps").write_text(json.dumps({"items": logs}))
    command = cluster.run("logs", "a").exits(0)
    assert command.stdout == "[rank 0] a\n[rank 1] b\n[rank 0] c\n"
    assert "the log of pod 1 of generation 1 is missing" in command.stderr
    assert "pod 1 of generation 2 may lack lines: only its last 3" in command.stderr
    assert command.stderr.count("and how") == 1
    assert cluster.run("logs", "a", "--rank=0", "--follow").exits(1).stdout == "a\nc\n"
