"""Gets master weights out of the sidecars: whole for `state_dict()`, and as a stream into a folder."""

import importlib
import json
import os
import re
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._native import Error
from .._params import lost_writes
from .._params.gradients import ShardedParameter
from .._params.weight import Weight
from .._resume import loop
from .._runtime import memory
from .._session import session
from . import pretrained, safetensors

_State = dict[str, Any]


class _Copies(weakref.WeakValueDictionary[tuple[int, int], torch.Tensor]):
    """Those in the `state_dict()` that is being built, so that tied weights are one tensor in it."""


def put_master_weights(module: nn.Module, state: _State, prefix: str, metadata: Any) -> None:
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


def _value(entry: Any) -> Any:
    if isinstance(entry, ShardedParameter):
        return memory.read(entry._stored, _exact_dtype(entry))[0]
    return entry.detach().clone() if isinstance(entry, torch.Tensor) else entry


def _layout(entry: Any) -> Any:
    if not isinstance(entry, torch.Tensor):
        return entry
    dtype = _exact_dtype(entry) if isinstance(entry, ShardedParameter) else entry.dtype
    return torch.empty(entry.shape, dtype=dtype, device="meta")


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the master weights to `folder` as safetensors, on rank 0. On other ranks it does nothing.

    A transformers or PEFT model is written so that `from_pretrained` loads it. Along a `model` axis, the
    first rank of each slice writes to the subfolder `slice-N`.
    """
    job = session.identity
    if not loop.may_save(folder) or job.data_rank != 0:
        return
    path = Path(folder) if job.world_size == job.data_world_size else Path(folder, f"slice-{job.slice}")
    state = model.state_dict(keep_vars=True)
    for name, entry in state.items():
        if isinstance(entry, torch.Tensor) and entry.is_meta:
            raise Error(f"{name} is on the meta device and has no values to save; give shard() its weights=")
    try:
        path.mkdir(parents=True, exist_ok=True)
        with torch.no_grad():
            _save(model, state, path)
    except OSError as error:
        raise Error(f"cannot save the model to {path}: {error}") from error


def _save(model: Any, state: _State, path: Path) -> None:
    if getattr(model, "peft_config", None) and hasattr(model, "save_pretrained"):
        return _save_adapters(model, state, path)
    is_pretrained = pretrained.is_pretrained(model)
    groups = _layers(model, state) if is_pretrained else [{name: entry} for name, entry in state.items()]

    def saved(convert: Any) -> Any:
        for group in groups:
            yield from pretrained.as_saved(model, {name: convert(x) for name, x in group.items()}).items()

    layouts, partial = dict(saved(_layout)), path / "model.partial"
    try:
        safetensors.write(partial, layouts, saved(_value))
        if is_pretrained:
            _save_configuration(model, path, layouts)
        elif hasattr(getattr(model, "config", None), "save_pretrained"):
            model.config.save_pretrained(path)
        partial.replace(path / "model.safetensors")
    finally:
        partial.unlink(missing_ok=True)


def _layers(model: Any, state: _State) -> list[_State]:
    """What transformers saves, in groups that each hold all that one of its conversions can need."""
    layers: dict[str, _State] = {}
    seen = set()
    for name, entry in state.items():
        if id(entry) not in seen and name not in (model._keys_to_ignore_on_save or ()):
            seen.add(id(entry))
            layer = re.match(r".*?\.\d+\.", name)
            layers.setdefault(layer[0] if layer else "", {})[name] = entry
    return list(layers.values())


def _save_configuration(model: Any, path: Path, layouts: _State) -> None:
    model.save_pretrained(path, state_dict={})
    (path / "model.safetensors.index.json").unlink(missing_ok=True)
    # It has recorded the type of the working weights, to which loading would round the master weights.
    dtype = next((layout.dtype for layout in layouts.values() if layout.is_floating_point()), None)
    if dtype == torch.float32:
        config = json.loads((path / "config.json").read_text())
        config.update({key: "float32" for key in ("dtype", "torch_dtype") if key in config})
        (path / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _save_adapters(model: Any, state: _State, path: Path) -> None:
    """PEFT picks what it saves from the whole state. Only that is fetched."""
    pick = importlib.import_module("peft").get_peft_model_state_dict
    picked = {
        id(entry) for adapter in model.peft_config for entry in pick(model, dict(state), adapter).values()
    }
    model.save_pretrained(
        path,
        state_dict={name: _value(entry) if id(entry) in picked else entry for name, entry in state.items()},
    )
