"""How good `auto` and `plan` are, and how traffic and overhead grow."""

import json
import re
import subprocess
import sys
from pathlib import Path
from statistics import median

from bench_runs import BIN, Case, environment, interleave, job_flags, measure, step_seconds, usual_commands
from bench_tables import Target, table

CHUNK_SIZES = ("auto", "1Mi", "4Mi", "16Mi", "64Mi")
MAX_OVER_BEST, MAX_PLAN_ERROR, MAX_OVER_MINIMUM = 1.05, 0.1, 1.05
TENSORS, MAX_GROWTH = (1_000, 10_000), 11


def planned_mib(case: Case) -> int:
    argv = [BIN / "shardkeep", "plan", *job_flags(case), case.model]
    return int(
        re.search(
            r"needs (\d+)Mi of memory", subprocess.check_output(argv, env=environment(case), text=True)
        )[1]
    )


def chunks(args):
    # The tuned allocator takes PyTorch's page faults, and their noise, out of the step.
    cases = [
        Case(args.precisions[0], "tuned", "shardkeep", settings=(f"chunks.size={size}",))
        for size in CHUNK_SIZES
    ]
    runs = interleave(cases, args)
    seconds = [step_seconds(runs[case]) for case in cases]
    planned = [planned_mib(case) for case in cases]
    peaks = [max(run.peaks.sidecar_bytes for run in runs[case]) >> 20 for case in cases]
    rows = [
        [size, f"{s:.2f}", str(plan), str(peak)]
        for size, s, plan, peak in zip(CHUNK_SIZES, seconds, planned, peaks, strict=True)
    ]
    over_best, error = seconds[0] / min(seconds), planned[0] / peaks[0] - 1
    return table(["Chunks", "Step (s)", "`plan` (MiB)", "Sidecar's peak (MiB)"], rows), [
        Target("`auto` within 5% of the best chunk size", f"{over_best:.2f}x", over_best <= MAX_OVER_BEST),
        Target("`plan` within 10% of the sidecar's peak", f"{error:+.1%}", abs(error) <= MAX_PLAN_ERROR),
    ]


def traffic(args):
    rows, targets = [], []
    for ranks in (2, 4, 8):
        # The batch has no bearing on traffic, and eight standbys would only take memory.
        case = Case(
            args.precisions[0],
            "default",
            "shardkeep",
            sequences=1,
            ranks=ranks,
            settings=("recovery.standby=false",),
        )
        first = measure(case, args).ranks[0]
        sent = median(first["loopback_bytes"]) / ranks
        # One all-gather of the weights, and one reduce-scatter of the gradients.
        least = 2 * first["parameters"] * {"bf16": 2, "fp32": 4}[case.precision] * (ranks - 1) / ranks
        rows.append([str(ranks), f"{sent / 2**20:.1f}", f"{least / 2**20:.1f}"])
        claim = f"{ranks} ranks send within 5% of the minimum"
        targets.append(Target(claim, f"{sent / least:.3f}x", sent <= MAX_OVER_MINIMUM * least))
    return table(["Ranks", "Sent per rank and step (MiB)", "Minimum (MiB)"], rows), targets


def tensors(args):
    trainer = [sys.executable, Path(__file__).with_name("bench_tensors.py")]
    case = Case("fp32", "default", "shardkeep", settings=("recovery.standby=false",))
    results = {count: [] for count in TENSORS}
    for count in TENSORS * args.rounds:
        [(argv, env)] = usual_commands(case, [*trainer, str(count), str(args.warmup), str(args.steps)], 0)
        results[count].append(json.loads(subprocess.check_output(argv, env=env)))
    few, many = ([median(figures) for figures in zip(*rounds, strict=True)] for rounds in results.values())
    rows = [
        [f"{count:,}", *(f"{s:.3f}" for s in row)] for count, row in zip(TENSORS, (few, many), strict=True)
    ]
    growths = {"start-up": many[0] / few[0], "overhead in a step": (many[1] - many[2]) / (few[1] - few[2])}
    return table(["Tensors", "`shard()` (s)", "Step (s)", "Forward and backward alone (s)"], rows), [
        Target(
            f"ten times the tensors take about ten times the {name}", f"{growth:.1f}x", growth <= MAX_GROWTH
        )
        for name, growth in growths.items()
    ]


def growth(args):
    case = Case("fp32", "default", "shardkeep", settings=("recovery.standby=false",))
    [(argv, env)] = usual_commands(case, [sys.executable, Path(__file__).with_name("bench_growth.py")], 0)
    rounds = [json.loads(subprocess.check_output(argv, env=env)) for _ in range(args.rounds)]
    stages = ["one", "200, all kept", "200, all but one deleted"]
    seconds = dict(zip(stages, map(median, zip(*rounds, strict=True)), strict=True))
    ratios = {stage: seconds[stage] / seconds["one"] for stage in stages[1:]}
    return table(
        ["Models sharded", "Step (ms)"], [[stage, f"{s * 1e3:.2f}"] for stage, s in seconds.items()]
    ), [
        Target(f"a step within 1.2x of one model's after {stage}", f"{ratio:.2f}x", ratio <= 1.2)
        for stage, ratio in ratios.items()
    ]
