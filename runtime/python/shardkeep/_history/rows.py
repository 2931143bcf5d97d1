"""Which rows an index means, and the rows that a rank has pushed but not committed."""

from dataclasses import dataclass
from typing import Any

import torch

from .._native import Error

_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16)


def select(index: Any, size: int, name: str) -> torch.Tensor:
    """A new int64 tensor of the rows that `index` means, all of them below `size`."""
    match [_numbers(part, name) for part in _parts(index)]:
        case [rows]:
            return _checked(rows, size, name)
        case [offsets, counts]:
            return _expand(offsets, counts, size, name)
        case [offsets, counts, rows]:
            return torch.cat([_expand(offsets, counts, size, name), _checked(rows, size, name)])
    raise Error(f"an index into {name!r} is rows, (offsets, counts) or (offsets, counts, rows)")


def _parts(index: Any) -> list[Any]:
    """Only runs may be nested, and only in front: flattening any other group would change its meaning."""
    if not _is_group(index):
        return [index]
    match index:
        case [[_, _] as runs, *rows] if _is_group(runs):
            index = [*runs, *rows]
    return [] if any(map(_is_group, index)) else list(index)


def _is_group(index: Any) -> bool:
    """A list of single numbers is rows."""
    if isinstance(index, list):
        return any(isinstance(item, tuple | list) or getattr(item, "ndim", 0) for item in index)
    return isinstance(index, tuple)


def _numbers(part: Any, name: str) -> torch.Tensor:
    wanted = f"an index into {name!r} is made of one-dimensional int64 or int32 tensors"
    try:
        tensor = torch.as_tensor(part, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"{wanted}: {error}") from None
    if tensor.layout != torch.strided:
        raise Error(f"{wanted}, which must be dense, not {tensor.layout}")
    if tensor.dim() != 1 or (len(tensor) and tensor.dtype not in _INDEX_DTYPES):
        raise Error(f"{wanted}, not {tensor.dtype} of shape {tuple(tensor.shape)}")
    return tensor.to(torch.int64, copy=True)


def _checked(rows: torch.Tensor, size: int, name: str) -> torch.Tensor:
    for row in map(int, torch.aminmax(rows) if len(rows) else ()):
        if not 0 <= row < size:
            raise Error(f"row {row} is out of range: {name!r} has rows 0 to {size - 1}")
    return rows


def _expand(offsets: torch.Tensor, counts: torch.Tensor, size: int, name: str) -> torch.Tensor:
    if len(offsets) != len(counts):
        raise Error(f"an index into {name!r} has {len(offsets)} offsets but {len(counts)} counts")
    for run in ((offsets < 0) | (counts < 0) | (offsets > size - counts)).nonzero()[:1]:
        raise Error(
            f"the run of {int(counts[run])} rows from {int(offsets[run])} is out of range: {name!r} has "
            f"rows 0 to {size - 1}"
        )
    shifts = torch.repeat_interleave(offsets - counts.cumsum(0) + counts, counts)
    return shifts + torch.arange(len(shifts), device="cpu")


@dataclass(frozen=True)
class Pushed:
    """Runs of sorted rows and their values, oldest first.

    Each is over twice as long as the next, so a pull searches few of them however many pushes there were.
    None is ever changed, so a pull that is under way can keep the ones that it began with.
    """

    runs: tuple[tuple[torch.Tensor, torch.Tensor], ...] = ()

    def plus(self, rows: torch.Tensor, values: torch.Tensor) -> "Pushed":
        if not len(rows):
            return self
        runs = list(self.runs)
        while runs and len(runs[-1][0]) <= 2 * len(rows):
            older_rows, older_values = runs.pop()
            rows, values = torch.cat([older_rows, rows]), torch.cat([older_values, values])
        rows, order = torch.sort(rows, stable=True)
        is_last = torch.ones_like(rows, dtype=torch.bool)
        is_last[:-1] = rows[:-1] != rows[1:]
        return Pushed((*runs, (rows[is_last], values.index_select(0, order[is_last]))))

    def overlay(self, rows: torch.Tensor, pulled: torch.Tensor) -> None:
        for known, values in self.runs:
            nearest = torch.searchsorted(known, rows).clamp_(max=len(known) - 1)
            hits = (known[nearest] == rows).nonzero().flatten()
            pulled[hits] = values[nearest[hits]]
