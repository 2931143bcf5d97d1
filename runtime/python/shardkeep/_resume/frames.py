"""Reads and sets the variables of the frames that run a loop. It needs only the standard library."""

import ctypes
import dis
import gc
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from types import CodeType, FrameType, GeneratorType
from typing import Any

from . import bytecode


@dataclass
class Scope:
    """The variables of one running function, or of one module."""

    name: str
    variables: MutableMapping[str, Any]
    frame: FrameType | None

    @property
    def live(self) -> frozenset[str] | None:
        """None if any may be read."""
        return self.frame and bytecode.live_variables(self.frame.f_code, self.frame.f_lasti)

    def assign(self, name: str, value: Any) -> None:
        self.variables[name] = value
        if self.frame and _is_function(self.frame):
            self.frame.f_locals[name] = value
            if sys.version_info < (3, 13):
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.frame), ctypes.c_int(0))

    def _loops_around(self) -> list[bytecode.For]:
        if not (frame := self.frame):
            return []
        return [loop for loop in bytecode.loops(frame.f_code) if frame.f_lasti in loop.body]

    def loop_targets(self) -> set[str]:
        """The variables of the `for` statements that the frame is in."""
        return {name for loop in self._loops_around() for name in loop.targets}

    def collectors(self) -> set[tuple[CodeType, int]]:
        """The comprehensions that the frame is in. No variable has what they have collected."""
        if not self.frame:
            return set()
        code = self.frame.f_code
        is_generator = code.co_name == "<genexpr>"
        return {
            (code, loop.body.start) for loop in self._loops_around() if loop.is_comprehension or is_generator
        }

    def rounds(self) -> set[str]:
        """The variables of the `for` statements around its place, unless an inner one has them too."""
        if not self.frame:
            return set()
        loops = bytecode.loops(self.frame.f_code)
        return {
            name
            for loop in self._loops_around()
            if self.frame.f_lasti not in loop.waiting
            for name in loop.targets
            if not any(name in inner.targets and inner.body.start in loop.body[1:] for inner in loops)
        }


def scopes(is_script: Callable[[str], bool]) -> list[Scope]:
    """Those of the script's running frames and of their modules, outermost first."""
    running = []
    for frame in _stack():
        module = frame.f_globals.get("__name__", "")
        if is_script(module):
            running.append(frame)
        # Whatever has started the script differs from one restart to the next.
        if module == "__main__" and not _is_function(frame):
            break
    found: dict[str, Scope] = {}
    for frame in reversed(running):
        module = frame.f_globals["__name__"]
        found.setdefault(module, Scope(module, frame.f_globals, None if _is_function(frame) else frame))
        if _is_function(frame):
            name = f"{frame.f_code.co_name}()"
            while name in found:
                name += "'"
            found[name] = Scope(name, _locals(frame), frame)
    return list(found.values())


def _is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def _locals(frame: FrameType) -> dict[str, Any]:
    view = frame.f_locals
    variables = dict(view)
    # Before Python 3.13 the frame keeps this copy, and with it the step's activations. The script may
    # hold it too, as the result of `locals()`.
    if sys.version_info < (3, 13) and sys.getrefcount(view) <= 3:
        view.clear()
    return variables


@dataclass
class ForLoop:
    """The statement that takes a pass's items."""

    frame: int
    """Its id, since the frame itself would keep the function's variables alive."""
    code: CodeType
    statement: bytecode.For
    module: str

    def is_running(self) -> bool:
        return any(
            id(f) == self.frame and f.f_code is self.code and f.f_lineno in self.statement.lines
            for f in _takers()
        )


def asking_loop() -> ForLoop | None:
    """The one that is waiting for an item, unless the script has called `next`."""
    for frame in _takers():
        for statement in bytecode.loops(frame.f_code):
            if frame.f_lasti in statement.waiting:
                return ForLoop(id(frame), frame.f_code, statement, frame.f_globals.get("__name__", ""))
    return None


def is_called_by(module: str) -> bool:
    return any(frame.f_globals.get("__name__") == module for frame in _stack())


def is_break() -> bool:
    """Whether the calling generator is being closed by `break` or `return`, and not by an exception."""
    frame = next(_takers(), None)
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")


def counters() -> tuple[list[Any], list[Any]]:
    """What counts the items of the calling generator, and the generators that hand those items on."""
    running = [value for value in gc.get_objects() if type(value) is GeneratorType and value.gi_running]
    holders = gc.get_referrers(*running)
    # A `zip` keeps its iterators in a tuple.
    tuples = [holder for holder in holders if type(holder) is tuple]
    holders += [holder for holder in gc.get_referrers(*tuples) if type(holder) is zip]
    kinds = (enumerate, itertools.cycle, itertools.islice, zip)
    return [holder for holder in holders if type(holder) in kinds], running


def index_of(counter: Any) -> int | None:
    """What an `enumerate` will yield next."""
    return int(counter.__reduce__()[1][1]) if type(counter) is enumerate else None


def advance(counter: Any, count: int) -> bool:
    """Has an `enumerate` go on as if it had yielded `count` more, and says whether that could be done."""
    # It has no setter. The index is its first field, which the comparisons make sure of.
    index = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if index.value != index_of(counter):
        return False
    index.value += count
    return index.value == index_of(counter)


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _takers() -> Iterator[FrameType]:
    """The frames outside this package, but for generators, which only hand items on."""
    for frame in _stack():
        is_ours = frame.f_globals.get("__package__") == __package__
        if not is_ours and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            yield frame
