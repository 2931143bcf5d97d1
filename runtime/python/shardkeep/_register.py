"""Registers tensors with the sidecars, and attaches a model and its optimizers to them."""

import functools
import itertools
import json
import weakref
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from . import _guards, _torch
from ._io import recipe, save
from ._optim import garbage
from ._optim import optimizer as _optimizer
from ._params import casts, hooks, kernels, parameter, precision, quantized
from ._params.gradients import ShardedParameter
from ._params.weight import exact
from ._resume import loop, replay
from ._runtime import lifetime, memory, watchdog
from ._runtime.device import device
from ._runtime.safetensors import Loader
from ._runtime.stored import DTYPE_NAMES, Stored
from ._session import session


class _Hooked(weakref.WeakSet[nn.Module]):
    """The modules that have our `state_dict` hooks."""


def register(
    model: nn.Module,
    tensors: dict[str, torch.Tensor],
    kept: dict[str, torch.Tensor],
    loaders: Mapping[torch.Tensor, Loader],
    optimizers: list[Optimizer],
    drawn: Container[torch.Tensor] = (),
) -> list[ShardedParameter]:
    """Those that are `drawn` get their values later."""
    dtypes = precision.narrowed(model, tensors, loaders)
    # A model with no optimizer may be trained later, or be an average, and then needs its exact values.
    needs_masters = bool(dtypes) and not optimizers and precision.lose_bits(dtypes, loaders)
    layouts = {
        name: torch.empty_like(_torch.local_tensor(tensor), dtype=dtypes.get(tensor), device="meta")
        for name, tensor in tensors.items()
    }
    trainable = {name: tensor.requires_grad and bool(optimizers) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        parameter.rehearse(name, tensor)
    _guards.install()
    garbage.release()
    call = session.registrations
    life = lifetime.begin(call, replay.is_kept(session.shard_calls))
    raw = [name for name, layout in layouts.items() if layout.dtype not in DTYPE_NAMES]
    unsaved = raw if replay.lacks_raw_tensors() else []
    moments = max(map(_optimizer.moment_count, optimizers), default=0)
    manifest = _manifest(layouts, trainable, kept) | {"moments": moments, "unsaved": unsaved}
    positions = session.client.register(json.dumps(manifest), watchdog.started())
    session.registrations += 1
    records = {}
    for (name, tensor), (chunk, offset) in zip(tensors.items(), positions, strict=True):
        records[tensor] = stored = Stored(
            next(session.tensor_ids),
            call,
            name,
            chunk,
            offset,
            layouts[name],
            is_trained=trainable[name],
            is_restored=life.registration.has_changed and name not in unsaved,
            is_narrowed=tensor in dtypes,
            lifetime=life,
        )
        life.registration.tensors.append(stored.id)
    if needs_masters:
        memory.widen(stored for stored in records.values() if stored.is_narrowed)
    return [
        parameter.replace(tensor, stored) if tensor in drawn else _move(tensor, stored, loaders.get(tensor))
        for tensor, stored in records.items()
    ]


def _move(tensor: torch.Tensor, stored: Stored, loader: Loader | None) -> ShardedParameter:
    """Only the first rank has a loader. The values of the others do not count, and may be on no device."""
    if not stored.is_restored and not loader:
        memory.write(stored, _torch.local_tensor(tensor))
    sharded = parameter.replace(tensor, stored)
    if not stored.is_restored and loader:
        memory.write(stored, sharded._own(loader("cpu")))
    return sharded


def attach(model: nn.Module, optimizers: list[Optimizer]) -> None:
    _hook_modules(model)
    kernels.hook_modules(model)
    sharded = [
        leaf
        for name, tensor in model.named_parameters()
        for _, leaf in quantized.leaves(name, tensor)
        if isinstance(leaf, ShardedParameter)
    ]
    if narrowed := {p for p in sharded if p._stored.is_narrowed}:
        casts.hook_modules(model, narrowed)
        precision.average_masters()
    for one in optimizers:
        _optimizer.thaw(itertools.chain.from_iterable(group["params"] for group in one.param_groups))
        _optimizer.attach(one)
    loop.add_model(model, functools.partial(recipe.describe, model))
    number = session.model_of(model).number
    registrations = [p._stored.lifetime.registration for p in sharded]
    for registration in registrations:
        registration.models.add(number)
    if any(registration.is_lost for registration in registrations):
        garbage.drop_recipes({number})
    if device().type == "cuda":
        # What the parameters took is now needed by the sidecar, which cannot reach PyTorch's cache.
        torch.cuda.empty_cache()


def _manifest(
    layouts: dict[str, torch.Tensor], trainable: dict[str, bool], kept: dict[str, torch.Tensor]
) -> dict[str, Any]:
    tensors = [
        {
            "name": name,
            "shape": layout.shape,
            "strides": layout.stride(),
            "dtype": DTYPE_NAMES[layout.dtype],
            "trainable": trainable[name],
        }
        for name, layout in zip(layouts, map(memory.as_kept, layouts.values()), strict=True)
    ]
    buffers = [f"{name} (shape {list(tensor.shape)}, {tensor.dtype})" for name, tensor in kept.items()]
    return {"tensors": tensors, "buffers": buffers}


def _hook_modules(model: nn.Module) -> None:
    for module in model.modules():
        quantized.release_copies(module)
        if _torch.own_parameters(module) and module not in session[_Hooked]:
            session[_Hooked].add(module)
            saving = module.register_state_dict_post_hook(save.put_master_weights)
            hooks.leave_out_of_copies([saving, module.register_load_state_dict_pre_hook(_load_by_copying)])


def _load_by_copying(module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    """With `assign=True`, loading would put plain tensors in the place of sharded ones."""
    metadata["assign_to_params_buffers"] = False
    for key in (prefix + name for name in _torch.own_parameters(module)):
        if isinstance(state.get(key), torch.Tensor):
            state[key] = exact(state[key])
