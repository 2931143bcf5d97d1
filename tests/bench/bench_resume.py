"""What exact restarts cost, and a wider sweep of kills than the tests have time for."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from bench_runs import BIN, START_TIMEOUT_S
from bench_tables import Target, table

TESTS = Path(__file__).parents[1]
MAX_SHARES = {0: 0.01, 100_000: 0.05}
PLACES, TIMER_NOISE_S = (10, 1_000_000), 0.005
KILLS = 6


def measure(*arguments):
    print("loop state:", *arguments, file=sys.stderr, flush=True)
    trainer = [sys.executable, Path(__file__).with_name("bench_resume_trainer.py"), *map(str, arguments)]
    argv, env = [BIN / "shardkeep", "run", "--", *trainer], os.environ | {"OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(argv, env=env, timeout=START_TIMEOUT_S).splitlines()[-1])


def loop_state(args):
    costs, places, targets = [], [], []
    for losses, most in MAX_SHARES.items():
        step, kept = measure("cost", losses, args.warmup, args.steps)
        costs.append([f"{losses:,}", f"{step:.2f}", f"{kept * 1e3:.1f}", f"{kept / step:.2%}"])
        claim = f"the loop's state with {losses:,} losses costs under {most:.0%} of a GPT-2 step"
        targets.append(Target(claim, f"{kept / step:.2%}", kept / step < most))
    near, far = (median(measure("place", place) for _ in range(args.rounds)) for place in PLACES)
    places = [
        [f"{place:,}", f"{seconds * 1e3:.1f}"] for place, seconds in zip(PLACES, (near, far), strict=True)
    ]
    claim = f"a stateful loader resumes as fast at sample {PLACES[1]:,} as at {PLACES[0]}"
    targets.append(Target(claim, f"{(far - near) * 1e3:+.1f} ms", far <= near + TIMER_NOISE_S))
    tables = (
        table(["Losses in a list", "Step (s)", "Keeping the state (ms)", "Share"], costs),
        table(["A stateful loader's sample", "Resuming (ms)"], places),
    )
    return "\n\n".join(tables), targets


def kills(args):
    """Each round kills every loop of the tests at other points."""
    sys.path += [str(TESTS / "recovery"), str(TESTS / "startup")]
    os.environ["PYTHONPATH"] = str(TESTS / "startup")
    import real_loops
    import warm
    from recovery_harness import differences, run_real_loops

    with tempfile.TemporaryDirectory(prefix="bench-") as name, warm.servers():
        calm, rows, wrong = run_real_loops(Path(tempfile.mkdtemp(dir=name)), 0), [], []
        for seed in range(args.rounds):
            print("kills: round", seed, file=sys.stderr, flush=True)
            killed = run_real_loops(Path(tempfile.mkdtemp(dir=name)), KILLS, SEED=str(seed))
            wrong += (found := [loop for loop in real_loops.LOOPS if differences(calm, killed, loop)])
            rows.append(
                [str(seed), str(len(list(killed.folder.glob("*.killed")))), ", ".join(found) or "none"]
            )
    target = Target(
        f"{len(real_loops.LOOPS)} loops end with the same bits after kills", f"{len(wrong)} differ", not wrong
    )
    return table(["Seed", "Kills", "Loops that differ"], rows), [target]
