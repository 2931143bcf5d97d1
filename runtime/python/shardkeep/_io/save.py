"""Gets master weights out of the sidecars: whole for `state_dict()`, and as a stream into a folder."""

import os
import shutil
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._native import Error, publish_folder, stage_folder
from .._params import lost_writes
from .._params.gradients import ShardedParameter
from .._params.weight import Weight
from .._resume import loop
from .._runtime import memory, safetensors
from .._session import session
from . import files, pretrained
from .folder import State, Writer


class _Copies(weakref.WeakValueDictionary[tuple[int, int], torch.Tensor]):
    """Those in the `state_dict()` that is being built, so that tied weights are one tensor in it."""


def put_master_weights(module: nn.Module, state: State, prefix: str, metadata: Any) -> None:
    """A `state_dict()` hook that replaces the module's sharded parameters with whole copies."""
    for name, parameter in _torch.own_parameters(module).items():
        weight = state.get(prefix + name)
        # With keep_vars=True the caller has asked for the parameter itself.
        if weight is not parameter and isinstance(weight, Weight):
            key = (id(state), weight._stored.id)
            copy = session[_Copies].get(key)
            # An earlier dictionary may have had the same address.
            if copy is None or not any(value is copy for value in state.values()):
                value = memory.read(weight._stored, _exact_dtype(weight))[0]
                copy = session[_Copies][key] = lost_writes.watched(value, weight._stored)
            state[prefix + name] = copy


def _exact_dtype(weight: Weight) -> torch.dtype:
    return torch.float32 if weight._stored.is_trained else weight.dtype


def _layout(entry: Any) -> Any:
    if not isinstance(entry, torch.Tensor):
        return entry
    dtype = _exact_dtype(entry) if isinstance(entry, ShardedParameter) else entry.dtype
    return torch.empty(entry.shape, dtype=dtype, device="meta")


class Streamer(Writer):
    """Holds one group of tensors at a time."""

    def value(self, entry: Any) -> Any:
        if isinstance(entry, ShardedParameter):
            return memory.read(entry._stored, _exact_dtype(entry))[0]
        return entry.detach().clone() if isinstance(entry, torch.Tensor) else entry

    def write_weights(self, model: nn.Module, groups: list[State], path: Path) -> None:
        def saved(convert: Any) -> Any:
            for group in groups:
                yield from pretrained.as_saved(model, {name: convert(x) for name, x in group.items()}).items()

        safetensors.write(path, dict(saved(_layout)), saved(self.value))


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the master weights to `folder` as safetensors, on rank 0. On other ranks it does nothing.

    A model that has a `save_pretrained` gets the files that it would write. Along a `model` axis, the first
    rank of each slice writes to the subfolder `slice-N`.
    """
    save_with(Streamer().write, model, folder)


def save_with(
    write: Callable[[nn.Module, Path], None], model: nn.Module, folder: str | os.PathLike[str]
) -> None:
    """What `write` puts in an empty folder replaces the files in `folder`, once all of it is there."""
    path, job = files.local(folder), session.identity
    if not loop.may_save(folder) or job.data_rank != 0:
        return
    lost_writes.check(reads_all=True)
    path = path if job.world_size == job.data_world_size else path / f"slice-{job.slice}"
    for name, entry in model.state_dict(keep_vars=True).items():
        if isinstance(entry, torch.Tensor) and entry.is_meta:
            raise Error(f"{name} is on the meta device and has no values to save; give shard() its weights=")
    try:
        staging = stage_folder(path)
        try:
            # PEFT updates the model card that it finds.
            if (path / "README.md").is_file():
                shutil.copy(path / "README.md", staging)
            with torch.no_grad():
                write(model, staging)
            publish_folder(path)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise Error(f"cannot save the model to {path}: {error}") from error
