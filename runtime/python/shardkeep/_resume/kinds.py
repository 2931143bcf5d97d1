"""Sorts the script's values by how their state is read, and reads it."""

import argparse
import collections
import contextlib
import enum
import functools
import io
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from torch.optim import Optimizer
from torch.utils import data

from .. import _torch
from .._params.gradients import ShardedParameter
from .._session import session
from . import rng, script, serialize
from .cursor import Cursor


class Kind(str, enum.Enum):
    VALUE = "value"
    """It cannot change."""
    SHARDED = "sharded"
    TUPLE = "tuple"
    LIST = "list"
    """Or a deque."""
    SET = "set"
    DICT = "dict"
    SCOPE = "scope"
    OBJECT = "object"
    """Its attributes are its state."""
    MODULE = "module"
    TENSOR = "tensor"
    """Or an array."""
    STATEFUL = "stateful"
    """A random generator, or a library's object with a `state_dict()`."""
    CURSOR = "cursor"
    STREAM = "stream"
    """An iterator that does not tell how far it has been read."""
    OTHER = "other"
    """Only which object it is can be kept."""
    TRANSIENT = "transient"
    LOST = "lost"


_PLAIN_OBJECTS = (
    argparse.Namespace,
    types.SimpleNamespace,
    collections.UserDict,
    collections.UserList,
    torch.quasirandom.SobolEngine,
)
_DATA = (data.DataLoader, data.Dataset, data.Sampler)
_DATA_ATTRIBUTES = (
    "dataset",
    "datasets",
    "sampler",
    "batch_sampler",
    "generator",
    "collate_fn",
    "transform",
    "epoch",
    "tensors",
    "indices",
    "weights",
)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_BATCH_NORMS = (BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm)

STATE_ATTRIBUTES: dict[type, tuple[str, ...]] = {}
"""Libraries' classes whose state is some of their attributes. An integration adds to it as it is imported."""

# A module's state has these beside its attributes.
TRAINS, EXTRA_STATE, HOOKS = ".requires_grad", "get_extra_state()", "forward hooks"


def is_own(kind: type) -> bool:
    return script.is_script(str(kind.__module__))


def kind_of(value: Any) -> Kind:
    cls: type = type(value)
    kind = _kind_of_type(cls, is_own(cls))
    if kind is Kind.TENSOR and isinstance(value, torch.Tensor):
        return kind if serialize.is_dense(value) else Kind.OTHER
    if kind is Kind.TENSOR:
        return kind if serialize.is_numeric_array(value) and value.flags.writeable else Kind.OTHER
    if kind is Kind.OBJECT and isinstance(value, type | types.FunctionType):
        # A function that names itself may be about to set its first attribute.
        is_open = isinstance(value, types.FunctionType) and value.__name__ in value.__code__.co_names
        has_state = script.is_script(str(value.__module__)) and (is_open or attributes(value))
        return kind if has_state else Kind.OTHER
    if issubclass(cls, Optimizer) and any(isinstance(part, Optimizer) for part in vars(value).values()):
        return Kind.OBJECT  # Such as Lookahead, whose `state_dict()` would gather the inner one's.
    if kind is Kind.STREAM and isinstance(value, io.IOBase) and (value.closed or value.writable()):
        return Kind.OTHER
    return kind


@functools.lru_cache(4096)
def _kind_of_type(kind: type, own: bool) -> Kind:
    numpy = sys.modules.get("numpy")
    bases: list[tuple[Any, Kind]] = [
        (ShardedParameter, Kind.SHARDED),
        (
            (*serialize.IMMUTABLE, enum.Enum, numpy.number if numpy else (), numpy.bool_ if numpy else ()),
            Kind.VALUE,
        ),
        (enum.EnumMeta, Kind.OTHER),
        ((tuple, frozenset), Kind.TUPLE),
        ((list, collections.deque), Kind.LIST),
        (set, Kind.SET),
        (dict, Kind.DICT),
        ((torch.Tensor, numpy.ndarray if numpy else ()), Kind.TENSOR),
        (nn.Module, Kind.MODULE),
        ((Cursor, _torch.Batches), Kind.CURSOR),
        (rng.generator_types(), Kind.STATEFUL),
        ((*_PLAIN_OBJECTS, type, types.FunctionType, types.MethodType, functools.partial), Kind.OBJECT),
        (tuple(STATE_ATTRIBUTES), Kind.OBJECT),
    ]
    for base, found in bases:
        if issubclass(kind, base):
            return found
    has_state = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    if (own and not issubclass(kind, Optimizer)) or issubclass(kind, _DATA):
        return Kind.OBJECT
    if kind.__module__.startswith("shardkeep.") or hasattr(kind, "base_dataloader"):
        return Kind.OTHER
    if issubclass(kind, Iterator):
        return Kind.STREAM
    # Asking a loader for its state can start it.
    return Kind.STATEFUL if has_state and not issubclass(kind, Iterable) else Kind.OTHER


def can_make(value: Any, kind: Kind) -> bool:
    """Whether a restart can make such a value anew, if the code that made it is skipped."""
    if kind is Kind.OBJECT:
        return is_plain_class(type(value))
    if kind is Kind.STATEFUL:
        return rng.is_generator(value)
    return kind not in (Kind.OTHER, Kind.STREAM, Kind.LOST)


def is_plain_class(kind: type) -> bool:
    """Whether its attributes are all that there is to an instance."""
    bases = [base for base in kind.__mro__ if base.__module__ not in ("abc", "collections.abc", "typing")]
    plain = (
        object,
        *_PLAIN_OBJECTS,
        *argparse.Namespace.__mro__,
        data.Dataset,
        data.IterableDataset,
        data.Sampler,
    )
    return issubclass(kind, collections.UserDict) or all(base in plain or is_own(base) for base in bases)


def attributes(value: Any) -> dict[str, Any]:
    """The state of a value of the kind `OBJECT`."""
    kind: type = type(value)
    slots = _slots(kind)
    if kind is types.FunctionType:
        found = dict(vars(value))
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        if any(type(default) not in serialize.IMMUTABLE for default in defaults):
            found["__defaults__"] = defaults
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                found[name] = cell.cell_contents
        return found
    if kind is types.MethodType:
        return {"__self__": value.__self__}
    if issubclass(kind, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if issubclass(kind, type):
        own = ((name, item) for name, item in vars(value).items() if not name.startswith(("__", "_abc_")))
        return {name: item for name, item in own if not hasattr(type(item), "__get__")}
    if is_sharded_optimizer(value):
        return {
            f"{p._stored.id} {key}": part
            for p, state in _local_states(value)
            for key, part in state.items()
            if not isinstance(part, _torch.Wrapper)
        }
    found = dict(getattr(value, "__dict__", {}))
    for base, names in STATE_ATTRIBUTES.items():
        if issubclass(kind, base) and not is_own(kind):
            return {name: found[name] for name in names if name in found}
    for name in slots:
        found |= {name: getattr(value, name)} if hasattr(value, name) else {}
    if issubclass(kind, _DATA) and not is_plain_class(kind):
        is_wanted = is_own(kind) and not issubclass(kind, data.DataLoader)
        return {name: item for name, item in found.items() if is_wanted or name in _DATA_ATTRIBUTES}
    return found


def is_sharded_optimizer(value: Any) -> bool:
    """Its attributes are taken to be what the script has added to its `state`. The rest is kept anyway."""
    return issubclass(type(value), Optimizer) and value in session.optimizers


def _local_states(optimizer: Optimizer) -> list[tuple[ShardedParameter, dict[str, Any]]]:
    states = optimizer.state.items() if isinstance(optimizer.state, dict) else ()
    return [(p, state) for p, state in states if isinstance(p, ShardedParameter)]


@functools.lru_cache(4096)
def _slots(kind: type) -> list[str]:
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for items in members for name, item in items if type(item) is types.MemberDescriptorType]


def set_attribute(target: Any, name: str, value: Any) -> None:
    kind: type = type(target)
    if type(target) is types.FunctionType and name in (names := target.__code__.co_freevars):
        target.__closure__[names.index(name)].cell_contents = value  # type: ignore[index]
    elif is_sharded_optimizer(target):
        number, key = name.split(" ", 1)
        next(own for p, own in _local_states(target) if p._stored.id == int(number))[key] = value
    elif isinstance(target, type):
        setattr(target, name, value)
    elif name in _slots(kind):
        object.__setattr__(target, name, value)
    elif hasattr(target, "__dict__"):
        vars(target)[name] = value


def module_state(module: nn.Module) -> dict[str, Any]:
    """A library's module keeps its private attributes to itself."""
    kind, held = type(module), vars(module)
    names = sorted(held.keys() - _MODULE_INTERNALS)
    state = {name: held[name] for name in names if name[0] != "_" or is_own(kind)}
    state.update(_torch.own_modules(module).items())
    for name, parameter in _torch.own_parameters(module).items():
        state[name] = parameter
        state[name + TRAINS] = parameter is not None and parameter.requires_grad
    # The last mark has a sharded model's buffers anyway, and training does not read these.
    if not (issubclass(kind, _BATCH_NORMS) and isinstance(state.get("weight"), ShardedParameter)):
        state.update(_torch.own_buffers(module).items())
    if kind.get_extra_state is not nn.Module.get_extra_state:
        state[EXTRA_STATE] = serialize.encode(module.get_extra_state(), unknown).data
    if hooks := _torch.forward_hooks(module):
        state[HOOKS] = sum(script.is_script(str(getattr(hook, "__module__", ""))) for hook in hooks)
    return state


def unknown(value: Any) -> serialize.Tag:
    return serialize.Tag("lost", type(value).__name__)


def items_of(container: Any) -> list[Any]:
    """A dictionary's keys come first, and then its values."""
    return [*container.keys(), *container.values()] if isinstance(container, dict) else list(container)
