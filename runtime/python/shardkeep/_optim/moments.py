"""Stands in for the moments in `optimizer.state`, so that no use of them there goes unnoticed."""

import weakref
from typing import Any, NoReturn

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from .. import _torch
from .._native import Error
from .._params.gradients import ShardedParameter
from .._session import session

NAMES = {AdamW: ("exp_avg", "exp_avg_sq"), Adam: ("exp_avg", "exp_avg_sq"), SGD: ("momentum_buffer",)}


class _SealedIds(weakref.WeakKeyDictionary[Optimizer, set[int]]):
    """The tensors that have been given stand-ins."""


class Sealed(_torch.Wrapper):
    """A value of `optimizer.state` that is in the sidecars. Any use raises."""

    parameter: ShardedParameter

    @classmethod
    def of(cls, parameter: ShardedParameter, name: str) -> "Sealed":
        shape = () if name == "step" else parameter.shape
        sealed = cls.without_memory(shape, dtype=torch.float32, device=parameter.device)
        sealed.parameter = parameter
        return sealed

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        operands = _torch.tree_leaves((args, kwargs))
        _refuse(next(x for x in operands if isinstance(x, Sealed)).parameter, "read or changed there")

    def __deepcopy__(self, memo: Any) -> NoReturn:
        _refuse(self.parameter, "copied or pickled with the optimizer")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self.__deepcopy__({})

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Sealed(optimizer state of {self.parameter._stored.name})"


def _refuse(parameter: ShardedParameter, what: str) -> NoReturn:
    raise Error(
        f"the optimizer.state of {parameter._stored.name} is in the sidecars, and cannot be {what}; read it "
        "with optimizer.state_dict(), and change or reset it with load_state_dict() on every rank"
    )


def seal(optimizer: Optimizer) -> None:
    """Gives stand-ins to the parameters that are new, and raises if those of the others are gone."""
    sealed = session[_SealedIds].setdefault(optimizer, set())
    names = NAMES[type(optimizer)] + (() if type(optimizer) is SGD else ("step",))
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("momentum", True) else ():
            if not isinstance(parameter, ShardedParameter):
                continue
            state = optimizer.state.get(parameter, {})
            if parameter._stored.id in sealed or not state.keys().isdisjoint(names):
                if not all(isinstance(state.get(name), Sealed) for name in names):
                    _refuse(parameter, "cleared or replaced there")
            elif parameter._stored.is_trained:
                optimizer.state[parameter] = state | {name: Sealed.of(parameter, name) for name in names}
                sealed.add(parameter._stored.id)


def seal_afresh(optimizer: Optimizer) -> None:
    """Loading has emptied `optimizer.state`."""
    session[_SealedIds].pop(optimizer, None)
    seal(optimizer)
