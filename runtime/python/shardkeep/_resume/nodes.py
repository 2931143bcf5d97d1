"""The record of one object's state, and what this process knows of each object that it has seen."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import script
from .kinds import Kind, unknown
from .serialize import Encoded, Tag, decode, encode


@dataclass(eq=False)
class Node:
    """One object at one moment. Its body has plain values, and a `Tag` with the name of each other object."""

    kind: Kind
    label: str
    """Its class."""
    body: Any = None
    traits: dict[str, Any] = field(default_factory=dict)
    removed: list[Any] | None = None
    """If there is a list, the body has only the keys that differ from those before the loop."""
    encoded: Encoded | None = None

    def encode(self, base: "Node | None") -> Encoded:
        """`base` is the same object before the loop."""
        if self.encoded is None:
            body, removed = self.body, None
            if base and type(body) is dict and type(base.body) is dict:
                changed = {k: v for k, v in body.items() if k not in base.body or not same(v, base.body[k])}
                gone = [key for key in base.body if key not in body]
                if self.kind is not Kind.DICT or list(body) == list(_patched(base.body, changed, gone)):
                    body, removed = changed, gone
            self.encoded = encode([self.kind.value, self.label, body, self.traits, removed], unknown)
        return self.encoded

    @classmethod
    def decode(cls, encoded: Encoded, base: "Node | None") -> "Node":
        kind, label, body, traits, removed = decode(encoded)
        if removed is not None and base and type(base.body) is dict:
            body, removed = _patched(base.body, body, removed), None
        return cls(Kind(kind), label, body, traits, removed, encoded)


def _patched(base: dict[Any, Any], changed: dict[Any, Any], removed: list[Any]) -> dict[Any, Any]:
    body = base | changed
    for key in removed:
        body.pop(key, None)
    return body


def same(one: Any, other: Any) -> bool:
    try:
        return one is other or bool(one == other)
    except (ValueError, RuntimeError):  # An array's answer is no truth value.
        return False


@dataclass(eq=False, slots=True)
class Entry:
    reference: Tag
    """It has the object's name: the path by which it was first reached, and the number of that snapshot."""
    get: Callable[[], Any]
    kind: Kind
    born: int
    node: Node | None = None
    probe: Any = None
    """What shows cheaply that `node` still holds."""
    seen: int = -1

    @property
    def name(self) -> str:
        name: str = self.reference.body
        return name


def path_of(name: str) -> str:
    """As a message shows it."""
    return name.rpartition("@")[0].removeprefix("__main__.") or name


@dataclass
class Heap:
    """The objects that the loop's variables reach."""

    entries: dict[int, Entry] = field(default_factory=dict)
    """By id."""
    baseline: dict[str, Node] | None = None
    """The nodes when the first pass began. A restarted script makes that state itself."""
    at_shard: dict[str, Node] = field(default_factory=dict)
    scopes: dict[str, Node] = field(default_factory=dict)
    tick: int = 0
    """The number of the latest snapshot."""
    weight_shapes: set[tuple[int, ...]] = field(default_factory=set)
    warned: set[str] = field(default_factory=set)
    kept_by_script: dict[tuple[str, Any], Any] = field(default_factory=dict)
    """Values that a restarted script has set otherwise itself, by object and key, as they were saved."""

    def entry_of(self, value: Any) -> Entry | None:
        entry = self.entries.get(id(value))
        return entry if entry and entry.get() is value else None

    def add(self, value: Any, name: str, kind: Kind) -> Entry:
        entry = self.entries[id(value)] = Entry(Tag("ref", name), script.holder(value), kind, self.tick)
        return entry

    def forget_unused(self, seen_too: bool = False) -> None:
        for key, entry in list(self.entries.items()):
            if entry.seen == self.tick and not seen_too:
                continue
            # Two references are ours: the holder's, and the argument.
            if entry.get() is None or (
                type(entry.get) is script.Strong and sys.getrefcount(entry.get()) <= 2
            ):
                del self.entries[key]
