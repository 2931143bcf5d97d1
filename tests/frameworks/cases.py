"""Runs small scripts that are written against a framework, in its stock form or with shardkeep.

    cases.py FOLDER FORM:CASE ...

A case is a function of a `Run`. What it returns is saved as FOLDER/FORM/CASE/result.pt.
"""

import gc
import importlib
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Run:
    folder: Path
    form: str
    """`stock`, or with shardkeep: `calm`, `killed`, `resized`, `bf16` or `fp16`."""

    @property
    def is_ours(self):
        return self.form != "stock"

    def may_die(self, *moment):
        """The last rank dies the first time that it comes to a moment that is listed in KILLS."""
        name, is_last = "-".join(map(str, moment)), int(os.environ["RANK"]) == world_size() - 1
        mark = self.folder / f"killed-{name}"
        if is_last and name in os.environ.get("KILLS", "").split() and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)


def world_size():
    return int(os.environ["WORLD_SIZE"])


def regression(count):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(count))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :2].sin() + inputs[:, 2:4])


def network(dropout=0.1):
    """Its matrices are over 4 KiB, so the job has several chunks."""
    layers = [torch.nn.Linear(6, 40), torch.nn.Tanh(), torch.nn.Dropout(dropout), torch.nn.Linear(40, 40)]
    return torch.nn.Sequential(*layers, torch.nn.Tanh(), torch.nn.Linear(40, 2))


def main(root, *names):
    from accelerate.state import AcceleratorState, GradientState

    for form, _, case in (name.partition(":") for name in names):
        module, _, function = case.partition(".")
        folder = Path(root, form, case)
        folder.mkdir(parents=True, exist_ok=True)
        result = getattr(importlib.import_module(f"{module}_cases"), function)(Run(folder, form))
        if os.environ["RANK"] == "0":
            torch.save(result, folder / "result.pt")
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        dist.barrier()
        # Each case is a script of its own.
        del result
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        gc.collect()


if __name__ == "__main__":
    main(*sys.argv[1:])
