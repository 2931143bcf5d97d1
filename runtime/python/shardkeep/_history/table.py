"""`History`, and the pushes that wait for the next commit."""

import contextlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .._native import Error
from .._runtime import watchdog
from .._session import session
from . import transfers
from .rows import Pushed, select
from .transfers import Pull, Table

_MAX_TABLE_BYTES = 2**60
_QUANTIZED = (torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4)


@dataclass
class _Shared:
    """What all handles of one name have in common."""

    description: str
    table: Table
    pushed: Pushed = field(default_factory=Pushed)


class _Tables(dict[str, _Shared]):
    """By name."""


class History:
    """A table of `rows` by `dim`, zero at first, that the sidecars keep. Every rank must create it.

    An index is a tensor of rows, `(offsets, counts)` for runs of rows, or `(offsets, counts, rows)`.
    """

    def __init__(self, name: str, rows: int, dim: int, dtype: torch.dtype = torch.float32) -> None:
        if not (isinstance(name, str) and 0 < len(name) <= 256 and isinstance(dtype, torch.dtype)):
            raise Error(
                f"a History needs a name of 1 to 256 characters and a torch.dtype, not {name!r}, {dtype!r}"
            )
        self.name, self.rows, self.dim, self.dtype = name, _size("rows", rows), _size("dim", dim), dtype
        description = repr(self)
        if self.rows * self.dim * dtype.itemsize > _MAX_TABLE_BYTES:
            raise Error(f"{description} is too large for any machine")
        if dtype in _QUANTIZED:
            raise Error(f"{description} would lose the scale of its values; keep their int_repr() instead")
        if name not in session[_Tables]:
            watchdog.watch()
            session[_Tables][name] = _Shared(
                description, Table.create(name, description, self.rows, self.dim, dtype)
            )
        self._shared = session[_Tables][name]
        if self._shared.description != description:
            raise Error(f"{self._shared.description} exists already; give {description} another name")

    def __repr__(self) -> str:
        return f"History({self.name!r}, {self.rows}, {self.dim}, {self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as of a model that holds the table, is another handle to it."""
        return History, (self.name, self.rows, self.dim, self.dtype)

    def push(self, values: torch.Tensor, index: Any) -> None:
        """Sets rows. This rank sees them at once; the others after the next optimizer step or `flush()`."""
        rows = select(index, self.rows, self.name)
        shape = (len(rows), self.dim)
        if not isinstance(values, torch.Tensor) or values.layout != torch.strided or values.is_meta:
            raise Error(f"{self!r} takes a dense tensor of values, and then their index")
        if (values.shape, values.dtype) != (shape, self.dtype):
            raise Error(
                f"{self!r} takes {self.dtype} values of shape {shape} for this index, not {values.dtype} of "
                f"shape {tuple(values.shape)}"
            )
        with transfers.exclusive():
            self._shared.pushed = self._shared.pushed.plus(rows, transfers.to_host(values.detach()))

    def pull(self, index: Any) -> torch.Tensor:
        """A new tensor of the rows of `index`."""
        return self.pull_async(index).wait()

    def pull_async(self, index: Any) -> Pull:
        """Starts a pull. `wait()` gives the rows as they were at this call."""
        selected = select(index, self.rows, self.name)
        session.has_read_weights = True
        with transfers.exclusive():
            return Pull(self._shared.table, selected, self._shared.pushed)

    def flush(self) -> None:
        """Commits this table's pushes without an optimizer step. Every rank must call it."""
        # While the script catches up after a restart, the table has newer rows already.
        if session.is_replaying:
            return
        session.has_written = True
        with _committing([self._shared]):
            session.client.flush_table(self._shared.table.id, watchdog.started())


def _size(name: str, value: Any) -> int:
    with contextlib.suppress(TypeError):
        if operator.index(value) > 0:
            return operator.index(value)
    raise Error(f"a History's {name} must be a whole number above zero, not {value!r}")


def pushes() -> dict[str, Any]:
    """Those that wait for the next step."""
    return {name: shared.pushed.runs for name, shared in session[_Tables].items() if shared.pushed.runs}


def replace_pushes(runs: dict[str, Any]) -> None:
    for name, shared in session[_Tables].items():
        shared.pushed = Pushed(runs.get(name, ()))


def committing() -> contextlib.AbstractContextManager[None]:
    """Has the step that is made inside commit the pushes to every table."""
    return _committing(list(session[_Tables].values())) if session[_Tables] else contextlib.nullcontext()


@contextlib.contextmanager
def _committing(tables: list[_Shared]) -> Iterator[None]:
    with transfers.exclusive():
        transfers.finish_pulls()
        transfers.stage([(shared.table, *run) for shared in tables for run in shared.pushed.runs])
        yield
        for shared in tables:
            shared.pushed = Pushed()
