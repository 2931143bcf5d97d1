"""Records a container of many items in runs, so that a step pays only for the runs that it has changed."""

import array
import operator
from dataclasses import dataclass
from typing import Any

from . import kinds, samples, serialize
from .kinds import Kind
from .nodes import same
from .serialize import Encoded, Tag

_RUN_ITEMS = 1024


@dataclass
class _Run:
    items: list[Any]
    is_flat: bool
    """Whether none of the items can change."""
    summary: int | None = None
    encoded: Encoded | None = None

    @classmethod
    def of(cls, items: list[Any]) -> "_Run":
        return cls(items, {*map(type, items)} <= serialize.IMMUTABLE)

    def has_changed_inside(self) -> bool:
        before, self.summary = self.summary, hash(samples.summary(self.items, reads=False))
        return before not in (None, self.summary)

    def encode(self) -> Encoded:
        if self.encoded is None:
            self.encoded = serialize.encode(self.items, _inline)
            _ = self.is_flat or self.has_changed_inside()
        return self.encoded


def _inline(value: Any) -> Tag:
    """An item of a long container is kept as a copy, and loses its identity."""
    kind = kinds.kind_of(value)
    if kind is Kind.SHARDED:
        return Tag("sharded", value._stored.id)
    if kind is Kind.OBJECT and kinds.is_plain_class(type(value)):
        return Tag("object", [serialize.label_of(type(value)), kinds.attributes(value)])
    return kinds.unknown(value)


class Long:
    """What a container held at the last snapshot."""

    def __init__(self, container: Any) -> None:
        self.first = self.items = kinds.items_of(container)
        self.runs = self._cut(self.items, [])
        self._turn = 0
        self._changes_inside = False

    def _cut(self, items: list[Any], known: list[_Run]) -> list[_Run]:
        runs = []
        for number, start in enumerate(range(0, len(items), _RUN_ITEMS)):
            part = items[start : start + _RUN_ITEMS]
            is_known = number < len(known) and same(part, known[number].items)
            runs.append(known[number] if is_known else _Run.of(part))
        return runs

    def update(self, container: Any) -> bool:
        """Says whether anything has changed."""
        items = container if type(container) is list else kinds.items_of(container)
        has_changed = not same(items, self.items)
        if has_changed:
            self.items = list(items)
            self.runs = self._cut(self.items, self.runs)
        # Looking into every item of a data set would take longer than a step. So the last run and one
        # other are looked into, until one is found to have changed.
        deep = [run for run in self.runs if not run.is_flat]
        if deep and not self._changes_inside:
            self._turn += 1
            chosen = {id(run): run for run in (deep[-1], deep[self._turn % len(deep)])}
            changed = [run for run in chosen.values() if run.has_changed_inside()]
            self._changes_inside = bool(changed)
            for run in deep if changed else ():
                run.encoded, has_changed = None, True
        else:
            for run in deep:
                if run.has_changed_inside():
                    run.encoded, has_changed = None, True
        return has_changed

    def order(self) -> Encoded | None:
        """Where each item was at first, if they have only been shuffled."""
        if self._changes_inside or len(self.items) != len(self.first) or not self.first:
            return None
        if not any(map(operator.is_, self.first, [self.items[-1]] * len(self.first))):
            return None
        places = {id(item): place for place, item in enumerate(self.first)}
        if not all(id(item) in places for item in self.items):
            return None
        return serialize.encode(array.array("q", [places[id(item)] for item in self.items]).tobytes())

    def encode(self, most_bytes: int) -> list[Encoded] | None:
        encoded = []
        for run in self.runs:
            encoded.append(run.encode())
            if (most_bytes := most_bytes - len(encoded[-1])) < 0:
                return None
        return encoded

    def digest(self) -> int:
        return samples.digest([len(self.items), self.items[:: len(self.items) // 32 + 1]])
