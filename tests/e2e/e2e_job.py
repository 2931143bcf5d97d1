"""A job that runs programs/counter.py, judged by its status and by what it records in its folder."""

import itertools
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from devtools.shell import run, wait_until


class Iteration(NamedTuple):
    life: str
    ranks: int
    steps: int


class Job:
    def __init__(self, namespace, name="job", replicas=2, resources=None, **spec):
        self.namespace, self.name, self.replicas = namespace, name, replicas
        self.folder = namespace.trainer.work / f"{namespace.name}-{name}"
        self.folder.mkdir()
        os.chmod(self.folder, 0o777)
        if "checkpoint" in spec:
            spec["checkpoint"]["volume"] = {"hostPath": {"path": namespace.cluster.node_path(self.folder)}}
        # As one user, so that the checkpoints can be removed again.
        pod = {"securityContext": {"runAsUser": namespace.trainer.user}} | spec.pop("pod", {})
        program = ["programs/counter.py", f"/work/{self.folder.name}"]
        job = namespace.job(*program, name=name, replicas=replicas, pod=pod, **spec)
        job["spec"]["template"]["spec"]["containers"][0]["resources"] = resources or {}
        namespace.apply(job)

    def status(self):
        return self.namespace.status(self.name)

    def pods(self):
        return self.namespace.pods(self.name)

    def iterations(self):
        path = self.folder / "steps"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [Iteration(life, int(ranks), int(steps)) for life, ranks, steps in map(str.split, lines)]

    def lives(self):
        return {iteration.life for iteration in self.iterations()}

    def wait_until(self, what, attempt):
        def unless_failed():
            assert (status := self.status()).get("phase") != "Failed", status
            return attempt()

        wait_until(what, unless_failed, 300, 1)

    def wait_for_training(self, other_than=()):
        """Until all pods are in place, and trainers that are none of those lives take steps from now on."""
        start = len(self.iterations())

        def trains():
            status = self.status()
            new = [
                x for x in self.iterations()[start:] if x.life not in other_than and x.ranks == self.replicas
            ]
            is_whole = (status.get("phase"), status.get("readyPods")) == ("Running", self.replicas)
            return len(new) >= 3 and is_whole and len(self.pods()) == self.replicas

        self.wait_until(f"{self.name} to train", trains)
        self.assert_no_step_was_lost()
        return self

    def assert_no_step_was_lost(self):
        lives = {}
        for iteration in self.iterations():
            lives.setdefault(iteration.life, []).append(iteration.steps)
        spans = [(steps[0], steps[-1]) for steps in lives.values()]
        assert all(last <= first for (_, last), (first, _) in itertools.pairwise(spans)), spans

    def outlives(self, harm):
        """It must restart the trainers, however often."""
        lives = self.lives()
        harm()
        self.wait_for_training(other_than=lives)

    def drain(self, node, seconds=300):
        own = [f"--pod-selector=shardkeep.dev/job={self.name}", "--delete-emptydir-data"]
        try:
            self.namespace.kubectl("drain", node, *own, f"--timeout={seconds}s")
        finally:
            self.namespace.kubectl("uncordon", node)

    def completes(self):
        (self.folder / "stop").touch()
        self.namespace.wait_for_end("Complete", self.name, seconds=300)
        self.assert_no_step_was_lost()
        return self.status()

    def assert_bits_of_an_undisturbed_run(self):
        with tempfile.TemporaryDirectory() as folder:
            settings = [f"--set=replicas={self.replicas}", "--set=recovery.standby=false"]
            program = [Path(__file__).with_name("programs") / "counter.py", folder, self.status()["step"]]
            run(Path(sys.executable).with_name("shardkeep"), "run", *settings, "--", sys.executable, *program)
            assert (self.folder / "bits").read_text() == Path(folder, "bits").read_text()
