"""Kills trainers and sidecars at random moments, and checks that no committed step is lost.

Run as a program, it is the trainer, which goes on until the step that the file `stop` names.
"""

import hashlib
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from bench_runs import BIN, stop
from bench_tables import Target, table

KILLS, SIDECAR_EVERY = 200, 20
SETTINGS = [
    "replicas=2",
    "chunks={size: 16Ki, cacheSize: 32Ki}",
    "recovery={peerCopies: 1, maxRestarts: 1000}",
]


def trainer(folder):
    import torch
    from torch import nn

    import shardkeep

    torch.manual_seed(shardkeep.rank())
    blocks = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(0.1))]
    model = nn.Sequential(*blocks)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    shardkeep.shard(model, optimizer)
    print("from", shardkeep.step(), os.getpid())
    for _ in shardkeep.resumable(itertools.count(), scheduler=scheduler):
        if (folder / "stop").exists() and shardkeep.step() >= int((folder / "stop").read_text()):
            break
        loss = (model(x := torch.randn(16, 64)) - x).square().mean()
        # The forward pass has had this step's weights.
        print("committed", shardkeep.step())
        loss.backward()
        optimizer.step()
        scheduler.step()
    values = b"".join(value.numpy().tobytes() for value in model.state_dict().values())
    print("digest", shardkeep.rank(), hashlib.sha256(values).hexdigest())


def start(folder):
    argv = [BIN / "shardkeep", "run", *(f"--set={setting}" for setting in SETTINGS), "--", sys.executable]
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.DEVNULL,
        "text": True,
        "start_new_session": True,
    }
    return subprocess.Popen([*argv, __file__, folder], env=os.environ | {"OMP_NUM_THREADS": "1"}, **options)


def digests(lines):
    return sorted(line for line in lines if "] digest" in line)


def soak(_args):
    dice, committed, lost = random.Random(0), 0, 0
    with tempfile.TemporaryDirectory(prefix="bench-") as folder, start(folder) as job:

        def read_until(word, count):
            """Returns the last number of each such line."""
            nonlocal committed, lost
            found = []
            while len(found) < count:
                kind, *numbers = job.stdout.readline().split()[2:] or sys.exit("the job has ended early")
                lost += max(committed - int(numbers[0]), 0) if kind == "from" else 0
                committed = max(committed, int(numbers[0])) if kind == "committed" else committed
                found += [int(numbers[-1])] if kind == word else []
            return found

        try:
            for kill in range(1, KILLS + 1):
                victims = read_until("from", 2)
                if kill % SIDECAR_EVERY == 0:
                    # Both copies must be whole again before another pod is lost.
                    read_until("committed", 6)
                    victims = [p.pid for p in psutil.Process(job.pid).children() if "sidecar" in p.cmdline()]
                time.sleep(dice.uniform(0, 0.15))
                os.kill(dice.choice(victims), signal.SIGKILL)
            read_until("from", 2)
            Path(folder, "last").write_text(str(last := committed + 500))
            Path(folder, "last").rename(Path(folder, "stop"))
            disturbed = digests(job.stdout)
        finally:
            stop(job)
        with start(folder) as calm:
            is_same = len(disturbed) == 2 and digests(calm.stdout) == disturbed
    row = [str(KILLS), str(KILLS // SIDECAR_EVERY), str(last), str(lost), "yes" if is_same else "NO"]
    return table(["Kills", "Of sidecars", "Steps", "Committed steps lost", "Bit-identical"], [row]), [
        Target(f"{KILLS} random kills lose no committed step", f"{lost} lost", lost == 0 and is_same)
    ]


if __name__ == "__main__":
    trainer(Path(sys.argv[1]))
