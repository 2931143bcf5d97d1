"""Sharded PyTorch training in which the model's state lives in a sidecar.

    shardkeep.shard(model, optimizer)

After that line the training loop is plain PyTorch.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.hexversion < 0x30A0000:
    raise ImportError("shardkeep needs Python 3.10 or newer; use a newer image")

from . import _debugger
from ._native import Error
from ._runtime.job import data_rank, data_world_size, log, rank, stats, world_size

_OLDEST_TORCH = (2, 6)

_debugger.replace_pdbs()

if TYPE_CHECKING:
    from ._history.table import History
    from ._io.empty import empty_weights
    from ._io.save import save
    from ._params.gradients import backward, clip_grad_norm_
    from ._params.weight import gathered
    from ._profiling.profile import profile
    from ._profiling.sections import block as block
    from ._profiling.sections import section
    from ._resume.cursor import iterator
    from ._resume.loop import resumable, step
    from ._resume.script import transient
    from ._runtime.device import device
    from ._runtime.mesh import device_mesh
    from ._shard import shard

__all__ = [
    "Error",
    "History",
    "backward",
    "clip_grad_norm_",
    "data_rank",
    "data_world_size",
    "device",
    "device_mesh",
    "empty_weights",
    "gathered",
    "iterator",
    "log",
    "profile",
    "rank",
    "resumable",
    "save",
    "section",
    "shard",
    "stats",
    "step",
    "transient",
    "world_size",
]

# These need PyTorch, which takes seconds to import. The `shardkeep` command does not.
_NEEDS_TORCH = {
    "History": "_history.table",
    "backward": "_params.gradients",
    "block": "_profiling.sections",
    "section": "_profiling.sections",
    "clip_grad_norm_": "_params.gradients",
    "device": "_runtime.device",
    "device_mesh": "_runtime.mesh",
    "empty_weights": "_io.empty",
    "gathered": "_params.weight",
    "iterator": "_resume.cursor",
    "profile": "_profiling.profile",
    "resumable": "_resume.loop",
    "save": "_io.save",
    "shard": "_shard",
    "step": "_resume.loop",
    "transient": "_resume.script",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _NEEDS_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        version = importlib.import_module("torch").__version__
        if version < _OLDEST_TORCH:
            oldest = ".".join(map(str, _OLDEST_TORCH))
            raise Error(
                f"shardkeep needs PyTorch {oldest} or newer, and this is {version}; use a newer image"
            )
        value = globals()[name] = getattr(importlib.import_module(f".{_NEEDS_TORCH[name]}", __name__), name)
        return value
