"""What the interpreter can tell of the `for` statement that takes a pass's items."""

import dis
import functools
import gc
import inspect
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, GeneratorType


@dataclass
class ForLoop:
    frame: int
    """Its id, since the frame itself would keep the function's variables alive."""
    code: CodeType
    lines: range

    def is_running(self) -> bool:
        return any(
            id(f) == self.frame and f.f_code is self.code and f.f_lineno in self.lines for f in _stack()
        )


def asking_loop() -> ForLoop | None:
    """The one that is waiting for an item, unless the script has called `next`."""
    for frame in _stack():
        if lines := _loops(frame.f_code).get(frame.f_lasti):
            return ForLoop(id(frame), frame.f_code, lines)
    return None


def is_break() -> bool:
    """Whether the calling generator is being closed by `break` or `return`, and not by an exception."""
    frame = next(_stack(), None)
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")


def is_counted() -> bool:
    """Whether the calling generator's items reach the script through something that goes by position."""
    running = [value for value in gc.get_objects() if type(value) is GeneratorType and value.gi_running]
    return any(type(taker) in (enumerate, itertools.islice) for taker in gc.get_referrers(*running))


def _stack() -> Iterator[FrameType]:
    """The script's frames, but for generators, which only hand items on."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is not globals() and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            yield frame
        frame = frame.f_back


@functools.lru_cache(256)
def _loops(code: CodeType) -> dict[int, range]:
    """The lines of each loop, by the offsets at which a frame can be while it waits for an item."""
    loops: dict[int, range] = {}
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for before, at, after in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if at.opname == "FOR_ITER":
            lines = [n for start, end, n in code.co_lines() if n and end > at.offset and start < at.argval]
            loops |= dict.fromkeys(range(before.offset + 2, after.offset), range(min(lines), max(lines) + 1))
    return loops
