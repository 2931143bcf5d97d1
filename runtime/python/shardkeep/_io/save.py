"""Gets master weights out of the sidecars: whole for `state_dict()`, and as a stream into a folder."""

import collections
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._native import Error
from .._params import lost_writes, quantized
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

    def copy_of(weight: Weight) -> torch.Tensor:
        stored, key = weight._stored, (id(state), weight._stored.id)
        copy = session[_Copies].get(key)
        # An earlier dictionary may have had the same address.
        if copy is None or not any(value is copy for value in state.values()):
            value = memory.read(stored, memory.exact_dtype(stored))[0]
            copy = session[_Copies][key] = lost_writes.watched(value, stored)
        return copy

    for name, parameter in _torch.own_parameters(module).items():
        # With keep_vars=True the caller has asked for the parameter itself.
        if (entry := state.get(prefix + name)) is parameter or entry is None:
            continue
        if isinstance(parameter, ShardedParameter) and isinstance(own := _torch.local_tensor(entry), Weight):
            state[prefix + name] = parameter._public(copy_of(own))
        else:
            state[prefix + name] = quantized.with_leaves(entry, Weight, copy_of)


def _layout(entry: Any) -> Any:
    if not isinstance(entry, torch.Tensor):
        return entry
    dtype = memory.exact_dtype(entry._stored) if isinstance(entry, ShardedParameter) else entry.dtype
    return torch.empty(entry.shape, dtype=dtype, device="meta")


class Streamer(Writer):
    """Holds one group of tensors at a time."""

    def value(self, entry: Any) -> Any:
        if not isinstance(entry, ShardedParameter):
            return entry.detach().clone() if isinstance(entry, torch.Tensor) else entry
        value: Any = entry._public(memory.read(entry._stored, memory.exact_dtype(entry._stored))[0])
        return value.full_tensor().cpu() if _torch.is_dtensor(value) else value

    def write_weights(self, model: nn.Module, groups: list[State], path: Path) -> None:
        def saved(convert: Any) -> Any:
            for group in groups:
                yield from pretrained.as_saved(model, {name: convert(x) for name, x in group.items()}).items()

        if _is_whole(model) and session.identity.slice:
            # The first slice writes, but needs this one's part of each DTensor.
            collections.deque(saved(self.value), maxlen=0)
        else:
            safetensors.write(path, dict(saved(_layout)), saved(self.value))


def _is_whole(model: nn.Module) -> bool:
    """Whether every slice has all its parameters, or their parts, as after `parallelize_module`."""
    job = session.identity
    sharded = [p for p in model.parameters() if isinstance(p, ShardedParameter)]
    return job.world_size == job.data_world_size or (bool(sharded) and all(p._spans_slices for p in sharded))


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the master weights to `folder` as safetensors, on rank 0. On other ranks it does nothing.

    `folder` may be an `s3://`, `gs://` or `az://` URL. The files then pass through the temporary folder.

    A model that has a `save_pretrained` gets the files that it would write. DTensors are put together. Where
    the script has sliced the model itself, the first rank of each slice writes to the subfolder `slice-N`.
    """
    save_with(Streamer().write, model, folder)


def save_with(
    write: Callable[[nn.Module, Path], None], model: nn.Module, folder: str | os.PathLike[str]
) -> None:
    """What `write` puts in an empty folder replaces the files in `folder`, once all of it is there."""
    path, job = files.destination(folder), session.identity
    if not loop.may_save(folder) or job.data_rank != 0:
        return
    lost_writes.check(reads_all=True)
    if not _is_whole(model):
        path = os.path.join(path, f"slice-{job.slice}")
    elif job.slice:
        with tempfile.TemporaryDirectory() as unused, torch.no_grad():
            return write(model, Path(unused))
    for name, entry in model.state_dict(keep_vars=True).items():
        if isinstance(entry, torch.Tensor) and entry.is_meta:
            raise Error(
                f"{name} is on the meta device and has no values to save; give shard() weights= or init="
            )
    try:
        with files.replacing(path) as staging, torch.no_grad():
            write(model, staging)
    except OSError as error:
        raise Error(f"cannot save the model to {path}: {error}") from error
