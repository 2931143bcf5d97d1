"""The jobs that tests run in. Their chunks and caches are so small that chunks are evicted all the time."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import warm

SHARDKEEP = Path(sys.executable).with_name("shardkeep")
TIMEOUT_SECONDS = 1200


@dataclass(frozen=True)
class Job:
    name: str
    pods: int
    settings: tuple[str, ...] = ()
    ranks_per_pod: int = 1

    @property
    def world_size(self):
        return max(self.pods, 1) * self.ranks_per_pod

    def run(self, command, cwd=None, **variables):
        """With no pods, the command runs by itself, as `python train.py` would."""
        size = (f"replicas={self.pods}", f"ranksPerPod={self.ranks_per_pod}")
        once = "recovery={maxRestarts: 0, standby: false}"
        settings = (*size, once, "chunks.size=4Ki", "chunks.cacheSize=8Ki", *self.settings)
        launcher = (
            [SHARDKEEP, "run", *(f"--set={setting}" for setting in settings), "--"] if self.pods else []
        )
        return subprocess.run(
            [*launcher, *command],
            cwd=cwd,
            env=os.environ | {"OMP_NUM_THREADS": "1"} | warm.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )


def groups(**sizes):
    return "processGroups=" + json.dumps([{"name": r, "role": r, "size": size} for r, size in sizes.items()])


ALONE = Job("alone", 0)
TWO = Job("two", 2)
THREE_OWNERS = Job("three-owners", 3, ("chunks.layout=owner",))
FOUR = Job("two-pods-of-two", 2, ranks_per_pod=2)
HYBRID = Job("replicate-by-shard", 4, (groups(replicate=2, shard=2),))
REPLICAS = Job("replicas", 2, (groups(replicate=2),))
SLICED = Job("shard-by-model", 2, (groups(shard=2, model=2),), ranks_per_pod=2)
BF16 = Job("bf16", 2, ("precision=bf16",))
BF16_WIDE_SUMS = Job("bf16-reduced-in-fp32", 2, ("precision=bf16", "chunks.reduceInFp32=true"))
FP16 = Job("fp16", 2, ("precision=fp16",))
ON_DISK = Job(
    "on-disk", 2, ("offload={device: nvme, parameters: true}", "ioPool={size: 2, bufferSize: 128Ki}")
)

EVERY_LAYOUT = (TWO, THREE_OWNERS, FOUR, HYBRID, REPLICAS, ON_DISK)


def on(*jobs):
    return pytest.mark.parametrize("job", jobs, ids=lambda job: job.name)
