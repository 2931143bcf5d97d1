"""Notices that the script has let go of a model, so that the sidecars can free it."""

import collections
import functools
from dataclasses import dataclass, field
from typing import NoReturn

from .._session import session


@dataclass
class Registration:
    """What one call of `shard` has handed over."""

    call: int
    step: int
    """The job's step at that call."""
    has_changed: bool
    """Whether it may have values that a restarted script would not give it again."""
    is_lost: bool
    """Whether it had, and was deleted before this process began."""
    tensors: list[int] = field(default_factory=list)
    masters: dict[int, bool] = field(default_factory=dict)
    """By chunk, whether one that began frozen has fp32 masters, as far as that is known."""
    models: set[int] = field(default_factory=set)
    """The numbers of those that have any of its tensors."""


class _Garbage(collections.deque[Registration]):
    """The collector may run anywhere, even inside a call to the sidecar, so it only adds to this."""


class Lifetime:
    """Every tensor of a registration, and every view of one, refers to this."""

    def __init__(self, registration: Registration) -> None:
        self.registration, self._garbage = registration, session[_Garbage]

    def __del__(self) -> None:
        self._garbage.append(self.registration)


def begin(call: int, is_kept: bool) -> Lifetime:
    """`is_kept` says whether the job made that call before a restart. Call it before the registration."""
    had_changed = _deleted().get(call, None if is_kept else False)
    step = session.client.clock()[0]
    return Lifetime(Registration(call, step, has_changed=had_changed is not False, is_lost=bool(had_changed)))


@functools.cache
def _deleted() -> dict[int, bool]:
    """The calls that were deleted before this process began, and whether each had changed."""
    return dict(session.client.deleted())


def report_garbage() -> list[Registration]:
    """Tells the sidecar of those that have gone since the last call, and returns them."""
    garbage, gone = session[_Garbage], []
    while garbage:
        registration = garbage.popleft()
        # One with no tensors has nothing to free, or failed before it was registered.
        if registration.tensors:
            session.client.delete(registration.call, registration.has_changed)
            gone.append(registration)
    return gone


def refuse_lost(name: str) -> NoReturn:
    session.client.fail(
        "ModelDeleted",
        f"the restarted script reads {name}, but had deleted that model before the restart, so its trained "
        "weights are gone; keep a reference to the model, or skip this code once shardkeep.step() is past it",
    )
