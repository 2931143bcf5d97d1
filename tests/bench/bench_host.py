"""What a step costs the trainer's main thread. A GPU stays busy only while that runs ahead of it."""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from bench_runs import START_TIMEOUT_S, Case, free_port, run_ranks, usual_commands
from bench_tables import Target, table

TRAINER = Path(__file__).with_name("bench_host_trainer.py")
CONTENDERS = ("plain", "fsdp2", "shardkeep")
MOST_OF_FSDP2 = {"step, eager": 0.7, "step, compiled": 0.6, "forward, eager": 0.7}


def host(args):
    times = defaultdict(lambda: defaultdict(list))
    for contender in CONTENDERS * args.rounds:
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            trainer = [sys.executable, str(TRAINER), contender, folder, "eager", "compiled"]
            commands = usual_commands(Case("fp32", "default", contender), trainer, free_port())
            ranks, _ = run_ranks(commands, Path(folder), START_TIMEOUT_S, reads_memory=False)
        for rank in ranks:
            for work, milliseconds in rank.items():
                times[work][contender].append(milliseconds)
    rows, found = [], []
    for work, each in times.items():
        share = median(each["shardkeep"]) / median(each["fsdp2"])
        rows.append([work, *(f"{median(each[name]):.0f}" for name in CONTENDERS), f"{share:.2f}"])
        if most := MOST_OF_FSDP2.get(work):
            found.append(
                Target(f"host cost of a {work}, at most {most}x FSDP2's", f"{share:.2f}x", share <= most)
            )
    return table(["Host cost (ms)", *CONTENDERS, "x FSDP2"], rows), found
