"""Hands a model's parameters over to the sidecars."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from . import _torch
from ._io import initialize, load, pretrained
from ._native import Error
from ._optim import optimizer as _optimizer
from ._params import slices
from ._params.gradients import ShardedParameter
from ._params.survey import survey
from ._params.weight import refuse_max_norm
from ._register import attach, register
from ._resize import allow_resizing
from ._runtime import memory
from ._session import session

M = TypeVar("M", bound=nn.Module)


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
        new = register(model, tensors, kept, loaders, optimizers, empty)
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
    attach(model, optimizers)
    if pretrained.base_class():
        allow_resizing()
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


@contextlib.contextmanager
def _without_weak_references(model: nn.Module) -> Iterator[None]:
    """Recurrent modules keep weak references to their weights, and those would forbid a swap."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                undo.callback(_torch.drop_flat_weights(module))
        yield
