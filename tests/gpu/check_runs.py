"""Runs the programs of check.py within their time, and keeps their logs and figures."""

import contextlib
import importlib.util
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent

# What a program gets to end its own processes, once its time is up.
GRACE_SECONDS = 5


class Runs:
    def __init__(self, bundle, scratch, out, gpus, seconds, is_dry_run):
        self.bundle, self.scratch, self.out, self.gpus, self.is_dry_run = (
            bundle,
            scratch,
            out,
            gpus,
            is_dry_run,
        )
        self.deadline, self.results = time.monotonic() + seconds, {}
        zipfile.ZipFile(next(bundle.glob("*.whl"))).extractall(scratch / "site")
        self.shardkeep = scratch / "shardkeep"
        self.shardkeep.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m shardkeep "$@"\n')
        self.shardkeep.chmod(0o755)
        self.variables = {
            "SHARDKEEP": str(self.shardkeep),
            "PYTHONPATH": listed("PYTHONPATH", scratch / "site"),
        }
        self.variables |= {"CHECK_IS_DRY_RUN": "1"} if is_dry_run else {}

    def visible(self, ranks):
        """Only `shardkeep run` takes a list that repeats a GPU. It gives each pod a part that does not."""
        return {"CUDA_VISIBLE_DEVICES": ",".join((self.gpus * ranks)[:ranks])}

    def job(self, name, seconds, task, *settings, ranks=1, says="", **variables):
        """A job of check_trainer.py. Ranks share a pod if each has a GPU."""
        shape = f"ranksPerPod={ranks}" if ranks <= len(self.gpus) else f"replicas={ranks}"
        device = "device=cpu" if self.is_dry_run else "device=cuda"
        # A failure that a restart would only repeat costs time.
        restarts = f"recovery.maxRestarts={int(bool(says))}"
        flags = [f"--set={setting}" for setting in (device, shape, restarts, *settings)]
        command = [
            self.shardkeep,
            "run",
            *flags,
            "--",
            sys.executable,
            HERE / "check_trainer.py",
            *task.split(),
        ]
        return self.run(name, seconds, command, says, self.visible(ranks) | variables)

    def compiled(self, name, seconds, program, *arguments, ranks=1):
        """Some of the Rust tests. They do not import PyTorch, so they must be told where its NCCL is."""
        packages = Path(importlib.util.find_spec("torch").origin).parents[1]
        nccl = [path.parent for path in packages.glob("nvidia/*/lib/libnccl.so.2")]
        variables = self.visible(ranks) | {
            "LD_LIBRARY_PATH": listed("LD_LIBRARY_PATH", *nccl, is_first=False)
        }
        command = [self.bundle / program, "--ignored", "--test-threads=1", *arguments]
        return self.run(name, seconds, command, "... ok", variables)

    def run(self, name, seconds, command, says="", variables=None):
        """Returns what the program has reported, even if it then failed."""
        start, log = time.monotonic(), self.out / f"{name.replace(' ', '-')}.log"
        seconds = min(seconds * (4 if self.is_dry_run else 1), self.deadline - start - GRACE_SECONDS)
        if seconds < GRACE_SECONDS:
            return self.record(name, "skipped: no time was left")
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder, log.open("w") as output:
            variables = os.environ | self.variables | {"CHECK_FOLDER": folder} | (variables or {})
            status = run_for(seconds, command, env=variables, stdout=output, stderr=subprocess.STDOUT)
            reported, figures = Path(folder, "figures"), {}
            for line in reported.read_text().splitlines() if reported.exists() else []:
                figures |= json.loads(line)
        text, verdict = log.read_text(errors="replace"), "passed"
        if status is None:
            verdict = f"FAILED: stopped after {seconds:.0f} s"
        elif status or says not in text:
            verdict = f"FAILED: exit status {status}" if status else f"FAILED: it never said {says!r}"
        if verdict != "passed":
            print(text[-1200:], flush=True)
        return self.record(name, verdict, seconds=time.monotonic() - start, **figures)

    def record(self, name, verdict, **figures):
        self.results[name] = {"verdict": verdict, **figures}
        (self.out / "figures.json").write_text(json.dumps(self.results, indent=1) + "\n")
        print(self.line(name), flush=True)
        return figures

    def line(self, name):
        figures = {key: value for key, value in self.results[name].items() if not isinstance(value, list)}
        verdict = figures.pop("verdict")
        shown = (
            f"{key}={value:.4g}" if type(value) is float else f"{key}={value}"
            for key, value in figures.items()
        )
        return f"{name}: {verdict}  {' '.join(shown)}"


def listed(variable, *folders, is_first=True):
    old, new = [*filter(None, [os.environ.get(variable)])], [*map(str, folders)]
    return ":".join(new + old if is_first else old + new)


def run_for(seconds, command, **options):
    """The exit status, or None if the time ran out. Nothing that it started stays on the GPU."""
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            family = descendants(process.pid)
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            for pid in family:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def descendants(root):
    """`root` and all below it. Pods and trainers have process groups of their own."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    family = [root]
    for member in family:
        family += [pid for pid, parent in parents.items() if parent == member]
    return family
