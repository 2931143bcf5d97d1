"""Runs one contender once, and watches its memory."""

import contextlib
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

BIN = Path(sys.executable).parent
TRAINER = Path(__file__).with_name("bench_trainer.py")
TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30), "MALLOC_ARENA_MAX": "1"}
ALLOCATORS = {
    "default": {},
    # shardkeep's launcher always sets this, so here the peers get it too.
    "no-tcache": TUNED | {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"},
    "tuned": TUNED,
}

# Time for a download and DeepSpeed's first compile, and then for each step.
START_TIMEOUT_S, STEP_TIMEOUT_S = 1200, 60


class Case(NamedTuple):
    precision: str
    allocator: str
    contender: str
    model: str = "openai-community/gpt2"
    sequences: int = 2
    ranks: int = 2
    recipe: str = "adamw"
    settings: tuple[str, ...] = ()


class Peaks(NamedTuple):
    pss_bytes: int
    sidecar_bytes: int


class Run(NamedTuple):
    """`seconds` and `losses` hold, for each step, the mean of the ranks. `ranks` has all that each wrote."""

    seconds: list[float]
    losses: list[float]
    peaks: Peaks
    ranks: list[dict]


def measure(case: Case, args, commands=None) -> Run:
    """`commands` makes the processes' commands from the trainer's, in place of the usual ones."""
    print(*case[:-1], *case.settings, end=": ", file=sys.stderr, flush=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        port = free_port()
        stack.callback(remove_deepspeed_buffers, port)
        options = [
            case.contender,
            case.precision,
            case.model,
            case.sequences,
            args.warmup,
            args.steps,
            folder,
            f"--recipe={case.recipe}",
        ]
        trainer = [str(word) for word in (sys.executable, TRAINER, *options)]
        found = commands(trainer) if commands else usual_commands(case, trainer, port)
        ranks, peaks = run_ranks(found, folder, START_TIMEOUT_S + STEP_TIMEOUT_S * (args.warmup + args.steps))

    def means(name):
        return [statistics.mean(step) for step in zip(*(rank[name] for rank in ranks), strict=True)]

    print(f"{statistics.median(means('seconds')):.2f} s, {peaks.pss_bytes >> 20} MiB", file=sys.stderr)
    return Run(means("seconds"), means("losses"), peaks, ranks)


def interleave(cases: Iterable[Case], args) -> dict[Case, list[Run]]:
    runs = {case: [] for case in cases}
    for index in range(args.rounds):
        # Every other round goes backwards, so that a machine that slows down favours nobody.
        for case in reversed(runs) if index % 2 else runs:
            runs[case].append(measure(case, args))
    return runs


def step_seconds(rounds: list[Run]) -> float:
    return statistics.median(seconds for run in rounds for seconds in run.seconds)


def peak_mib(rounds: list[Run]) -> int:
    return max(run.peaks.pss_bytes for run in rounds) >> 20


def run_ranks(
    commands: list[tuple[list, dict]], folder: Path, timeout_s: float, reads_memory: bool = True
) -> tuple[list[dict], Peaks]:
    """Returns what each rank has left in `folder`, and the peak memory."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        processes = []
        for argv, env in commands:
            processes.append(subprocess.Popen(argv, env=env, stdout=log, stderr=log, start_new_session=True))
            stack.callback(stop, processes[-1])
        if not reads_memory:
            (folder / "all.timing").touch()
        peaks = watch(processes, folder, timeout_s)
        if any(process.poll() != 0 for process in processes):
            output = (folder / "log").read_text(errors="replace")[-4000:]
            raise SystemExit(f"{output}\nthe run failed or ran out of time; its output is above")
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))], peaks


def environment(case: Case) -> dict:
    env = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    env |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    return env | ALLOCATORS[case.allocator]


def job_flags(case: Case) -> list[str]:
    settings = (f"replicas={case.ranks}", f"precision={case.precision}", *case.settings)
    return [f"--set={setting}" for setting in settings]


def usual_commands(case: Case, trainer: list[str], port: int) -> list[tuple[list, dict]]:
    env = environment(case)
    if case.contender == "shardkeep":
        return [([BIN / "shardkeep", "run", *job_flags(case), "--", *trainer], env)]

    # The peers start without torchrun, whose agent would count against their memory.
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    env |= {"WORLD_SIZE": str(case.ranks), "LOCAL_SIZE": str(case.ranks), "DS_ACCELERATOR": "cpu"}
    # DeepSpeed looks for ninja on PATH.
    env["PATH"] = f"{BIN}:{env['PATH']}"
    return [(trainer, env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}) for rank in range(case.ranks)]


def watch(processes: list[subprocess.Popen], folder: Path, timeout_s: float) -> Peaks:
    """Waits until all have exited, one has failed or the time is up. Returns their peak memory."""
    peaks, deadline = Peaks(0, 0), time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
        if any(codes) or None not in codes:
            break
        # Reading PSS walks the page tables, which slows their owner.
        if not any(folder.glob("*.timing")):
            peaks = Peaks(*map(max, peaks, memory()))
        time.sleep(0.1)
    return peaks


def memory() -> Peaks:
    total, sidecar = 0, 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            # A compiler that DeepSpeed runs is not part of training.
            if process.name().startswith(("python", "shardkeep")):
                usage = process.memory_full_info()
                total += usage.pss
                sidecar = max(sidecar, usage.rss if "sidecar" in process.cmdline() else 0)
    return Peaks(total, sidecar)


def stop(process: subprocess.Popen) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGTERM)
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def remove_deepspeed_buffers(port: int) -> None:
    """DeepSpeed leaves 66 MiB for each rank in /dev/shm, named after the job's address."""
    for path in Path("/dev/shm").glob(f"deepspeed_*_{os.getuid()}_127.0.0.1_{port}_*"):
        path.unlink()
