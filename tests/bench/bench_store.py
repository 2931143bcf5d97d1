"""How fast a checkpoint goes to and comes from a store that gives each connection 90 MB/s, as S3 does."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench_runs import BIN, START_TIMEOUT_S
from bench_tables import Target, table

sys.path.insert(0, str(Path(__file__).parents[1] / "stores"))

import store_servers
from store_relay import Relay

RATE, MIN_SPEED_UP = 90e6, 4

TRAINER = """
import time
started = time.time()
import json, os, torch, shardkeep
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(48)))
optimizer = torch.optim.AdamW(model.parameters())
start = time.time()
shardkeep.shard(model, optimizer)
in_shard = time.time() - start
for _ in shardkeep.resumable(range(1)):
    model(torch.ones(1024)).sum().backward()
    optimizer.step()
print(json.dumps([started, in_shard, time.time()]))
"""


def job(variables):
    """Its seconds before the script and in shard(), and those after the script."""
    settings = ["--set=checkpoint.uri=s3://bucket/job", "--set=recovery.standby=false"]
    argv, start = [BIN / "shardkeep", "run", *settings, "--", sys.executable, "-c", TRAINER], time.time()
    output = subprocess.check_output(argv, env=os.environ | variables, timeout=START_TIMEOUT_S)
    started, in_shard, ended = json.loads(output.splitlines()[-1])
    return started - start + in_shard, time.time() - ended


def store(args):
    with (
        tempfile.TemporaryDirectory(prefix="bench-", dir=args.disk) as folder,
        store_servers.seaweedfs(Path(folder), is_open=True) as server,
        Relay(server.address, rate=RATE) as relay,
    ):
        # A new server may take seconds over its first write, whatever its size.
        server.ask("bucket/first", "-XPUT", "--data", "x")
        _, write = job(server.s3(relay.url))
        [key] = re.findall(r"<Key>([^<]*state-00000[^<]*)", server.ask("bucket?prefix=job"))
        one = [
            "--output",
            os.devnull,
            "--write-out",
            "%{size_download} %{time_total}",
            f"{relay.url}/bucket/{key}",
        ]
        size, once = map(float, subprocess.check_output([*store_servers.CURL, *one]).split())
        load = min(job(server.s3(relay.url))[0] for _ in range(args.rounds))
    cases = {
        "One connection, read once": once,
        "shardkeep writes": write,
        "shardkeep verifies and loads": load,
    }
    rows = [[case, f"{seconds:.1f}", f"{size / seconds / 1e6:.0f}"] for case, seconds in cases.items()]
    speed_up = 2 * once / load
    claim = f"a checkpoint loads {MIN_SPEED_UP}x as fast as one connection verifies and then reads it"
    return table([f"A checkpoint of {size / 1e6:.0f} MB", "Time (s)", "MB/s"], rows), [
        Target(claim, f"{speed_up:.1f}x", speed_up >= MIN_SPEED_UP)
    ]
