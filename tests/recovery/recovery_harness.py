"""Runs loop.py under `shardkeep run`."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import warm
from torch.utils._pytree import tree_map_only

SHARDKEEP = Path(sys.executable).with_name("shardkeep")
LOOP = Path(__file__).with_name("loop.py")
SMALL = ("replicas=2", "chunks.size=4Ki", "chunks.cacheSize=8Ki")


@dataclass
class Run:
    folder: Path
    output: str

    @property
    def results(self):
        return [torch.load(path) for path in sorted(self.folder.glob("?.pt"))]

    def says(self, *phrases):
        assert all(phrase in self.output for phrase in phrases), self.output
        return self

    def equals(self, other):
        assert len(self.results) == len(other.results) > 0
        torch.testing.assert_close(self.results, other.results, rtol=0, atol=0)
        return self


def shardkeep(*arguments, code=0, **variables):
    done = subprocess.run(
        [SHARDKEEP, *map(str, arguments)],
        env=os.environ | {"OMP_NUM_THREADS": "1"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert done.returncode == code, done.stdout
    return done.stdout


def run(folder, *settings, faults=(), script=(LOOP,), code=0, **variables):
    for stale in folder.glob("?.pt"):
        stale.unlink()
    # A trainer that harms its pod finds it through its parent, and a standby needs a real trainer.
    is_real = "recovery.standby=true" in settings or any(how not in ("kill", "raise") for *_, how in faults)
    flags = [f"--set={setting}" for setting in (*SMALL, f"recovery.standby={json.dumps(is_real)}", *settings)]
    variables |= {"OUT": str(folder), "FAULTS": json.dumps(faults)} | ({} if is_real else warm.variables)
    return Run(folder, shardkeep("run", *flags, "--", sys.executable, *script, code=code, **variables))


def steps_in(folder):
    return sorted(int(path.parent.name.split("-")[1]) for path in folder.glob("step-*/manifest.json"))


def run_real_loops(folder, kills, **variables):
    settings = ("replicas=1", "ranksPerPod=2", "recovery.maxRestarts=10")
    return run(folder, *settings, script=[LOOP.with_name("real_loops.py")], KILLS=str(kills), **variables)


def differences(calm, killed, name):
    """The two runs' results of one loop, on the ranks where they differ."""

    def exact(run, rank):
        result = torch.load(run.folder / f"{name}.{rank}.pt", weights_only=False)
        return repr(tree_map_only(torch.Tensor, torch.Tensor.tolist, result))

    return [pair for rank in range(2) if len({*(pair := (exact(calm, rank), exact(killed, rank)))}) > 1]
