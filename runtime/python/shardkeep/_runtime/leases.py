"""Keeps chunks in their blocks for as long as any tensor points there.

The storage of a tensor that may be kept refers to a lease, and the chunks are unpinned only after the lease
has been collected. So a tensor that is kept by mistake costs memory, and never reads another chunk.
"""

import collections
import os
from dataclasses import dataclass, field
from typing import Any

import torch

from .._session import session
from .device import is_capturing, stream, tensor_on
from .fences import fenced_stream
from .regions import Block, Region, storage_on
from .stored import Stored


class Lease:
    """Some chunks, pinned for the kernels of one stream."""

    def __init__(self, chunks: list[int], stream: int) -> None:
        self.stream, self._ended = stream, session[_Leases].ended
        self.blocks: dict[int, Block] = {}
        self.blocks.update(zip(chunks, session.client.borrow(chunks, stream), strict=True))

    def storage(self, stored: Stored) -> torch.UntypedStorage:
        """It keeps the lease alive."""
        storage = storage_on(stored, self.blocks[stored.chunk])
        vars(storage)["lease"] = self
        return storage

    def tensor(self, region: Region) -> torch.Tensor:
        """Nothing is copied."""
        return tensor_on(self.storage(region.stored), region.layout)

    def operand(self, region: Region) -> torch.Tensor:
        """The same, but quicker, for an operator that keeps nothing of it. It does not refer to the lease."""
        return region.on(self.blocks[region.chunk])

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


def latest() -> Lease | None:
    """The last one that was taken, if the current stream may go on reading its chunks."""
    leases, session.has_read_weights = session[_Leases], True
    lease = leases.latest
    # The client refuses a stream that is being captured.
    if leases.has_gpu and lease is not None and (lease.stream != stream() or is_capturing()):
        return None
    return lease


def take(tensors: list[Stored]) -> Lease:
    """A lease on their chunks, for the current stream."""
    lease = latest()
    for stored in tensors:
        stored.check_readable()
        if lease is not None and stored.chunk not in lease.blocks:
            lease = None
    if lease is None:
        if not is_capturing():
            end()
        lease = session[_Leases].latest = Lease(list({stored.chunk: None for stored in tensors}), stream())
    if session.on_use:
        session.on_use(tensors)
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
