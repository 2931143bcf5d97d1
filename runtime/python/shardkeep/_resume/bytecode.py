"""What a function's bytecode says of its `for` statements and its variables."""

import bisect
import dis
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_COLLECTS = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_SCOPES = ("FAST", "NAME", "GLOBAL", "DEREF")


@dataclass(frozen=True)
class For:
    """A `for` statement, or the loop of a comprehension."""

    waiting: range
    """The offsets at which a frame can be while it waits for an item."""
    body: range
    lines: range
    targets: frozenset[str]
    assigned: frozenset[str]
    is_comprehension: bool


@functools.lru_cache(256)
def loops(code: CodeType) -> list[For]:
    found = []
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for index, at in enumerate(instructions):
        if at.opname != "FOR_ITER":
            continue
        body = [i for i in instructions[index + 1 :] if i.offset < at.argval]
        lines = [n for start, end, n in code.co_lines() if n and end > at.offset and start < at.argval]
        head = next(n for n, i in enumerate([*body, at]) if not i.opname.startswith(("STORE_", "UNPACK_")))
        found.append(
            For(
                range(instructions[index - 1].offset + 2, instructions[index + 1].offset),
                range(at.offset, at.argval),
                range(min(lines), max(lines) + 1),
                _assigned(body[:head]),
                _assigned(body),
                len(body) > 1 and body[-2].opname in _COLLECTS,
            )
        )
    return found


def live_variables(code: CodeType, offset: int) -> frozenset[str]:
    """Those that a frame at `offset` may read before it assigns them again."""
    offsets, live = _liveness(code)
    return live[bisect.bisect_right(offsets, offset) - 1]


@functools.lru_cache(256)
def incremented(code: CodeType) -> frozenset[str]:
    """The variables that `+=` assigns."""
    pairs = itertools.pairwise(i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG")
    return _assigned([store for add, store in pairs if add.opname == "INPLACE_ADD" or add.argrepr == "+="])


def names_on_line(code: CodeType, line: int) -> set[str]:
    offsets = {offset for start, end, at in code.co_lines() if at == line for offset in range(start, end)}
    return {i.argval for i in dis.get_instructions(code) if i.offset in offsets and type(i.argval) is str}


def _assigned(instructions: list[dis.Instruction]) -> frozenset[str]:
    return frozenset(name for i in instructions for is_read, name in _accesses(i) if not is_read)


def _accesses(instruction: dis.Instruction) -> Iterator[tuple[bool, str]]:
    """Each variable that it reads or assigns, in order. From Python 3.13 one instruction can have two."""
    words = instruction.opname.split("_")
    if any(scope in words for scope in _SCOPES) and "CLEAR" not in words:
        verbs = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
        names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        yield from ((verb == "LOAD", name) for verb, name in zip(verbs, names, strict=False))


def _globals_read_within(code: CodeType) -> set[str]:
    names = set()
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        names |= {i.argval for i in dis.get_instructions(inner) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        names |= _globals_read_within(inner)
    return names


@functools.lru_cache(256)
def _liveness(code: CodeType) -> tuple[list[int], list[frozenset[str]]]:
    instructions = list(dis.get_instructions(code))
    index_of = {instruction.offset: index for index, instruction in enumerate(instructions)}
    handlers = getattr(dis.Bytecode(code), "exception_entries", [])
    successors = []
    for index, at in enumerate(instructions):
        following = [] if at.opname in _ENDS + _ALWAYS_JUMPS else [index + 1]
        following += [index_of[at.argval]] if at.opcode in dis.hasjrel or at.opcode in dis.hasjabs else []
        following += [index_of[entry.target] for entry in handlers if entry.start <= at.offset < entry.end]
        successors.append(following)
    accesses = [list(_accesses(instruction))[::-1] for instruction in instructions]
    live: list[frozenset[str]] = [frozenset()] * (len(instructions) + 1)
    has_changed = True
    while has_changed:
        has_changed = False
        for index in reversed(range(len(instructions))):
            names = frozenset[str]().union(*(live[following] for following in successors[index]))
            for is_read, name in accesses[index]:
                names = names | {name} if is_read else names - {name}
            has_changed |= names != live[index]
            live[index] = names
    # Other functions can read these at any time.
    always = {*code.co_cellvars, *code.co_freevars}
    always |= _globals_read_within(code) if code.co_name == "<module>" else set()
    shared = {names: names | always for names in set(live)}
    return list(index_of), [shared[names] for names in live]
