"""Records the user's own `torch.distributed` calls, and the waits for them."""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .. import _torch
from .._runtime import fences
from .sections import holds_up

Span = dict[str, Any]
"""As `Span` in the core crate."""

_HOOK_ID = int.from_bytes(b"shkp", "big")

# Each of these has variants, such as ALLGATHER_BASE.
_KINDS = {"ALLREDUCE": "all_reduce", "ALLGATHER": "all_gather", "ALLTOALL": "all_to_all"}
_NOT_CALLS = ("SPLIT", "NEW_WINDOW", "RECONFIGURE")


def span(lane: str, name: str, start: int, end: int, **more: Any) -> Span:
    return {"lane": lane, "name": name, "start": start, "end": end, **more}


class Calls:
    """Hooks into the process groups themselves, so it sees a call however it was imported or made."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._thread = threading.get_ident()
        self._issuing: dict[tuple[int, int], Span] = {}
        self._running: dict[int, tuple[dist.Work, Span]] = {}
        """By the id of their work, which holding it keeps the same."""

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        def timed(wait: Callable[..., bool]) -> Callable[..., bool]:
            # The watchdog knows it by name.
            def _timed_wait(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
                start = time.time_ns()
                try:
                    return wait(work, *args, **kwargs)
                finally:
                    self._waited(work, start, is_torchs=sys._getframe(1).f_globals is vars(c10d))

            return _timed_wait

        def register_and_hook(register: Any, pg: dist.ProcessGroup, *args: Any, **kwargs: Any) -> None:
            register(pg, *args, **kwargs)
            undo.enter_context(self._hooking(pg))

        # That patch must outlast this one.
        fences.watch_waits()
        with contextlib.ExitStack() as undo:
            undo.callback(self._running.clear)
            undo.enter_context(_torch.patch("wait", timed))
            undo.enter_context(
                _torch.patch("new_group", lambda old: functools.partial(register_and_hook, old))
            )
            for group in _torch.process_groups():
                undo.enter_context(self._hooking(group))
            yield

    @contextlib.contextmanager
    def _hooking(self, group: dist.ProcessGroup) -> Iterator[None]:
        group.register_pre_hook(_HOOK_ID, functools.partial(self._issue, id(group), group.size()))
        group.register_post_hook(_HOOK_ID, functools.partial(self._issued, id(group)))
        try:
            yield
        finally:
            group.unregister_pre_hook(_HOOK_ID)
            group.unregister_post_hook(_HOOK_ID)

    @_torch.outside_graphs
    def _issue(self, group: int, group_size: int, call: Any) -> None:
        if call.name.name not in _NOT_CALLS:
            kind, now = _kind(call.name.name), time.time_ns()
            traffic = {**_tensors(kind, call), "group_size": group_size, "async": call.async_op}
            self._issuing[group, call.op_id] = span("distributed", kind, now, now, traffic=traffic)

    @_torch.outside_graphs
    def _issued(self, group: int, call: Any) -> None:
        if not (this := self._issuing.pop((group, call.op_id), None)):
            return
        this["end"] = time.time_ns()
        self.spans.append(this)
        if not call.async_op:
            self._note_wait(this["start"], this["end"])
        if (work := call.work) is not None:
            self._running[id(work)] = work, this
            # Some have no future, as gloo's send and recv. Those are seen to end when they are waited for.
            with contextlib.suppress(RuntimeError):
                work.get_future().add_done_callback(functools.partial(self._end, id(work)))

    def _waited(self, work: dist.Work, start: int, is_torchs: bool) -> None:
        # `send` is `isend` and a wait.
        if (this := self._end(id(work))) and is_torchs and this["name"] in ("send", "recv"):
            this["traffic"]["async"] = False
        self._note_wait(start, time.time_ns())

    def _note_wait(self, start: int, end: int) -> None:
        if holds_up(self._thread):
            self.spans.append(span("wait", "torch.distributed", start, end))

    def _end(self, work: int, *_: Any) -> Span | None:
        _work, this = self._running.pop(work, (None, None))
        if this:
            this["end"] = time.time_ns()
        return this


def _kind(operation: str) -> str:
    if operation.startswith("REDUCE_SCATTER"):
        return "reduce_scatter"
    return _KINDS.get(operation.partition("_")[0], operation.lower())


def _tensors(kind: str, call: Any) -> dict[str, Any]:
    inputs = call.input_tensors
    outputs = inputs if kind in ("all_reduce", "broadcast", "reduce") else call.output_tensors
    return {
        "inputs": [list(tensor.shape) for tensor in inputs],
        "outputs": [list(tensor.shape) for tensor in outputs],
        "dtype": next((str(tensor.dtype).removeprefix("torch.") for tensor in (*inputs, *outputs)), None),
        "bytes": max(sum(tensor.numel() * tensor.itemsize for tensor in side) for side in (inputs, outputs)),
    }
