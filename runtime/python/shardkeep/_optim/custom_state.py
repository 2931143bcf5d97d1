"""What a script finds in a custom optimizer's `state`, and what loads that."""

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from .. import _torch
from .._native import Error
from .._params import lost_writes
from .._params.gradients import ShardedParameter
from .._runtime import memory
from .._runtime.device import device
from .._runtime.watchdog import started
from .._session import session
from . import blobs, stand_ins
from .blobs import State


def refuse_change(*_: Any, **__: Any) -> NoReturn:
    raise Error(
        "the optimizer.state of a sharded parameter is in the sidecars, and cannot be changed there outside "
        "step(); change or reset it with load_state_dict() on every rank"
    )


class _Copy(dict[Any, Any]):
    """The state of one parameter."""

    __setitem__ = __delitem__ = __ior__ = refuse_change
    clear = pop = popitem = setdefault = update = refuse_change

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self),)


class StateView(MutableMapping[Any, Any]):
    """Reads a sharded parameter's state when it is asked for."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.others: State = {}
        """The entries that are not of sharded parameters."""
        self.outlines: dict[int, State] = {}
        """By tensor, the state that it was given, on the meta device."""

    @property
    def optimizer(self) -> Optimizer:
        if (optimizer := self._optimizer()) is None:
            raise Error("this is the state of an optimizer that has been deleted; keep its state_dict()")
        return optimizer

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, ShardedParameter):
            return self.others.setdefault(key, {})

        def watch(tensor: torch.Tensor) -> torch.Tensor:
            source = session.optimizers[self.optimizer], 0
            return lost_writes.watched(tensor, key._stored, source) if tensor.numel() else tensor

        return _Copy(_torch.tree_map_only(torch.Tensor, watch, blobs.read(self.optimizer, key._stored)))

    def __contains__(self, key: Any) -> bool:
        if isinstance(key, ShardedParameter):
            return memory.state_bytes(key._stored, session.optimizers[self.optimizer]) > 0
        return key in self.others

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] or default if isinstance(key, ShardedParameter) else self.others.get(key, default)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.others[refuse_change() if isinstance(key, ShardedParameter) else key] = value

    def __delitem__(self, key: Any) -> None:
        del self.others[refuse_change() if isinstance(key, ShardedParameter) else key]

    def __iter__(self) -> Iterator[Any]:
        yield from (p for p in stand_ins.parameters(self.optimizer) if p in self)
        yield from self.others

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise Error("a sharded optimizer cannot be copied or pickled; use its state_dict()")

    def take(self, state: State, replaces: bool) -> None:
        """Moves the first rank's entries of sharded parameters to the sidecars. Every rank must call it."""
        optimizer = self.optimizer
        given = [p for p in stand_ins.parameters(optimizer) if replaces or state.get(p)]
        for parameter in given:
            stored, own = parameter._stored, state.get(parameter, {})
            self.outlines[stored.id] = _torch.tree_map_only(torch.Tensor, lambda t: t.to("meta"), dict(own))
            lost_writes.forget(stored, (session.optimizers[optimizer], 0))
        written = [p for p in given if memory.begin_write(p._stored)]
        for parameter in written if session.identity.data_rank == 0 else ():
            blobs.draft(optimizer, parameter._stored, _with_scalars_placed(state.get(parameter, {})))
        if written:
            session.client.install(started())
        self.others = {key: value for key, value in state.items() if not isinstance(key, ShardedParameter)}

    def load(self, *args: Any, **kwargs: Any) -> None:
        """The optimizer's own `load_state_dict`, which would round to the type of the working weights."""
        optimizer, real = self.optimizer, stand_ins.parameters(self.optimizer)
        element = torch.zeros((), dtype=torch.float32, device="cpu")
        plain = [stand_ins.stand_in(p, element.expand(p._layout.shape)) for p in real]
        with stand_ins.standing_in(optimizer, {id(p): one for p, one in zip(real, plain, strict=True)}, {}):
            type(optimizer).load_state_dict(optimizer, *args, **kwargs)
            back = {id(one): p for p, one in zip(real, plain, strict=True)}
            state = {back.get(id(key), key): value for key, value in optimizer.state.items()}
            attributes = {
                n: v for n, v in vars(optimizer).items() if n not in ("state", *_torch.OPTIMIZER_HOOKS)
            }
            attributes = stand_ins.copied(attributes, back)
        vars(optimizer).update(attributes)
        self.take(state, replaces=True)


def _with_scalars_placed(state: State) -> State:
    """A stored scalar stays where it was. PyTorch's own load leaves only the count of steps on the host."""
    return {
        key: value.to(device()) if torch.is_tensor(value) and not value.ndim and key != "step" else value
        for key, value in state.items()
    }


def make_plain(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    if session.before_read:
        session.before_read()
    state_dict["state"] = {k: dict(v) if isinstance(v, _Copy) else v for k, v in state_dict["state"].items()}
