"""What a framework's subclasses and callbacks keep between steps."""

import dis
import inspect
from collections.abc import Container, Iterable, Iterator, Mapping, MutableMapping
from types import FunctionType
from typing import Any

from .._resume import kinds


class Variables(MutableMapping[str, Any]):
    """The roots of a framework's pass.

    They are the `whole` objects, the attributes of the `opened` ones but for those that are listed with
    each, and the globals that are named in the script's own methods of all these.
    """

    def __init__(self, whole: Mapping[str, Any], opened: Mapping[str, tuple[Any, Container[str]]]) -> None:
        self._whole, self._opened = dict(whole), opened
        owners = [*whole.values(), *(owner for owner, _ in opened.values())]
        classes = [kind for one in owners for kind in type(one).__mro__ if kinds.is_own(kind)]
        self._globals = {
            f"{method.__module__}.{name}": (method.__globals__, name)
            for method, name in _operands(classes, "LOAD_GLOBAL", "STORE_GLOBAL")
        }

    def _place(self, key: str) -> tuple[dict[str, Any], str]:
        owner, _, name = key.partition(".")
        if owner in self._opened:
            return vars(self._opened[owner][0]), name
        return self._globals.get(key) or (self._whole, key)

    def __getitem__(self, key: str) -> Any:
        table, name = self._place(key)
        return table[name]

    def __setitem__(self, key: str, value: Any) -> None:
        table, name = self._place(key)
        table[name] = value

    def __delitem__(self, key: str) -> None:
        table, name = self._place(key)
        del table[name]

    def __iter__(self) -> Iterator[str]:
        yield from self._whole
        keys = [f"{key}.{n}" for key, (one, left) in self._opened.items() for n in vars(one) if n not in left]
        # Reached as a whole, an opened object would bring the attributes that are left out.
        opened = {id(owner) for owner, _ in self._opened.values()}
        yield from (key for key in (*keys, *self._globals) if key in self and id(self[key]) not in opened)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def assigned_attributes(kind: type) -> set[str]:
    """Those that its methods set."""
    return {name for _, name in _operands(kind.__mro__, "STORE_ATTR")}


def _operands(classes: Iterable[type], *instructions: str) -> Iterator[tuple[FunctionType, str]]:
    """Each method, with each name that it gives to one of those instructions."""
    for kind in classes:
        methods = (inspect.unwrap(part) for part in vars(kind).values() if type(part) is FunctionType)
        for method in methods:
            yield from ((method, i.argval) for i in dis.get_instructions(method) if i.opname in instructions)
