"""What a script's own Trainer class and callbacks keep between steps."""

import dis
import inspect
from collections.abc import Iterable, Iterator, MutableMapping
from types import FunctionType
from typing import Any

from .._resume import kinds


class OwnVariables(MutableMapping[str, Any]):
    """The callbacks, the attributes that a subclass has added, and the globals that their methods name."""

    def __init__(self, trainer: Any, base: type) -> None:
        callbacks = [one for one in trainer.callback_handler.callbacks if kinds.is_own(type(one))]
        classes = [kind for one in (trainer, *callbacks) for kind in type(one).__mro__ if kinds.is_own(kind)]
        self._trainer, self._is_subclass = trainer, kinds.is_own(type(trainer))
        self._callbacks = {type(one).__name__ + str(at): one for at, one in enumerate(callbacks)}
        self._stock = {name for _, name in _operands(base.__mro__ if self._is_subclass else (), "STORE_ATTR")}
        self._globals = {
            f"{method.__module__}.{name}": (method.__globals__, name)
            for method, name in _operands(classes, "LOAD_GLOBAL", "STORE_GLOBAL")
        }

    def _place(self, key: str) -> tuple[dict[str, Any], str]:
        if key in self._callbacks:
            return self._callbacks, key
        return self._globals.get(key) or (vars(self._trainer), key.removeprefix("self."))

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
        added = [f"self.{n}" for n in vars(self._trainer) if self._is_subclass and n not in self._stock]
        # The Trainer's own state is kept by name.
        keys = (*self._callbacks, *added, *self._globals)
        return (key for key in keys if self.get(key, self._trainer) is not self._trainer)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _operands(classes: Iterable[type], *instructions: str) -> Iterator[tuple[FunctionType, str]]:
    """Each method, with each name that it gives to one of those instructions."""
    for kind in classes:
        methods = (inspect.unwrap(part) for part in vars(kind).values() if type(part) is FunctionType)
        for method in methods:
            yield from ((method, i.argval) for i in dis.get_instructions(method) if i.opname in instructions)
