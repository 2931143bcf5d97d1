"""Shows quickly that a module holds the same objects as before. A large model has thousands of modules."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from .. import _torch
from .._native import identities
from .._session import session
from . import script, serialize
from .kinds import Kind, kind_of
from .nodes import Entry, Heap, Node


@dataclass(slots=True)
class Outline:
    node: Node
    held: bytes
    trains: list[bool]
    values: list[Any]
    """Those that cannot change. They are kept so that no other object gets one of their ids."""
    children: list[tuple[Entry, int]]
    """The others, which are not kept alive, each with its id."""
    epoch: tuple[int, int]

    @classmethod
    def of(cls, module: nn.Module, state: dict[str, Any], node: Node, heap: Heap) -> "Outline | None":
        """None if the module's state can change while it holds the same objects."""
        is_deep = any(isinstance(v, tuple | frozenset) and not _is_constant(v) for v in state.values())
        if is_deep or type(module).get_extra_state is not nn.Module.get_extra_state:
            return None
        tables = _torch.module_tables(module)
        if not all(isinstance(table, dict) for table in tables):  # As in a scripted module.
            return None
        parts = [part for table in tables for item in table.items() for part in item]
        children = [(entry, id(value)) for value in state.values() if (entry := heap.entry_of(value))]
        values = [*filter(_is_constant, parts), *(v for v in state.values() if kind_of(v) is Kind.VALUE)]
        return cls(node, identities(tables), _trains(tables[1]), values, children, epoch())

    def holds(self, module: nn.Module, heap: Heap) -> bool:
        tables = _torch.module_tables(module)
        if self.held != identities(tables) or (self.trains and self.trains != _trains(tables[1])):
            return False
        for entry, key in self.children:
            if heap.entries.get(key) is not entry or entry.get() is None:
                return False
        return True


def _trains(parameters: dict[str, Any]) -> list[bool]:
    return [_torch.REAL_REQUIRES_GRAD.__get__(one) for one in parameters.values() if one is not None]


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    return type(value) in serialize.IMMUTABLE


def epoch() -> tuple[int, int]:
    """`shard` changes parameters in place, and which classes are the script's own may change too."""
    return session.registrations, len(session[script.Script].packages)
