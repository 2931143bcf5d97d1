"""Keeps chunks in their blocks for as long as any tensor points there.

The storage of a tensor that may be kept refers to a lease, and the chunks are unpinned only after the lease
has been collected. So a tensor that is kept by mistake costs memory, and never reads another chunk.
"""

import collections
import functools
import os
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _torch
from .._session import session
from .device import HOST, device, is_capturing, stream, tensor_on
from .fences import fenced_stream
from .stored import Stored


class Lease:
    """Some chunks, pinned for the kernels of one stream."""

    def __init__(self, chunks: list[int], stream: int) -> None:
        self.stream, self._ended = stream, session[_Leases].ended
        self.blocks: dict[int, tuple[int, int]] = {}
        """The slab of each chunk, and its first byte there."""
        self.blocks.update(zip(chunks, session.client.borrow(chunks, stream), strict=True))

    def storage(self, stored: Stored) -> torch.UntypedStorage:
        """Of the parameter alone, so that offsets are what they would be without `shard`."""
        storage = _storage(stored, self.blocks[stored.chunk])
        vars(storage)["lease"] = self
        return storage

    def tensor(self, stored: Stored, layout: torch.Tensor) -> torch.Tensor:
        """The view `layout` of a parameter. Nothing is copied."""
        return tensor_on(self.storage(stored), layout)

    def operand(self, stored: Stored, layout: torch.Tensor) -> torch.Tensor:
        """The same, but quicker, for an operator that keeps nothing of it. It does not refer to the lease."""
        return place(stored, layout, self.blocks[stored.chunk], "weights")

    def __del__(self) -> None:
        # The collector may run inside a call to the sidecar.
        if self.blocks:
            self._ended.append((list(self.blocks), self.stream))


@dataclass
class _Leases:
    latest: Lease | None = None
    """The sidecar would not evict its chunks anyway, and the next operator may need them."""
    has_gpu: bool = field(default_factory=lambda: session.identity.gpu is not None)
    ended: collections.deque[tuple[list[int], int]] = field(default_factory=collections.deque)


@functools.cache
def _slab(slab: int) -> tuple[int, torch.device]:
    start, _, is_on_gpu = session.client.map(slab)
    return start, device() if is_on_gpu else HOST


def _storage(stored: Stored, block: tuple[int, int]) -> torch.UntypedStorage:
    start, where = _slab(block[0])
    return _torch.storage_at(start + block[1] + stored.first_byte, where, stored.layout.nbytes)


def place(stored: Stored, layout: torch.Tensor, block: tuple[int, int], use: str) -> torch.Tensor:
    """The view `layout` of a parameter in a block or a gradient buffer. The last for each `use` is kept."""
    known = vars(layout)
    last: tuple[Any, torch.Tensor] | None = known.get(use)
    if last is None or last[0] != block:
        with torch.inference_mode(False):
            last = known[use] = block, tensor_on(_storage(stored, block), layout)
    return last[1]


def take(tensors: list[Stored]) -> Lease:
    """A lease on their chunks, for the current stream."""
    leases, session.has_read_weights = session[_Leases], True
    lease = leases.latest
    # The client refuses a stream that is being captured.
    is_usable = lease is not None and (
        not leases.has_gpu or (lease.stream == stream() and not is_capturing())
    )
    for stored in tensors:
        stored.check_readable()
        is_usable = is_usable and lease is not None and stored.chunk in lease.blocks
    if lease is None or not is_usable:
        del lease
        if not is_capturing():
            end()
        lease = leases.latest = Lease(list({stored.chunk: None for stored in tensors}), stream())
    return lease


def is_on_block(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and value.layout == torch.strided
    return is_plain and "lease" in vars(value.untyped_storage())


def end() -> None:
    """Unpins the chunks to which no tensor points. It must be called before weights change."""
    leases = session[_Leases]
    leases.latest = None
    while leases.ended:
        try:
            chunks, used = leases.ended.popleft()
        except IndexError:  # Another thread was quicker.
            break
        session.client.release(chunks, fenced_stream(used))


# A fork has no pins of its own.
os.register_at_fork(after_in_child=lambda: session.forget(_Leases))
