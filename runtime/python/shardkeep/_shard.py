"""Hands a model's parameters over to the sidecars."""

import contextlib
import functools
import itertools
import json
import os
import weakref
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from . import _guards, _torch
from ._io import initialize, load, pretrained, recipe, save
from ._native import Error
from ._optim import garbage
from ._optim import optimizer as _optimizer
from ._params import casts, hooks, kernels, parameter, precision, quantized, slices
from ._params.gradients import ShardedParameter
from ._params.survey import survey
from ._params.weight import exact, refuse_max_norm
from ._resume import loop, replay
from ._runtime import lifetime, memory, watchdog
from ._runtime.device import device
from ._runtime.safetensors import Loader
from ._runtime.stored import DTYPE_NAMES, Stored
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
    init: initialize.Rule | bool = False,
    replicated: slices.Replicated | None = None,
) -> M:
    """Moves the state of `model` and `optimizer` into the sidecars, in place, and returns the model.

    Every rank must call it, with the same model; rank 0's values win. `optimizer` may be a list of them,
    and with none the model is frozen.
    `weights` streams values from safetensors: a folder, a file or a name on the Hub, at `revision`.
    `init` draws them instead: it is called as by `Module.apply`, or is True for the model's own rules.
    `replicated` lists the parameters that are the same in every slice of a `model` axis.
    Call it again for another model, another optimizer, or parameters that were added since.
    """
    _check(model, weights, revision, init)
    given = [] if optimizer is None else optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = [_optimizer.check(one) for one in given]
    tensors, kept = survey(model, optimizers, may_be_empty=weights is not None or bool(init))
    sharing = slices.find(model, replicated)
    loaders = {} if weights is None else load.locate(model, tensors | kept, weights, revision)
    empty = {tensor for tensor in tensors.values() if tensor.is_meta and init}
    with _without_weak_references(model):
        new = _hand_over(model, tensors, kept, loaders, optimizers, empty)
    for tensor, how in sharing.items():
        if isinstance(tensor, ShardedParameter):
            tensor._stored.is_replica, tensor._spans_slices = how.is_replica, how.spans_slices
    if init:
        initialize.run(model, init, new, empty)
        kept |= dict(model.named_buffers())
    for tensor in kept.values():
        load.fill(tensor, loaders.get(tensor))
        if session.identity.data_world_size > 1 and tensor.layout == torch.strided:
            memory.share(_torch.local_tensor(tensor))
    _attach(model, optimizers)
    return model


def _check(model: object, weights: object, revision: object, init: object) -> None:
    if not isinstance(model, nn.Module):
        raise Error(f"shard() takes a torch.nn.Module first, not a {type(model).__name__}")
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise Error("shard() takes the place of DistributedDataParallel; give it the bare model")
    if not isinstance(weights, str | os.PathLike | None):
        raise Error(f"weights= takes a folder, a file or a name on the Hub, not a {type(weights).__name__}")
    if weights is None and revision is not None:
        raise Error("revision= says which commit weights= comes from; give both, or neither")
    if not (callable(init) or isinstance(init, bool | None)):
        raise Error(f"init= takes a function of a module, or True, not a {type(init).__name__}")
    own_rule = next((name for name in ("_init_weights", "init_weights") if hasattr(model, name)), None)
    if init is True and own_rule and not pretrained.first_values(model):
        raise Error(f"init=True would not call {own_rule}; give init= a function of a module that does")
    if init and weights is not None:
        raise Error("weights= loads the values that init= would draw; give only one of them")
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            refuse_max_norm(f"{name}.weight".lstrip("."))
    for name, tensor in model.named_parameters() if init else ():
        if isinstance(tensor, ShardedParameter):
            raise Error(
                f"{name} is sharded already; give init= to the first shard() of each part of the model"
            )


def _hand_over(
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


def _attach(model: nn.Module, optimizers: list[Optimizer]) -> None:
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
    if pretrained.base_class():
        _allow_resizing()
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


@functools.cache
def _allow_resizing() -> None:
    """A sharded tensor keeps its shape. So transformers resizes plain tables, which are then sharded anew."""
    resize = pretrained.base_class().resize_token_embeddings

    @functools.wraps(resize)
    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        old = _tables(self)
        sharded = {p for p in old if isinstance(p, ShardedParameter)}
        if not sharded or not any(
            (*args[:2], *(kwargs.get(n) for n in ("new_num_tokens", "pad_to_multiple_of")))
        ):
            return resize(self, *args, **kwargs)
        holders = _optimizer.release(sharded)
        owners = [module for module in session.modules if not sharded.isdisjoint(module.parameters())]
        for table in sharded:
            parameter.restore(table)
        try:
            return resize(self, *args, **kwargs)
        finally:
            # A head that is not tied is a new parameter, which the optimizer would not train.
            new = dict(zip(old, _tables(self), strict=False))
            for group in (group for one in holders for group in one.param_groups):
                group["params"][:] = [new.get(p, p) for p in group["params"]]
            owner, wanted = owners[0] if owners else self, set(new.values())
            tensors = {name: p for name, p in owner.named_parameters() if p in wanted}
            _hand_over(
                owner,
                {n: p for n, p in tensors.items() if not isinstance(p, ShardedParameter)},
                {},
                {},
                holders,
            )
            _attach(owner, holders)

    pretrained.base_class().resize_token_embeddings = resize_token_embeddings


def _tables(model: Any) -> list[torch.Tensor]:
    ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    return [p for end in ends for p in end.parameters()]


@contextlib.contextmanager
def _without_weak_references(model: nn.Module) -> Iterator[None]:
    """Recurrent modules keep weak references to their weights, and those would forbid a swap."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                undo.callback(_torch.drop_flat_weights(module))
        yield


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
