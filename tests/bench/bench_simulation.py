"""The step on GPUs under a model of its costs. Nothing here is measured on hardware."""

import subprocess
from pathlib import Path

from bench_tables import Target, table

MOST_OVER_PURE = {"1B on 8": 1.15, "8B on 8": 1.05, "8B on 64": 1.05, "8B on 512": 1.05}
WITH_COPY = ", a peer copy"


def simulation(_args):
    argv = ["cargo", "run", "--quiet", "--release", "-p", "shardkeep-core", "--example", "gpu_step"]
    rows, targets, steps = [], [], {}
    for line in subprocess.check_output(argv, cwd=Path(__file__).parent, text=True).splitlines():
        name, *seconds, _plan = line.split("\t")
        pure, first, later, slow, contended = map(float, seconds)
        steps[name] = later
        ratios = [later / pure, slow / pure, contended / pure, first / later]
        rows.append([name, f"{pure * 1e3:.0f}", f"{later * 1e3:.0f}", *(f"{ratio:.2f}" for ratio in ratios)])
        bounds = [("a first step", "a later one", first / later, 1.5)]
        if name in MOST_OVER_PURE:
            bounds.append(("a step", "its pure compute", later / pure, MOST_OVER_PURE[name]))
        if name.endswith(WITH_COPY):
            bounds.append(("a step", "one with no copy", later / steps[name.removesuffix(WITH_COPY)], 1.05))
        targets += [
            Target(f"simulated, {name}: {what} at most {most}x {base}", f"{ratio:.2f}x", ratio <= most)
            for what, base, ratio, most in bounds
        ]
    header = ["Simulated job", "Pure compute (ms)", "Step (ms)", "x pure", "At half the bandwidth"]
    return table([*header, "With contention", "First step, x a later one"], rows), targets
