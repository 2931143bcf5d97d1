"""Catches writes to the copies in a `state_dict()`, which in plain PyTorch would reach the original."""

import atexit
import ctypes
import warnings
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _torch
from .._native import Error
from .._runtime.memory import Moment, Stored
from .._session import session

_Source = tuple[int, str, Moment | None]
"""A tensor's number and name. Its `Stored` would keep its model in the sidecars."""


@dataclass
class _Copies:
    live: dict[_Source, dict[int, tuple[weakref.ref[torch.Tensor], Callable[[], None]]]] = field(
        default_factory=dict
    )
    """By address: each copy, and what compares its memory with what it was."""
    changed: set[_Source] = field(default_factory=set)


def watched(value: torch.Tensor, stored: Stored, moment: Moment | None = None) -> torch.Tensor:
    """A tensor on the memory of `value`, which is checked for changes as its last alias goes.

    A version counter would miss writes through `.data` or NumPy.
    """
    memory = _memory_of(value)
    copy = torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride()).detach()
    compare = weakref.finalize(memory, _compare, (stored.id, stored.name, moment), value, zlib.crc32(memory))
    session[_Copies].live.setdefault((stored.id, stored.name, moment), {})[value.data_ptr()] = (
        weakref.ref(copy),
        compare,
    )
    return copy


def _memory_of(value: torch.Tensor) -> Any:
    memory: Any = (ctypes.c_byte * value.nbytes).from_address(value.data_ptr())
    memory.owner = value
    return memory


def _compare(source: _Source, value: torch.Tensor, checksum: int) -> None:
    if (
        session[_Copies].live.get(source, {}).pop(value.data_ptr(), None)
        and zlib.crc32(_memory_of(value)) != checksum
    ):
        session[_Copies].changed.add(source)


def forget(stored: Stored, moment: Moment | None = None) -> None:
    """Notes that a value has been loaded, so that changes to earlier copies of it may have arrived."""
    session[_Copies].live.pop((stored.id, stored.name, moment), None)
    session[_Copies].changed.discard((stored.id, stored.name, moment))


def check(is_last: bool = False) -> None:
    """Raises if a copy has changed and was not loaded, whether or not it is still alive."""
    for source, copies in list(session[_Copies].live.items()):
        if not copies:
            session[_Copies].live.pop(source, None)
        for reference, compare in list(copies.values()):
            copy = reference()
            if is_last or (copy is not None and _torch.version(copy)):
                compare()
    if session[_Copies].changed:
        _, name, moment = session[_Copies].changed.pop()
        session[_Copies].changed.clear()
        name = f"the optimizer state of {name}" if moment else name
        text = (
            f"a write to {name} in a state_dict() changed only a copy, because it is sharded; give the "
            "dictionary to load_state_dict() on every rank, or clone() first if the original is to stay"
        )
        if not is_last:
            raise Error(text)
        # Nothing has been trained or saved from the original since.
        warnings.warn(text, stacklevel=2)


atexit.register(check, is_last=True)
