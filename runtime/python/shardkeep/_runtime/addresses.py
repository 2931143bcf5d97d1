"""Gives a weight an address of its own, for a script that asks for it as a number or through DLPack.

Nothing tells when a number is last used, so it cannot point into a block. It points into addresses that are
reserved for that weight alone. They hold a copy of it, or else nothing, and then using them faults.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch

from .. import _torch
from .._native import Error, Reservation
from .._session import session
from . import leases
from .bits import have_same_bits
from .device import device, synchronize, tensor_on
from .stored import Stored

MOST_BYTES = 1 << 30
"""Past this, the copies that were asked for longest ago are freed."""


@dataclass(eq=False)
class _Range:
    reservation: Reservation
    storages: weakref.WeakSet[torch.UntypedStorage] = field(default_factory=weakref.WeakSet)
    """Those that the script has on it. While there are any, it follows the weight."""
    is_unchecked: bool = False
    """Whether a kernel may have written to it."""


@dataclass
class _Ranges:
    all: weakref.WeakKeyDictionary[Stored, _Range] = field(default_factory=weakref.WeakKeyDictionary)
    filled: weakref.WeakKeyDictionary[Stored, _Range] = field(default_factory=weakref.WeakKeyDictionary)
    """The one that was asked for longest ago comes first."""


def reserved(stored: Stored) -> int:
    """Its address, which may only be compared."""
    return _range(stored).reservation.address


def filled(stored: Stored, in_use: Iterable[Stored] = (), is_checked: bool = True) -> int:
    """Its address, with its values there. Those that are `in_use` keep theirs."""
    ranges, own = session[_Ranges], _range(stored)
    if ranges.filled.pop(stored, None) is None:
        _make_room(stored.layout.nbytes, set(in_use))
        own.reservation.commit()
        _fill(stored)
    ranges.filled[stored] = own
    own.is_unchecked |= is_checked
    return own.reservation.address


def has_address(stored: Stored) -> bool:
    return stored in session[_Ranges].all


def storage(stored: Stored) -> torch.UntypedStorage:
    """The memory at its address."""
    storage = _torch.storage_at(filled(stored), device(), stored.layout.nbytes)
    vars(storage)["range"] = own = _range(stored)
    own.storages.add(storage)
    return storage


def check() -> None:
    """Raises if a kernel has written to an address, where the sidecars would never see it."""
    for stored in list(session[_Ranges].filled):
        _check(stored)


@contextlib.contextmanager
def changing(tensors: Iterable[Stored]) -> Iterator[None]:
    """Must be around each change of weights, so that no address has their old values."""
    filled = session[_Ranges].filled
    changed = [stored for stored in tensors if stored in filled] if filled else []
    followed = [stored for stored in changed if filled[stored].storages]
    _free([stored for stored in changed if not filled[stored].storages])
    for stored in followed:
        _check(stored)
    leases.end()
    yield
    for stored in followed:
        _fill(stored)


def _range(stored: Stored) -> _Range:
    ranges = session[_Ranges].all
    if stored not in ranges:
        on_fault = (
            f"shardkeep: a kernel used an address of {stored.name} that has expired, as it does when the "
            "sharded weight changes; call data_ptr() for each use, and do not keep the number"
        )
        ranges[stored] = _Range(Reservation(stored.layout.nbytes, session.identity.gpu, on_fault))
    return ranges[stored]


def _copy(stored: Stored) -> torch.Tensor:
    return tensor_on(_torch.storage_at(reserved(stored), device(), stored.layout.nbytes), stored.layout)


def _weight(stored: Stored) -> torch.Tensor:
    return tensor_on(leases.take([stored]).storage(stored), stored.layout)


def _fill(stored: Stored) -> None:
    _copy(stored).copy_(_weight(stored))


def _check(stored: Stored) -> None:
    own = _range(stored)
    is_unchecked, own.is_unchecked = own.is_unchecked, False
    if (is_unchecked or own.storages) and not have_same_bits(_copy(stored), _weight(stored)):
        _fill(stored)
        raise Error(
            f"a kernel wrote to the address of {stored.name}, which is sharded, and so changed only a copy; "
            "let it write to a clone(), and on every rank copy_() that into the parameter"
        )


def _make_room(size: int, in_use: set[Stored]) -> None:
    filled, oldest = session[_Ranges].filled, []
    excess = size + sum(stored.layout.nbytes for stored in filled) - MOST_BYTES
    # A kernel may take several weights that are each larger than the limit.
    for stored in list(filled)[:-3]:
        if excess > 0 and stored not in in_use and not filled[stored].storages:
            oldest.append(stored)
            excess -= stored.layout.nbytes
    _free(oldest)


def _free(tensors: list[Stored]) -> None:
    for stored in tensors:
        _check(stored)
    if tensors:
        synchronize()
    for stored in tensors:
        session[_Ranges].filled.pop(stored).reservation.decommit()
