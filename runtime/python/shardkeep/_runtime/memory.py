"""The memory that the sidecar shares, as tensors, and the values that pass through its window."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .._native import WINDOW
from .._session import session
from . import bits, device
from .job import say
from .lifetime import Lifetime, refuse_lost
from .watchdog import started

Address = tuple[int, int]
"""A slab, and a byte within it."""

Moment = tuple[int, int]
"""An optimizer's number, and which of its moments."""


@dataclass(eq=False, slots=True)
class Stored:
    """A parameter as the sidecar knows it."""

    id: int
    shard_call: int
    """Which call of `shard` it came with."""
    name: str
    chunk: int
    offset: int
    """Its first element within the chunk."""
    layout: torch.Tensor
    """A meta tensor with its shape, strides and working type."""
    is_trained: bool
    """Whether it was trainable when it was sharded, or has had a gradient since."""
    is_restored: bool
    """Whether the sidecars had its value already, from before a restart."""
    is_narrowed: bool
    """Whether the job's precision has changed its type."""
    lifetime: Lifetime
    rounded_at: int | None = None
    """The step at which an edit was last rounded, for lack of a master."""

    def check_readable(self) -> None:
        if self.lifetime.registration.is_lost:
            refuse_lost(self.name)


slab_tensor = functools.cache(device.slab_tensor)


def place(stored: Stored, layout: torch.Tensor, chunk_address: Address) -> torch.Tensor:
    """The view `layout` of a parameter, in a block or gradient buffer of its chunk. Nothing is copied."""
    slab, byte = chunk_address
    start = (byte + stored.offset * stored.layout.itemsize) // layout.itemsize
    return slab_tensor(slab, layout.dtype).as_strided(
        layout.shape, layout.stride(), start + layout.storage_offset()
    )


def read(stored: Stored, dtype: torch.dtype, moment: Moment | None = None) -> tuple[torch.Tensor, int]:
    """A whole copy of the master weights or of a moment, and how often that moment has been updated.

    One rank may call it alone. A moment that has never been updated has no value.
    """
    stored.check_readable()
    if session.before_read:
        session.before_read()
    session.has_read_weights = True
    value = torch.empty_like(stored.layout, dtype=dtype, device="cpu")
    steps = 0
    for start, piece, window in _pieces(_in_memory_order(value), torch.float32):
        steps = session.client.read((stored.id, moment, start, start + len(piece)))
        bits.narrow(window, piece)
    return value, steps


def read_gradient(stored: Stored) -> torch.Tensor | None:
    """The sum of the ranks' gradients in fp32, unless it has changed since it was inspected."""
    value = torch.empty_like(stored.layout, dtype=torch.float32, device="cpu")
    is_whole = True
    for start, piece, window in _pieces(_in_memory_order(value), torch.float32):
        is_whole &= session.client.read_gradient(stored.id, start, start + len(piece))
        piece.copy_(window)
    return value if is_whole else None


def write(stored: Stored, value: torch.Tensor, moment: Moment | None = None, steps: int = 0) -> None:
    """Stores the first rank's `value` as the weights or a moment. Every rank of the slice must call it."""
    if not begin_write(stored):
        return
    for start, piece, window in _pieces(_as_stored(stored, value), torch.float32):
        if session.identity.data_rank == 0:
            bits.widen(piece, window)
        session.client.write((stored.id, moment, start, start + len(piece)), steps, started())


def begin_write(stored: Stored) -> bool:
    """Notes a write of weights or optimizer state, unless the job has its result or a later one already."""
    registration = stored.lifetime.registration
    if registration.is_lost or (stored.is_restored and session.is_replaying):
        _explain_replay()
        return False
    registration.has_changed |= session.client.clock()[0] != registration.step
    session.has_written = True
    return True


def _as_stored(stored: Stored, value: torch.Tensor) -> torch.Tensor:
    value = value.detach()
    if (value.shape, value.stride()) != (stored.layout.shape, stored.layout.stride()):
        value = torch.empty_like(stored.layout, dtype=value.dtype, device=value.device).copy_(value)
    return _in_memory_order(value)


def draft_weights(stored: Stored, value: torch.Tensor) -> None:
    """Sends the weights that this rank has computed for the step that has begun."""
    for start, piece, window in _pieces(_as_stored(stored, value), torch.float32):
        window.copy_(piece)
        session.client.draft_weights(stored.id, start, start + len(piece))


def draft_state(stored: Stored, optimizer: int, segments: dict[int, torch.Tensor], size: int) -> None:
    """Sends a custom optimizer's state: `size` bytes, which are zero but for `segments`, each at its key."""
    window = slab_tensor(WINDOW, torch.uint8)
    with session.window_lock:
        for start in range(0, max(size, 1), len(window)):
            filled, end = 0, min(start + len(window), size)
            for at, segment in segments.items():
                if len(piece := segment[max(start - at, 0) : max(end - at, 0)]):
                    first = max(at - start, 0)
                    window[filled:first].zero_()
                    window[first : (filled := first + len(piece))].copy_(piece)
            window[filled : end - start].zero_()
            session.client.draft_state(optimizer, stored.id, start, size)


def state_bytes(stored: Stored, optimizer: int) -> int:
    # A read past the end moves nothing.
    return session.client.read_state(optimizer, stored.id, 1 << 62)


def read_state(stored: Stored, optimizer: int) -> torch.Tensor:
    """The bytes of a custom optimizer's state. One rank may call it alone."""
    stored.check_readable()
    window = slab_tensor(WINDOW, torch.uint8)
    with session.window_lock:
        data = torch.empty(
            session.client.read_state(optimizer, stored.id, 0), dtype=torch.uint8, device="cpu"
        )
        for start in range(0, len(data), len(window)):
            if start:
                session.client.read_state(optimizer, stored.id, start)
            data[start : start + len(window)].copy_(window[: len(data) - start])
    return data


@functools.cache
def _explain_replay() -> None:
    say("the script loads weights or optimizer state again; the job keeps the newer ones that it has")


def share(tensor: torch.Tensor) -> None:
    """Gives `tensor` the first rank's value. Every rank of the slice must call it."""
    is_source = session.identity.data_rank == 0
    tensor = tensor.detach()
    value = tensor.clone(memory_format=torch.contiguous_format)
    for _, piece, window in _pieces(_in_memory_order(value).view(torch.uint8), torch.uint8):
        if is_source:
            window.copy_(piece)
        session.client.share(len(piece), started())
        piece.copy_(window)
    # An expanded buffer cannot be written to, and is almost always equal already.
    if not is_source and not torch.equal(tensor, value):
        tensor.copy_(value)


def share_text(text: str) -> str:
    """The first rank's `text`. Every rank of the slice must call it."""
    return share_bytes(text.encode()).decode()


def share_bytes(data: bytes) -> bytes:
    size = torch.tensor([len(data)], device="cpu")
    share(size)
    message = bytearray(data[: int(size)].ljust(int(size)))
    if message:
        share(torch.frombuffer(message, dtype=torch.uint8))
    return bytes(message)


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


def _pieces(flat: torch.Tensor, dtype: torch.dtype) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Each piece of `flat` that fits the window, with its start and as much of the window."""
    window = slab_tensor(WINDOW, dtype)
    with session.window_lock:
        for start in range(0, len(flat), len(window)):
            piece = flat[start : start + len(window)]
            yield start, piece, window[: len(piece)]
