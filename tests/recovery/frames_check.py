"""Checks what depends on the interpreter's version. It needs neither PyTorch nor a build."""

import importlib
import sys
import weakref
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "runtime/python/shardkeep"))
frames = importlib.import_module("_resume.frames")
sys.path.pop(0)


def scope(name):
    return next(found for found in frames.scopes(lambda module: module == "__main__") if found.name == name)


def items(action):
    action()
    yield 1


def assign_all():
    for name, value in {"plain": 1, "shared": 2, "unbound": 3}.items():
        scope("assigned()").assign(name, value)
    scope("__main__").assign("top", 4)


def assigned():
    plain = shared = 0
    for never in items(assign_all):
        if not never:
            unbound = 0
    return plain, (lambda: shared)(), unbound


def look():
    found, loop = scope("looked_at()"), frames.asking_loop()
    seen.update(live=set(found.live), targets=found.loop_targets(), assigned=set(loop.statement.assigned))
    assert not loop.statement.is_comprehension


class Large:
    pass


def looked_at(prefetched, rescue):
    total = 0
    for item in items(look):
        try:
            output, loss = prefetched + item, item
            total, prefetched = total + output, output
        except ValueError:
            return rescue
    large = Large()
    is_there = weakref.ref(large)
    scope("looked_at()")
    del large
    assert is_there() is None
    return loss


def skip_five():
    [counter], _ = frames.counters()
    assert frames.advance(counter, 5)


def ends():
    try:
        yield 1
    except GeneratorExit:
        seen["ends"].append(frames.is_break())


def leave(how):
    for _ in ends():
        if how == "break":
            break
        if how == "return":
            return how
        raise ValueError
    return None


def note_comprehension():
    seen["comprehension"] = frames.asking_loop().statement.is_comprehension


top, seen = 0, {"ends": []}
assert (assigned(), top) == ((1, 2, 3), 4)
looked_at(0, 0)
assert seen["live"] & {*looked_at.__code__.co_varnames} == {"total", "prefetched", "rescue", "loss"}, seen
assert (seen["targets"], seen["assigned"]) == ({"item"}, {"item", "output", "loss", "total", "prefetched"}), (
    seen
)
assert list(enumerate(items(skip_five), 1)) == [(6, 1)]
assert [item for item in items(note_comprehension)] == [1]  # noqa: C416
assert seen["comprehension"]
for how in ("break", "return", "raise"):
    try:  # noqa: SIM105
        leave(how)
    except ValueError:
        pass
assert seen["ends"] == [True, True, False], seen
