"""The iterator that a `for` statement takes a pass's items from."""

import sys
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

from .._session import session
from . import (
    frames,
    nesting,
    replay,
    script,
)
from .lost import stop
from .nesting import Loop
from .nodes import Heap
from .passes import Pass

T = TypeVar("T")


class Items(Iterator[T]):
    """Gives each `for` a generator of its own, which `break` closes even if something else holds this."""

    def __init__(self, this: Pass) -> None:
        self._pass = this
        self._items: Iterator[T] = _iterations(this)

    def __next__(self) -> T:
        return next(self._items)

    def __iter__(self) -> Iterator[T]:
        if self._pass.place and self._pass.place.is_over and not self._pass.yielded_at:
            stop(nesting.REOPENED)
        try:
            # `yield from` would close it.
            for item in self._items:  # noqa: UP028
                yield item
        except GeneratorExit:
            if self._pass in session[Loop].open and frames.is_break():
                nesting.end_iteration(self._pass, is_over=True)
                nesting.close(self._pass)
            raise


class SizedItems(Items[T]):
    """Of an iterable that has a length, which a progress bar asks for."""

    def __len__(self) -> int:
        return self._pass.length


def _iterations(this: Pass) -> Generator[Any, None, None]:
    loop = session[Loop]
    try:
        if this.trial:
            loop.on_trial.append(this)
        has_items = bool(this.trial) or nesting.begin(this)
        if has_items:
            _check_counters(this)
        while has_items:
            try:
                item = _fetch(this)
            except StopIteration:
                break
            this.loop = frames.asking_loop()
            nesting.count_item(this)
            yield item
            del item
            if this.trial:
                continue
            if this not in loop.open:
                nesting.reopen(this)
            nesting.end_iteration(this)
        if not this.trial:
            nesting.close(this)
    except GeneratorExit:
        if this in loop.open and this.children and not this.loop:
            nesting.warn("a pass was left unfinished after another had begun; take its items with `for`")
        raise
    finally:
        if this in loop.on_trial:
            loop.on_trial.remove(this)
        if this in loop.open and not sys.is_finalizing():
            nesting.close(this, is_abandoned=True)
        if this.cursor:
            this.cursor.close()


def _fetch(this: Pass) -> Any:
    assert this.cursor is not None
    if this.cursor.stateful is None or not session.has_sidecar or this.cursor.fetches >= 2:
        return next(this.cursor)
    # What such a loader adds to as it reads, as to a cache, is its own affair.
    held = [entry.get() for entry in session[Heap].entries.values()]
    sizes = [(value, len(value)) for value in held if type(value) in (list, dict, set)]
    item = next(this.cursor)
    for value, size in sizes:
        if len(value) > size:
            script.transient(value)
    return item


def _check_counters(this: Pass) -> None:
    """Moves on an `enumerate` around a resumed pass. Anything else that counts its items would be wrong."""
    loop, asking = session[Loop], frames.asking_loop()
    key = asking and (asking.code, asking.statement)
    # The search takes a tenth of a second, so a warning is worth it only where it is likely.
    counting = {"cycle", "islice", "zip"}
    is_likely = asking and (asking.statement.is_comprehension or counting & {*asking.code.co_names})
    if not session.has_sidecar or not (this.items or (is_likely and key not in loop.checked)):
        return
    loop.checked.add(key)
    counters, generators = frames.counters()
    # One that starts from `step()` is there already.
    if (resumed := replay.recalled()) and (told := resumed.told_step) and told > 1:
        counters = [one for one in counters if frames.index_of(one) not in (told, told + 1)]
    # The script's own generator may yield any number of items for each of ours.
    is_direct = not any(script.is_script(one.gi_frame.f_globals.get("__name__", "")) for one in generators)
    names = [type(one).__name__ for one in counters if not (is_direct and frames.advance(one, this.items))]
    names += ["comprehension"] if asking and asking.statement.is_comprehension else []
    if names:
        why = f"the {names[0]} around this pass would start again from nothing"
        advice = "use a plain `for`, with all else inside the call, as in resumable(islice(loader, 100))"
        if this.items:
            stop(f"{why}; {advice}")
        warning = f"a restart within this pass fails, because {why}; {advice}"
        if this.trial:
            this.trial.warning = warning
        else:
            nesting.warn(warning)
