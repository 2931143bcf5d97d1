"""Compares shardkeep with DDP, FSDP2 and DeepSpeed, and exits 1 if it misses a target.

The tables go to stdout, as Markdown. docs/benchmarks.md has the method.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import distributions
from pathlib import Path

import bench_tables
import psutil
from bench_delay import delay
from bench_host import host
from bench_large import large
from bench_operator import operator
from bench_recovery import recovery
from bench_resume import kills, loop_state
from bench_runs import ALLOCATORS, BIN
from bench_simulation import simulation
from bench_soak import soak
from bench_store import store
from bench_training import clipping, memory, muon, training, variants
from bench_tuning import chunks, growth, tensors, traffic

HERE = Path(__file__).parent


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, choices in {
        "--parts": list(PARTS),
        "--contenders": ["floor", "ddp", "fsdp2", "deepspeed", "shardkeep"],
        "--precisions": ["bf16", "fp32"],
        "--allocators": list(ALLOCATORS),
    }.items():
        parser.add_argument(flag, nargs="+", choices=choices, default=choices, help="default: all")
    parser.add_argument("--disk", default="/var/tmp", help="a folder with 30 GB free (default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=2, help="runs of each case (default: 2)")
    parser.add_argument("--warmup", type=positive, default=3, help="untimed steps in a run (default: 3)")
    parser.add_argument("--steps", type=positive, default=8, help="timed steps in a run (default: 8)")
    # Elsewhere, PyTorch takes some 40 times as long for bf16.
    if not re.search(r"\bavx512bw\b|\bbf16\b", Path("/proc/cpuinfo").read_text()):
        parser.set_defaults(precisions=["fp32"])
    return parser.parse_args()


def kernel(args):
    ours = ["cargo", "run", "--quiet", "--release", "-p", "shardkeep-device", "--example", "adamw_rate"]
    rates = defaultdict(list)
    for argv in [ours, [sys.executable, HERE / "bench_kernel.py"]] * args.rounds:
        for line in subprocess.check_output(argv, cwd=HERE, text=True).splitlines():
            print("AdamW", line, file=sys.stderr)
            path, rate = line.split()
            rates[path].append(float(rate))
    return bench_tables.kernel(rates)


def history(_args):
    argv = [BIN / "shardkeep", "run", "--", sys.executable, HERE / "bench_history.py"]
    output = subprocess.check_output(argv, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)
    return bench_tables.history([json.loads(line) for line in output.splitlines()])


PARTS = {
    part.__name__: part
    for part in (
        training,
        host,
        variants,
        memory,
        muon,
        clipping,
        chunks,
        traffic,
        delay,
        tensors,
        growth,
        kernel,
        large,
        history,
        recovery,
        store,
        loop_state,
        kills,
        soak,
        operator,
        simulation,
    )
}


def machine():
    fields = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = next(
        (value.strip() for name, _, value in fields if name.strip() == "model name"), os.uname().machine
    )
    packages = {
        d.name: d.version for d in distributions() if d.name in ("torch", "transformers", "deepspeed")
    }
    versions = ", ".join(f"{name} {version}" for name, version in sorted(packages.items()))
    gib = psutil.virtual_memory().total / 2**30
    return f"{len(os.sched_getaffinity(0))} cores of {cpu}, {gib:.0f} GiB; {versions}"


def main():
    args = parse_args()
    # Unwinds as Ctrl-C does, so that the contender is stopped and its files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # On spare cores the sidecars would work for free, while the peers kept to their one thread.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print(
        f"{machine()}. Only {' and '.join(args.precisions)} targets are judged.\n",
        flush=True,
    )
    targets = []
    for part in args.parts:
        table, found = PARTS[part](args)
        print(f"{table}\n", flush=True)
        targets += found
    if targets:
        print(bench_tables.verdicts(targets))
    sys.exit(not all(target.met for target in targets))


if __name__ == "__main__":
    main()
