"""Stands in for the moments in `optimizer.state`, so that no use of them there goes unnoticed."""

import weakref
from typing import Any, NoReturn

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from .. import _torch
from .._native import Error
from .._params import lost_writes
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
        layout = torch.empty(shape, device="meta")
        sealed = cls.without_memory(_torch.geometry(layout, torch.float32, parameter.device))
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
        for parameter in group["params"]:
            if not isinstance(parameter, ShardedParameter):
                continue
            # `get_state_dict` would take an optimizer with no entries through a step of its own.
            state = optimizer.state.setdefault(parameter, {})
            if not group.get("momentum", True):
                continue
            if parameter._stored.id in sealed or not state.keys().isdisjoint(names):
                if set(map(type, map(state.get, names))) != {Sealed}:
                    _refuse(parameter, "cleared or replaced there")
            elif parameter._stored.is_trained or parameter.requires_grad:
                optimizer.state[parameter] = state | {name: Sealed.of(parameter, name) for name in names}
                sealed.add(parameter._stored.id)


def zeros(optimizer: Optimizer, parameter: ShardedParameter) -> dict[str, torch.Tensor]:
    """The state of a parameter that has had no step."""
    state = {}
    for name, value in optimizer.state.get(parameter, {}).items():
        if isinstance(value, Sealed):
            shape = () if name == "step" else parameter._layout.shape
            state[name] = torch.zeros(shape, dtype=torch.float32, device="cpu")
            if name != "step":
                moment = session.optimizers[optimizer], NAMES[type(optimizer)].index(name)
                state[name] = parameter._public(lost_writes.watched(state[name], parameter._stored, moment))
    return state


def seal_afresh(optimizer: Optimizer) -> None:
    """Loading has emptied `optimizer.state`."""
    session[_SealedIds].pop(optimizer, None)
    seal(optimizer)
