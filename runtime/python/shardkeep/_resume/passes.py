"""One call of `resumable`: its place in the data, and going back there."""

import itertools
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from .. import _torch
from . import rng
from .frames import ForLoop

T = TypeVar("T")


@dataclass(eq=False)
class Pass:
    stateful: dict[str, Any]
    own: list[torch.Generator]
    """The loader's generators."""
    called_at: int
    """How many items all passes had yielded by then."""
    mends: bool = False
    """Whether its caller finishes an iteration that a crash cut short after the step."""
    yielded_at: int = 0
    number: int = 0
    """Among the passes in one iteration of its parent, or among those that have no parent."""
    children: int = 0
    """The passes that have begun in its current iteration."""
    start: dict[str, Any] = field(default_factory=dict)
    """The random states from which its items follow."""
    items: int = 0
    """How many it has yielded, the current one included."""
    digest: int | None = None
    """Of its first item."""
    has_stepped: bool = False
    is_outer: bool = False
    """Whether a pass inside it has stepped."""
    loop: ForLoop | None = None

    def begin(self, loader: Any, number: int, lead_in: dict[str, Any] | None) -> None:
        self.number = number
        self.start = {
            "leadIn": lead_in,
            "hadWorkers": _has_workers(loader),
            "random": rng.capture(),
            "own": [generator.get_state() for generator in self.own],
            "named": {name: rng.state_of(g) for name, g in self._named_generators().items()},
        }

    def count(self, item: Any, yielded_at: int) -> None:
        self.digest = self.digest if self.items else _digest(item)
        self.items, self.children, self.yielded_at = self.items + 1, 0, yielded_at

    def place(self) -> dict[str, Any]:
        kept = {name: getattr(self, name) for name in ("number", "start", "items", "digest", "is_outer")}
        return {**kept, "own": [generator.get_state() for generator in self.own]}

    def skip(self, iterable: Iterable[T], place: dict[str, Any], count: int, checks: bool) -> Iterator[T]:
        """Begins again as the pass at `place` did, and returns what follows `count` items."""
        self.start, self.digest, self.items = place["start"], place.get("digest"), count
        self.has_stepped, self.is_outer = True, place.get("is_outer", False)
        if self.start.get("hadWorkers"):
            start_workers(iterable)
        rng.restore(self.start["random"])
        self.set_own(self.start["own"])
        for name, generator in self._named_generators().items():
            if name in self.start.get("named", ()):
                rng.set_state(generator, self.start["named"][name])
        items = iter(iterable)
        for at, item in enumerate(itertools.islice(items, count)):
            if at == 0 and checks and self.digest not in (None, _digest(item)):
                warnings.warn(
                    "this pass starts with another item than before the restart, so some data may be "
                    "repeated or left out; give resumable() the loader itself, and seed what it draws on",
                    stacklevel=1,
                )
        return items

    def set_own(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self.own, states, strict=False):
            generator.set_state(state)

    def _named_generators(self) -> dict[str, Any]:
        return {name: value for name, value in self.stateful.items() if rng.is_generator(value)}


def _has_workers(loader: Any) -> bool:
    """A loader with persistent workers draws a seed only when it starts them."""
    return bool(getattr(loader, "persistent_workers", False) and _torch.has_started_workers(loader))


def start_workers(loader: Any) -> None:
    if getattr(loader, "persistent_workers", False) and not _has_workers(loader):
        iter(loader)


def _digest(item: Any) -> int:
    return zlib.crc32(repr(list(itertools.islice(_samples(item), 64))).encode())


def _samples(item: Any) -> Iterator[Any]:
    """The first numbers of each part of it."""
    if isinstance(item, torch.Tensor) and item.is_nested:
        item = item.unbind()
    if isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _samples(part)
    elif type(item) is torch.Tensor:
        if item.layout == torch.strided and not (item.is_meta or item.is_quantized):
            yield item.flatten()[:256].tolist()
    elif isinstance(item, str | bytes | int | float):
        yield item
    elif type(item).__module__ == "numpy" and hasattr(item, "flat") and not item.dtype.hasobject:
        yield item.flat[:256].tolist()
