"""The memory that the sidecar shares, as tensors, and the values that pass through its window."""

import functools
from collections.abc import Iterable, Iterator

import torch

from .._native import WINDOW
from .._session import session
from . import addresses, bits, device
from .job import say
from .stored import DTYPE_NAMES, WORD_BYTES, Stored
from .watchdog import started

Moment = tuple[int, int]
"""An optimizer's number, and which of its moments."""


def as_kept(layout: torch.Tensor) -> torch.Tensor:
    """The layout under which the sidecars keep a tensor that has this one."""
    if layout.dtype in DTYPE_NAMES:
        return layout
    return torch.empty(-(-layout.nbytes // WORD_BYTES), dtype=torch.float32, device="meta")


def read(stored: Stored, dtype: torch.dtype, moment: Moment | None = None) -> tuple[torch.Tensor, int]:
    """A whole copy of the master weights or of a moment, and how often that moment has been updated.

    One rank may call it alone. A moment that has never been updated has no value.
    """
    stored.check_readable()
    if session.before_read:
        session.before_read()
    session.has_read_weights = True
    kept = as_kept(stored.layout)
    value = torch.empty_like(kept, dtype=kept.dtype if stored.is_raw else dtype, device="cpu")
    steps = 0
    for start, piece, window in _pieces(_in_memory_order(value), torch.float32):
        steps = session.client.read((stored.id, moment, start, start + len(piece)))
        bits.narrow(window, piece)
    if stored.is_raw:
        raw = torch.empty_like(stored.layout, device="cpu")
        _in_memory_order(raw).view(torch.uint8).copy_(value.view(torch.uint8)[: raw.nbytes])
        value = raw.to(dtype)
    return value, steps


def exact_dtype(stored: Stored) -> torch.dtype:
    """The type that holds all that the sidecars have of it. One rank may call it alone."""
    if stored.is_trained or stored.is_raw or stored.layout.dtype == torch.float32:
        return torch.float32 if stored.is_trained else stored.layout.dtype
    registration = stored.lifetime.registration
    if stored.chunk not in registration.masters and stored.is_restored and not registration.is_lost:
        with session.window_lock:
            registration.masters[stored.chunk] = session.client.read((stored.id, None, 0, 1)) > 0
    return torch.float32 if registration.masters.get(stored.chunk) else stored.layout.dtype


def widen(tensors: Iterable[Stored]) -> None:
    """Gives fp32 masters to those that began frozen. Every rank of the slice must call it."""
    narrow = [s for s in tensors if not s.is_raw and s.layout.dtype != torch.float32 and not is_replayed(s)]
    if narrow:
        session.client.widen([stored.id for stored in narrow], started())
    for stored in narrow:
        stored.lifetime.registration.masters[stored.chunk] = True


def lerp(pairs: list[tuple[Stored, Stored]], weight: float) -> None:
    """Moves the first of each pair towards the second, in fp32. Every rank of the slice must call it."""
    pairs = [(target, source) for target, source in pairs if begin_write(target)]
    for target, source in pairs:
        source.check_readable()
        target.lifetime.registration.masters[target.chunk] = True
    session.has_read_weights = True
    with addresses.changing(target for target, _ in pairs), session.window_lock:
        session.client.lerp([(target.id, source.id) for target, source in pairs], weight, started())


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
    flat = _as_stored(stored, value)
    with addresses.changing([] if moment else [stored]):
        for start, piece, window in _pieces(flat, torch.float32):
            if session.identity.data_rank == 0:
                bits.widen(piece, window)
            session.client.write((stored.id, moment, start, start + len(piece)), steps, started())


def is_replayed(stored: Stored) -> bool:
    """Whether the job has the result of a write to it already, or a later one."""
    return stored.lifetime.registration.is_lost or (stored.is_restored and session.is_replaying)


def begin_write(stored: Stored) -> bool:
    """Notes a write of weights or optimizer state, unless it is replayed."""
    if is_replayed(stored):
        _explain_replay()
        return False
    registration = stored.lifetime.registration
    registration.has_changed |= session.client.clock()[0] != registration.step
    session.has_written = True
    return True


def _as_stored(stored: Stored, value: torch.Tensor) -> torch.Tensor:
    value = value.detach()
    if (value.shape, value.stride()) != (stored.layout.shape, stored.layout.stride()):
        value = torch.empty_like(stored.layout, dtype=value.dtype, device=value.device).copy_(value)
    if not stored.is_raw:
        return _in_memory_order(value)
    words = torch.zeros_like(as_kept(stored.layout), device="cpu")
    raw = _in_memory_order(value.to(stored.layout.dtype)).view(torch.uint8)
    words.view(torch.uint8)[: len(raw)] = raw
    return words


def draft_weights(stored: Stored, value: torch.Tensor) -> None:
    """Sends the weights that this rank has computed for the step that has begun."""
    for start, piece, window in _pieces(_as_stored(stored, value), torch.float32):
        window.copy_(piece)
        session.client.draft_weights(stored.id, start, start + len(piece))


def draft_state(stored: Stored, optimizer: int, segments: dict[int, torch.Tensor], size: int) -> None:
    """Sends a custom optimizer's state: `size` bytes, which are zero but for `segments`, each at its key."""
    window = device.mapped_slab(WINDOW, torch.uint8)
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
    session.has_read_weights = True
    window = device.mapped_slab(WINDOW, torch.uint8)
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
    window = device.mapped_slab(WINDOW, dtype)
    with session.window_lock:
        for start in range(0, len(flat), len(window)):
            piece = flat[start : start + len(window)]
            yield start, piece, window[: len(piece)]
