"""Tells the client when a stream may be waiting for other ranks, in a collective of the script's own.

Such a call returns at once on a GPU. Until it ends, no NCCL call of ours may wait for a kernel behind it.
"""

import functools
from collections.abc import Callable
from typing import Any

from .. import _torch
from .._session import session
from .device import stream
from .watchdog import started


class _Fenced(dict[int, object]):
    """For each stream, the collectives that had been started and waited for at its last fence."""


def fenced_stream(used: int | None = None) -> int:
    """The stream that was `used`, or else the one in which the last operator queued its kernels."""
    current = stream() if used is None else used
    if session.identity.gpu is not None:
        watch_waits()
        counts = started(), _torch.unawaited_collectives()
        if session[_Fenced].get(current) != counts:
            session[_Fenced][current] = counts
            session.client.fence(current)
    return current


@functools.cache
def watch_waits() -> None:
    """A stream falls behind an asynchronous call, a send or a receive only when the script waits for it."""

    def wrap(wait: Callable[..., Any]) -> Callable[..., Any]:
        def _fenced_wait(*args: Any, **kwargs: Any) -> Any:
            try:
                return wait(*args, **kwargs)
            finally:
                session[_Fenced].clear()

        return _fenced_wait

    if session.identity.gpu is not None:
        _torch.patch("wait", wrap)
