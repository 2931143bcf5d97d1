"""Catches writes to the copies in a `state_dict()`, which in plain PyTorch would reach the original."""

import atexit
import ctypes
import warnings
import weakref
import zlib
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _torch
from .._native import Error
from .._runtime import addresses
from .._runtime.memory import Moment
from .._runtime.stored import Stored
from .._session import session

_Source = tuple[int, str, Moment | None]
"""A tensor's number and name. Its `Stored` would keep its model in the sidecars."""


@dataclass
class _Copy:
    tensor: weakref.ref[torch.Tensor]
    memory: torch.Tensor
    checksum: int
    age: int = 0
    """How many checks it has lived through."""

    def has_changed(self) -> bool:
        return zlib.crc32(_memory_of(self.memory)) != self.checksum

    def is_suspect(self) -> bool:
        """A write through `.data` or NumPy leaves no version. Reading all at each step would be slow."""
        tensor, self.age = self.tensor(), self.age + 1
        return (self.age > 1 and self.age.bit_count() == 1) or (
            tensor is not None and _torch.version(tensor) > 0
        )


@dataclass
class _Copies:
    live: dict[_Source, dict[int, _Copy]] = field(default_factory=dict)
    """By address."""
    changed: set[_Source] = field(default_factory=set)


def watched(value: torch.Tensor, stored: Stored, moment: Moment | None = None) -> torch.Tensor:
    """A tensor on the memory of `value`, which is checked for changes until its last alias goes."""
    if session.put_aside:
        aside: torch.Tensor = session.put_aside(value)
        return aside
    memory, source = _memory_of(value), (stored.id, stored.name, moment)
    copy = torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride()).detach()
    weakref.finalize(memory, _drop, source, value.data_ptr())
    watch = _Copy(weakref.ref(copy), value, zlib.crc32(memory))
    session[_Copies].live.setdefault(source, {})[value.data_ptr()] = watch
    return copy


def _memory_of(value: torch.Tensor) -> Any:
    memory: Any = (ctypes.c_byte * value.nbytes).from_address(value.data_ptr())
    memory.owner = value
    return memory


def _drop(source: _Source, address: int) -> None:
    copy = session[_Copies].live.get(source, {}).pop(address, None)
    if copy and copy.has_changed():
        session[_Copies].changed.add(source)


def forget(stored: Stored, moment: Moment | None = None) -> None:
    """Notes that a value has been loaded, so that changes to earlier copies of it may have arrived."""
    session[_Copies].live.pop((stored.id, stored.name, moment), None)
    session[_Copies].changed.discard((stored.id, stored.name, moment))


def check(reads_all: bool = False, is_last: bool = False) -> None:
    """Raises if a copy has changed and was not loaded, whether or not it is still alive."""
    if not is_last:
        addresses.check()
    for source, copies in list(session[_Copies].live.items()):
        if not copies:
            session[_Copies].live.pop(source, None)
        for address, copy in list(copies.items()):
            if (reads_all or copy.is_suspect()) and copy.has_changed():
                _drop(source, address)
    if session[_Copies].changed:
        _, name, moment = session[_Copies].changed.pop()
        session[_Copies].changed.clear()
        name = f"optimizer.state outside step(), or to the state of {name}" if moment else name
        text = (
            f"a write to {name} in a state_dict() changed only a copy, because it is sharded; give an edited "
            "state_dict() to load_state_dict() on every rank, or clone() first if the original is to stay"
        )
        if not is_last:
            raise Error(text)
        # No step and no save() is left that could use the original.
        warnings.warn(text, stacklevel=2)


atexit.register(check, reads_all=True, is_last=True)
