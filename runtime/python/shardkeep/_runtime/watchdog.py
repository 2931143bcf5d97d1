"""Lives beside the user's own `torch.distributed` calls."""

import dis
import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch.distributed as dist

from .. import _torch
from .._debugger import is_job_paused
from .._native import Error
from .._session import session

_WATCH_INTERVAL_SECONDS = 1.0
_FIRST_NOTICE_SECONDS = 10.0

# Our functions that wait for every rank, and what the user calls them.
_MEETINGS = {"_step": "optimizer.step()", "clip_grad_norm_": "shardkeep.clip_grad_norm_()"}

# The calls that cannot return before every member of the group has made them.
_BLOCKING = frozenset(
    {
        "all_gather",
        "all_gather_into_tensor",
        "all_gather_single",
        "all_reduce",
        "all_to_all",
        "all_to_all_single",
        "barrier",
        "broadcast",
        "gather",
        "reduce",
        "reduce_scatter",
        "reduce_scatter_single",
        "reduce_scatter_tensor",
        "scatter",
    }
)


class _Transfers(weakref.WeakKeyDictionary[dist.ProcessGroup, int]):
    """How much of each group's count is due to sends and receives, which its members make unequally often."""


class _Calls:
    count = 0
    """Of `started`, which comes before each wait for the other ranks."""


def started() -> list[tuple[str, int]]:
    """How many collectives this rank has started in each of its process groups."""
    session[_Calls].count += 1
    if not dist.is_initialized():
        return []
    counts = (_count(group) for group in _torch.process_groups())
    return [count for count in counts if count]


def _count(group: dist.ProcessGroup) -> tuple[str, int] | None:
    try:
        count = _torch.sequence_number(group)
    except RuntimeError:  # Not every backend counts.
        return None
    return group.group_name, count - session[_Transfers].get(group, 0)


def _uncounted(transfer: Callable[..., Any]) -> Callable[..., Any]:
    """Gloo counts a send or a receive as a collective."""

    def call(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        before = _count(group)
        work = transfer(group, *args, **kwargs)
        if before and (after := _count(group)):
            session[_Transfers][group] = session[_Transfers].get(group, 0) + after[1] - before[1]
        return work

    return call


@functools.cache
def watch() -> None:
    """From now on, tells the sidecar when this thread is stuck in a collective.

    Otherwise a rank in `optimizer.step()` and one in `dist.barrier()` could wait for each other for ever.
    """
    for name in ("send", "recv", "recv_anysource"):
        _torch.patch(name, _uncounted)
    threading.Thread(target=_watch, args=(threading.get_ident(),), name="shardkeep", daemon=True).start()


def _watch(thread: int) -> None:
    previous: list[tuple[str, str, int]] = []
    meeting, since, patience = None, 0.0, _FIRST_NOTICE_SECONDS
    while True:
        time.sleep(_WATCH_INTERVAL_SECONDS)
        frame = sys._current_frames().get(thread)
        current = _collectives_at(frame) if frame else []
        waiting = (
            (_MEETINGS[frame.f_code.co_name], session[_Calls].count) if frame and _is_meeting(frame) else None
        )
        # It would keep the locals of a function that has returned alive, and with them a deleted model.
        del frame
        try:
            for collective in current if current == previous else ():
                session.client.parked(session.identity.rank, *collective)
        except Error:  # The trainer learns of it at its own next call.
            return
        previous = current

        if waiting != meeting:
            meeting, since = waiting, time.monotonic()
        elif meeting and time.monotonic() - since >= patience:
            if not is_job_paused():
                _explain_wait(meeting[0], patience)
            patience *= 2


def _collectives_at(frame: FrameType) -> list[tuple[str, str, int]]:
    """The call in which `frame` waits, with each group that it may be for and that group's count."""
    while frame.f_code.co_name in ("_timed_wait", "_fenced_wait") and frame.f_back:  # Our wrappers.
        frame = frame.f_back
    if frame.f_globals is not vars(dist.distributed_c10d):
        return [("Work.wait", *count) for count in started()] if _is_in_wait(frame) else []
    if frame.f_code.co_name not in _BLOCKING:
        return []
    # Until `work` is set the collective has not started, and the count is that of the one before.
    group = frame.f_locals.get("group") or dist.group.WORLD
    count = _count(group) if group and "work" in frame.f_locals else None
    return [(frame.f_code.co_name, *count)] if count else []


def _is_in_wait(frame: FrameType) -> bool:
    """Whether it is calling a native method named `wait`, which has no frame of its own."""
    if "wait" not in frame.f_code.co_names:
        return False
    position = frame.f_lasti
    done = [i for i in dis.get_instructions(frame.f_code) if i.offset <= position and i.opname != "PRECALL"]
    return any(i.opname in ("LOAD_METHOD", "LOAD_ATTR") and i.argval == "wait" for i in done[-2:])


def _is_meeting(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("shardkeep.") and frame.f_code.co_name in _MEETINGS


def _explain_wait(call: str, seconds: float) -> None:
    """A rank that waits in `recv`, or outside `torch.distributed`, cannot be told from a slow one."""
    print(
        f"shardkeep: rank {session.identity.rank} has waited {seconds:.0f} s in {call}, which every rank "
        "must call equally often; if another is not busy but waits for this one, as in dist.recv(), neither "
        "will go on",
        file=sys.stderr,
        flush=True,
    )
