"""Moves History rows through shared memory: pulls through the IO pool's slots, and pushes at a commit."""

import contextlib
import mmap
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .._native import PUSHES, SLOTS, Error
from .._runtime import device
from .._runtime.watchdog import started
from .._session import session
from .rows import Pushed

_ALIGN_BYTES = 64
_INDEX_BYTES = torch.int64.itemsize

# From this size on, malloc maps fresh pages each time, and their faults would cost more than the pull.
_FRESH_PAGES_BYTES = 32 << 20

# Rows move as a type of the same width, since PyTorch cannot index every type, such as uint16.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


@dataclass(frozen=True)
class Table:
    """A table as the sidecar knows it."""

    dim: int
    dtype: torch.dtype
    row_bytes: int
    id: int
    rows_per_member: int
    slot_bytes: int

    @classmethod
    def create(cls, name: str, description: str, rows: int, dim: int, dtype: torch.dtype) -> "Table":
        row_bytes = _round_up(dim * dtype.itemsize, 2)
        # The sidecar would fail the job. It tells the size of a slot only with the first table.
        if session[_Queue].slot_bytes and row_bytes > session[_Queue].slot_bytes - _ALIGN_BYTES:
            raise Error(
                f"a row of {description} takes {row_bytes} bytes, but a transfer holds "
                f"{session[_Queue].slot_bytes - _ALIGN_BYTES}; raise ioPool.bufferSize"
            )
        id, rows_per_member, slots, slot_bytes = session.client.create_table(
            name, description, rows, row_bytes, started()
        )
        if not session[_Queue].slot_bytes:
            session[_Queue].slot_bytes = slot_bytes
            session[_Queue].free.extend(range(0, slots * slot_bytes, slot_bytes))
        return cls(dim, dtype, row_bytes, id, rows_per_member, slot_bytes)

    def pieces(self, rows: int) -> list[slice]:
        """Cuts so many rows into batches that fit a slot."""
        most = max(1, (self.slot_bytes - _ALIGN_BYTES) // (self.row_bytes + _INDEX_BYTES))
        return [slice(start, min(start + most, rows)) for start in range(0, rows, most)]

    def batch_bytes(self, rows: int) -> int:
        return _round_up(rows * _INDEX_BYTES) + _round_up(rows * self.row_bytes)

    def count(self, rows: torch.Tensor) -> list[int]:
        """How many of them each member keeps."""
        first, last = (int(row) // self.rows_per_member for row in torch.aminmax(rows))
        return (
            [0] * first + [len(rows)] if first == last else (rows // self.rows_per_member).bincount().tolist()
        )

    def lay_out(self, memory: torch.Tensor, rows: torch.Tensor, counts: list[int]) -> torch.Tensor:
        """Writes the numbers of `rows`, sorted by member, and returns the place for their values."""
        index = memory[: len(rows) * _INDEX_BYTES].view(torch.int64)
        for member, (target, source) in enumerate(zip(index.split(counts), rows.split(counts), strict=True)):
            torch.sub(source, member * self.rows_per_member, out=target)
        values = memory[_round_up(index.nbytes) :][: len(rows) * self.row_bytes]
        return values.view(_BITS[self.dtype.itemsize]).view(len(rows), -1)[:, : self.dim]


class Pull:
    """Rows that are on their way."""

    def __init__(self, table: Table, rows: torch.Tensor, pushed: Pushed) -> None:
        self._values = _empty(len(rows), table)
        bits = as_bits(self._values)
        self._pieces = [_Piece(table, rows[at], bits[at], pushed) for at in table.pieces(len(rows))]
        session[_Queue].add(self._pieces)

    def wait(self) -> torch.Tensor:
        """The rows, in a tensor of their own."""
        with exclusive():
            for piece in self._pieces:
                while not (piece.is_done or piece.error):
                    session[_Queue].finish_oldest()
                if piece.error:
                    raise Error(f"cannot pull these rows: {piece.error}") from piece.error
            self._pieces, self._values = [], self._values.to(device.device(), non_blocking=True)
        return self._values


@dataclass(eq=False)
class _Piece:
    """As much of a pull as fits one slot."""

    table: Table
    rows: torch.Tensor
    target: torch.Tensor
    pushed: Pushed
    is_done: bool = False
    error: Exception | None = None

    def start(self, offset: int) -> None:
        counts, rows = self.table.count(self.rows), self.rows
        self.order = None
        if counts[-1] < len(rows):
            self.order = (rows // self.table.rows_per_member).to(torch.int16).argsort(stable=True)
            rows = rows[self.order]
        self.values = self.table.lay_out(device.mapped_slab(SLOTS, torch.uint8)[offset:], rows, counts)
        session.client.pull((self.table.id, offset, counts))

    def finish(self) -> None:
        if self.order is None:
            self.target.copy_(self.values)
        else:
            places = torch.empty_like(self.order)
            places[self.order] = torch.arange(len(places), device="cpu")
            torch.index_select(self.values, 0, places, out=self.target)
        self.pushed.overlay(self.rows, self.target)
        self.is_done = True


class _Queue:
    """Pieces finish in order. While all slots are taken they wait, and freeing one starts the next.

    A piece that fails leaves too, and keeps the error for its own pull.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.slot_bytes = 0
        self.free: list[int] = []
        self.waiting: deque[_Piece] = deque()
        self.running: deque[tuple[int, _Piece]] = deque()

    def add(self, pieces: list[_Piece]) -> None:
        self.waiting.extend(pieces)
        while self.free and self.waiting:
            try:
                self.waiting[0].start(self.free[-1])
            except Exception as error:
                self.waiting.popleft().error = error
            else:
                self.running.append((self.free.pop(), self.waiting.popleft()))

    def finish_oldest(self) -> None:
        offset, piece = self.running[0]
        # If the wait is cut short, the sidecar may still write to the slot, so the piece keeps it.
        session.client.await_pull(offset)
        try:
            piece.finish()
        except Exception as error:
            piece.error = error
        self.free.append(self.running.popleft()[0])
        self.add([])


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """One thread at a time. Tensors made inside are ordinary ones, since they outlive the caller's mode."""
    with (
        session[_Queue].lock,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


def as_bits(values: torch.Tensor) -> torch.Tensor:
    return values.resolve_conj().resolve_neg().view(_BITS[values.itemsize])


def to_host(values: torch.Tensor) -> torch.Tensor:
    """Their bits. A GPU copies straight into page-locked memory, and into any other only through a buffer."""
    bits = as_bits(values)
    if not bits.is_cuda:
        return bits.cpu()
    return torch.empty(bits.shape, dtype=bits.dtype, device="cpu", pin_memory=True).copy_(bits)


def finish_pulls() -> None:
    """A commit must not reach a pull that was asked for before it."""
    while session[_Queue].running:
        session[_Queue].finish_oldest()


def stage(runs: list[tuple[Table, torch.Tensor, torch.Tensor]]) -> None:
    """Hands over sorted rows and their values, for the next step or flush to commit in this order."""
    pieces = [(table, rows[at], values[at]) for table, rows, values in runs for at in table.pieces(len(rows))]
    if not pieces:
        return
    batches, end = [], 0
    for table, rows, _ in pieces:
        batches.append((table.id, end, table.count(rows)))
        end += table.batch_bytes(len(rows))
    session.client.stage(batches)
    memory = device.slab_tensor(PUSHES, torch.uint8)
    for (table, rows, values), (_, offset, counts) in zip(pieces, batches, strict=True):
        table.lay_out(memory[offset:], rows, counts).copy_(values)


def _empty(rows: int, table: Table) -> torch.Tensor:
    size = rows * table.dim * table.dtype.itemsize
    # PyTorch keeps page-locked memory until the GPU has read it, so the host need not wait for that.
    is_for_gpu = device.device() != device.HOST
    if is_for_gpu or size < _FRESH_PAGES_BYTES:
        return torch.empty(rows, table.dim, dtype=table.dtype, device="cpu", pin_memory=is_for_gpu)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=table.dtype).view(rows, table.dim)


def _round_up(size: int, multiple: int = _ALIGN_BYTES) -> int:
    return size + -size % multiple
