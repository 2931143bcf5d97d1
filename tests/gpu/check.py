"""Checks and measures shardkeep on a machine with a GPU, from what `make gpu-bundle` has built.

It needs PyTorch, and neither Rust nor a network. One GPU is enough, since ranks may share it. A check that
fails or hangs does not stop the others.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from check_runs import HERE, Runs

SMALL = ("chunks.size=64Ki", "chunks.cacheSize=128Ki")
RESTARTED = "restart 1, from step 2"


def device(runs):
    """The kernels, shared memory and the driver's errors."""
    runs.compiled("device", 40, "conformance", "--skip", "doubles::")


def parity(runs):
    """Two ranks train as plain PyTorch does, with real NCCL, evictions and the script's own collectives."""
    runs.job("parity", 70, "parity collectives", *SMALL, ranks=2)


def speed(runs, mode="eager", ranks=None, steps=12, seconds=60):
    """A 1B Llama's step and first step beside FSDP2's, with a full and a small cache, on every GPU."""
    ranks = ranks or len(runs.gpus)

    def run(name, system, *settings):
        name, task = f"{name} {mode} on {ranks}", f"speed {system} {mode} {steps}"
        settings += ("precision=bf16",) if system == "shardkeep" else ()
        return name, runs.job(name, seconds, task, *settings, ranks=ranks)

    full = run("full cache", "shardkeep", "chunks.cacheSize=" + ("2Mi" if runs.is_dry_run else "4Gi"))
    _, theirs = run("FSDP2", "fsdp2")
    small = run("small cache", "shardkeep", *(SMALL if runs.is_dry_run else ["chunks.cacheSize=512Mi"]))
    for name, ours in (full, small):
        if "step_seconds" in ours and "step_seconds" in theirs:
            is_alike = all(math.isclose(ours[key], theirs[key], rel_tol=0.03) for key in ("loss_0", "loss_2"))
            ratios = {
                f"{key}_ratio": ours[f"{key}_seconds"] / theirs[f"{key}_seconds"]
                for key in ("step", "first_step")
            }
            runs.record(f"{name} over FSDP2", "passed" if is_alike else "FAILED: the losses differ", **ratios)


def kill(runs):
    """One of two trainers is killed, and the job still ends with plain PyTorch's weights."""
    runs.job("kill", 90, "parity kill", *SMALL, ranks=2, says=RESTARTED)


def illegal(runs):
    """The same after a trainer's kernel has made an illegal access."""
    runs.job("illegal", 50, "parity illegal", *SMALL, says=RESTARTED)


def latency(runs):
    """How much longer a sidecar's kernel takes while its trainer keeps the GPU busy."""
    runs.job("latency", 30, "latency")


def contexts(runs):
    """The GPU and host memory of each context, with kernels loaded lazily and eagerly."""
    for loading in ("LAZY", "EAGER"):
        command, variables = [sys.executable, HERE / "check_memory.py"], os.environ | runs.visible(1)
        used = int(subprocess.check_output(command, env=variables, timeout=10))
        runs.job(f"contexts {loading.lower()}", 40, f"contexts {used}", CUDA_MODULE_LOADING=loading)


def checkpoint(runs):
    """How long a checkpoint holds up the 1B Llama. It takes 30 GB of the temporary folder."""
    with tempfile.TemporaryDirectory(dir=runs.scratch) as folder:
        settings = ("precision=bf16", f"checkpoint.uri={folder}", "checkpoint.everySteps=10")
        runs.job("checkpoint", 90, "checkpoint 10", *settings)


def compiled(runs):
    """As `speed`, with each block under torch.compile."""
    speed(runs, "compiled", seconds=90)


def shared(runs):
    """As `speed`, on two ranks. On one GPU they talk through sockets and take turns, so only ratios tell."""
    speed(runs, ranks=2, steps=5, seconds=150)


def offload(runs):
    """Parity with the optimizer's state on the host."""
    runs.job("offload", 70, "parity", "offload.device=cpu", *SMALL, ranks=2)


def lstm(runs):
    """An LSTM, whose weights cuDNN wants in one piece."""
    runs.job("lstm", 40, "lstm")


def engine(runs):
    """Every layout, precision and offload on up to four ranks, with a trainer that is written in Rust."""
    runs.compiled("engine", 300, "training", "on_cuda", ranks=4)


# The most telling come first.
DEFAULT = [device, parity, speed, kill, illegal, latency, contexts, checkpoint, compiled]
CHECKS = {check.__name__: check for check in [*DEFAULT, shared, offload, lstm, engine]}

DESCRIBE_MACHINE = """
import json, os, sys, torch
cpus = len(os.sched_getaffinity(0))
names = [torch.cuda.get_device_name(gpu) for gpu in range(torch.cuda.device_count())]
versions = {"python": sys.version.split()[0], "torch": torch.__version__, "cuda": torch.version.cuda}
print(json.dumps({"gpus": len(names), "gpu": "".join(names[:1]), "cpus": cpus, **versions}))
"""


def parse():
    listing = "\n".join(f"  {name:11} {check.__doc__}" for name, check in CHECKS.items())
    epilog = f"checks, by default those up to {DEFAULT[-1].__name__}:\n{listing}"
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=epilog, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="run in the order given")
    parser.add_argument("--bundle", type=Path, default=HERE, help="the folder from make gpu-bundle")
    parser.add_argument(
        "--out", type=Path, default=Path("out/gpu-check"), help="for figures.json and the logs"
    )
    parser.add_argument("--seconds", type=float, default=450, help="for all checks together (default: 450)")
    parser.add_argument(
        "--dry-run", action="store_true", help="tiny jobs on the CPU; needs the stand-in driver"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.checks if name not in CHECKS]:
        parser.error(f"there is no check {unknown[0]!r}; choose from {', '.join(CHECKS)}")
    if not any(arguments.bundle.glob("*.whl")):
        parser.error(
            f"{arguments.bundle} has no wheel; run make gpu-bundle on a machine with Rust, and bring dist/"
        )
    return arguments


def main():
    arguments = parse()
    # In a process of its own, so that this one holds no context.
    machine = json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBE_MACHINE]).splitlines()[-1])
    if not (machine["gpus"] or arguments.dry_run):
        sys.exit(f"PyTorch {machine['torch']} finds no GPU on this machine")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(8)))
    gpus = listed.split(",")[: max(machine["gpus"], 1)]
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(
            arguments.bundle.resolve(),
            Path(scratch),
            arguments.out,
            gpus,
            arguments.seconds,
            arguments.dry_run,
        )
        runs.record("machine", "passed", dry_run=arguments.dry_run, **machine)
        for check in [CHECKS[name] for name in arguments.checks] or DEFAULT:
            try:
                check(runs)
            except Exception as error:
                traceback.print_exc()
                runs.record(check.__name__, f"FAILED: {error!r}")
    print(f"\nThe figures and logs are in {arguments.out}.", *map(runs.line, runs.results), sep="\n")
    return any(result["verdict"] != "passed" for result in runs.results.values())


if __name__ == "__main__":
    sys.exit(main())
