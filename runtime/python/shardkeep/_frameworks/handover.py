"""Shards the models and optimizers that a framework is given, in any order and over any number of calls."""

from collections.abc import Iterable, Sequence

from torch import nn
from torch.optim import Optimizer

from .._optim.optimizer import thaw
from .._params.gradients import ShardedParameter
from .._session import session
from .._shard import shard


class _Waiting(list[Optimizer]):
    """The optimizers whose model has yet to come."""


def hand_over(models: Sequence[nn.Module], optimizers: Sequence[Optimizer], trains: bool = True) -> None:
    """Every rank must call it. A model that has no optimizer yet is frozen only if it never `trains`."""
    waiting = session[_Waiting]
    waiting += [one for one in dict.fromkeys(optimizers) if one not in waiting]
    models = [model for model in models if _ids([model])]
    for at, model in enumerate(models):
        own = _ids([model])
        # `shard` would take a later model's parameters too, and not know their modules.
        later = _ids(models[at + 1 :]) - own
        ready = [one for one in waiting if _holds(one, own) and not _holds(one, later)]
        if ready or model not in session.modules:
            fresh = [p for p in model.parameters() if not isinstance(p, ShardedParameter)]
            _shard(model, ready)
            if trains and not ready:
                thaw(fresh)
    for optimizer in list(waiting):
        owners = [model for model in session.modules if _holds(optimizer, _ids([model]))]
        for owner in (owners or (models if optimizer in optimizers else []))[-1:]:
            _shard(owner, [optimizer])


def _shard(model: nn.Module, optimizers: list[Optimizer]) -> None:
    session[_Waiting][:] = [one for one in session[_Waiting] if one not in optimizers]
    shard(model, optimizers)


def _ids(models: Iterable[nn.Module]) -> set[int]:
    return {id(parameter) for model in models for parameter in model.parameters()}


def _holds(optimizer: Optimizer, ids: set[int]) -> bool:
    return any(id(parameter) in ids for group in optimizer.param_groups for parameter in group["params"])
