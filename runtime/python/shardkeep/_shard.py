"""Hands a model's parameters over to the sidecars."""

import contextlib
import functools
import itertools
import json
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from . import _torch
from ._io import load, recipe, save
from ._native import Error
from ._optim import garbage
from ._optim import optimizer as _optimizer
from ._params import casts, gradients, hooks, precision
from ._params.gradients import ShardedParameter
from ._params.survey import survey
from ._params.weight import exact, refuse_max_norm
from ._resume import loop, replay
from ._runtime import lifetime, memory, watchdog
from ._runtime.device import device
from ._runtime.memory import Stored
from ._session import session

M = TypeVar("M", bound=nn.Module)


class _Hooked(weakref.WeakSet[nn.Module]):
    """The modules that have our `state_dict` hooks."""


def shard(
    model: M,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    weights: str | os.PathLike[str] | None = None,
    revision: str | None = None,
) -> M:
    """Moves the state of `model` and `optimizer` into the sidecars, in place, and returns the model.

    Every rank must call it, with the same model; rank 0's values win. `optimizer` may be a list of them,
    and with none the model is frozen.
    `weights` streams values from safetensors: a folder, a file or a name on the Hub, at `revision`.
    Call it again for another model, another optimizer, or parameters that were added since.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"shard() takes a torch.nn.Module first, not a {type(model).__name__}")
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise Error("shard() takes the place of DistributedDataParallel; give it the bare model")
    given = [] if optimizer is None else optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = [_optimizer.check(one) for one in given]
    if not isinstance(weights, str | os.PathLike | None):
        raise Error(f"weights= takes a folder, a file or a name on the Hub, not a {type(weights).__name__}")
    if weights is None and revision is not None:
        raise Error("revision= says which commit weights= comes from; give both, or neither")
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            refuse_max_norm(f"{name}.weight".lstrip("."))
    parameters, kept = survey(model, optimizers, may_be_empty=weights is not None)
    loaders = {} if weights is None else load.locate(model, parameters | kept, weights, revision)
    dtypes = precision.narrowed(model, parameters, loaders)
    layouts = {
        name: torch.empty_like(p, dtype=dtypes.get(p), device="meta") for name, p in parameters.items()
    }
    trainable = {name: p.requires_grad and bool(optimizers) for name, p in parameters.items()}

    with _without_weak_references(model):
        for name, parameter in parameters.items():
            _rehearse_swap(name, parameter)
        _guard_process()
        manifest = _manifest(
            layouts, trainable, kept, max(map(_optimizer.moment_count, optimizers), default=0)
        )
        garbage.release()
        call = session.shard_calls
        life = lifetime.begin(call, replay.is_kept(call))
        positions = session.client.register(manifest, watchdog.started())
        for (name, parameter), position in zip(parameters.items(), positions, strict=True):
            stored = Stored(
                next(session.tensor_ids),
                call,
                name,
                *position,
                layouts[name],
                trainable[name],
                life.registration.has_changed,
                parameter in dtypes,
                life,
            )
            life.registration.tensors.append(stored.id)
            if not stored.is_restored:
                memory.write(stored, loaders[parameter]("cpu") if parameter in loaders else parameter)
            _replace(parameter, stored)
    for tensor in kept.values():
        load.fill(tensor, loaders.get(tensor))
        if session.identity.data_world_size > 1 and tensor.layout == torch.strided:
            memory.share(tensor)

    _hook_modules(model)
    if dtypes:
        casts.hook_modules(model, dtypes)
        precision.average_masters()
    for one in optimizers:
        _optimizer.thaw(itertools.chain.from_iterable(group["params"] for group in one.param_groups))
        _optimizer.attach(one)
    registrations = [
        p._stored.lifetime.registration for p in model.parameters() if isinstance(p, ShardedParameter)
    ]
    loop.add_model(model, functools.partial(recipe.describe, model))
    number = session.model_of(model).number
    for registration in registrations:
        registration.models.add(number)
    if any(registration.is_lost for registration in registrations):
        garbage.drop_recipes({number})
    if device().type == "cuda":
        # What the parameters took is now needed by the sidecar, which cannot reach PyTorch's cache.
        torch.cuda.empty_cache()
    return model


@contextlib.contextmanager
def _without_weak_references(model: nn.Module) -> Iterator[None]:
    """Recurrent modules keep weak references to their weights, and those would forbid a swap."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                undo.callback(_torch.drop_flat_weights(module))
        yield


def _unless_sharded(flatten: Callable[[nn.RNNBase], None]) -> Callable[[nn.RNNBase], None]:
    @functools.wraps(flatten)
    def flatten_parameters(self: nn.RNNBase) -> None:
        if not _has_sharded(self):
            flatten(self)

    return flatten_parameters


def _has_sharded(module: nn.Module) -> bool:
    return any(isinstance(parameter, ShardedParameter) for parameter in module.parameters())


def _rehearse_swap(name: str, parameter: nn.Parameter) -> None:
    """Fails now, if at all, rather than with half of the model handed over."""
    try:
        torch.utils.swap_tensors(parameter, parameter)
    except RuntimeError as error:
        raise Error(
            f"cannot shard {name} while a view of it, an output computed from it or a weak reference to it "
            f"is alive, or DistributedDataParallel wraps it; delete those before shard() ({error})"
        ) from None


def _manifest(
    layouts: dict[str, torch.Tensor], trainable: dict[str, bool], kept: dict[str, torch.Tensor], moments: int
) -> str:
    tensors = [
        {
            "name": name,
            "shape": layout.shape,
            "strides": layout.stride(),
            "dtype": precision.DTYPE_NAMES[layout.dtype],
            "trainable": trainable[name],
        }
        for name, layout in layouts.items()
    ]
    buffers = [f"{name} (shape {list(tensor.shape)}, {tensor.dtype})" for name, tensor in kept.items()]
    return json.dumps({"tensors": tensors, "buffers": buffers, "moments": moments, "unsaved": []})


def _replace(parameter: Any, stored: Stored) -> None:
    """Turns the parameter object itself into a sharded one, so that references hold."""
    awaits_optimizer = parameter.requires_grad and not stored.is_trained
    sharded = ShardedParameter.wrap(stored, stored.layout)
    vars(sharded).update(vars(parameter))
    sharded._original_dtype = parameter.dtype
    hooks, later_hooks = _torch.gradient_hooks(parameter)
    torch.utils.swap_tensors(parameter, sharded)
    # The same dictionaries, because the hooks' handles remove from those.
    _torch.set_gradient_hooks(parameter, (hooks, later_hooks))
    users = list(later_hooks or ())
    gradients.intercept(parameter)
    for key in users:  # They run after ours.
        later_hooks[key] = later_hooks.pop(key)
    parameter.requires_grad_(stored.is_trained)._awaits_optimizer = awaits_optimizer


def _hook_modules(model: nn.Module) -> None:
    for module in model.modules():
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


@functools.cache
def _guard_process() -> None:
    """Sets up the checks that are not about one model."""
    watchdog.watch()
    _optimizer.intercept_steps()
    register_module_parameter_registration_hook(_refuse_replacement)
    register_module_module_registration_hook(_refuse_wrapper)
    _torch.patch("flatten", _unless_sharded)


def _refuse_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and child is not None and _has_sharded(child):
        raise Error(
            "DistributedDataParallel cannot wrap a sharded model, whose gradients shardkeep averages "
            "already; use the model as shard() returned it"
        )


def _refuse_replacement(module: nn.Module, name: str, new: nn.Parameter | None) -> None:
    old = _torch.own_parameters(module).get(name)
    if isinstance(old, ShardedParameter) and not isinstance(new, ShardedParameter):
        raise Error(
            f"{old._stored.name} is sharded, and a parameter in its place would not be trained; replace it "
            "before shard(), or load values with load_state_dict()"
        )
