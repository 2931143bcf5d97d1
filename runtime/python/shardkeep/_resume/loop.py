"""The passes and iterations of the training loop, and which of them a step belongs to.

A pass that begins in an iteration of another is its child. A restart knows a pass by its path: its number
among its siblings, after those of its parents. Skipping an iteration thus changes no other pass's path.
"""

import sys
import warnings
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .._history import table as history
from .._native import Error
from .._params import gradients
from .._runtime.job import say
from .._session import session
from . import frames, replay, rng, schedulers, state
from .passes import Pass
from .stateful import check_stateful, left_out, remember, save_states

T = TypeVar("T")


@dataclass
class _Loop:
    open: list[Pass] = field(default_factory=list)
    """The innermost last."""
    children: int = 0
    """The passes that have begun with no parent."""
    items: int = 0
    """How many all passes have yielded."""
    closed: Pass | None = None
    """The pass that has just ended, until another begins or yields."""
    backwards: int = 0
    """The count of backward passes when it did."""
    lead_in: dict[str, Any] | None = None
    """The random states when a pass last yielded or ended."""
    stepper: Pass | None = None
    """The pass whose iteration has stepped, and has yet to end."""
    stepped: set[int] = field(default_factory=set)
    """The optimizers that have stepped in an iteration that is no pass's."""
    flushed: Pass | None = None
    """The job goes on from a step on this pass's leftover gradients, which the script may make again."""
    counts: dict[str, int] = field(default_factory=dict)
    """Each LR scheduler's count at this iteration's first step."""
    paces: dict[str, int] = field(default_factory=dict)
    """How far each went on from there in the last iteration."""
    ends_at_step: bool = False
    """Whether no later moment is known to end the iteration of the step that is being made."""


def step() -> int:
    """How many iterations have stepped an optimizer, across restarts."""
    recalled = state.recalled()
    session[state.Trainer].has_read_step = True
    # Without `resumable`, this is how a script finds its place.
    if recalled and session.is_replaying and not recalled[0]["loop"] and session.shard_calls:
        state.catch_up(recalled[0], with_settings=False)
        history.replace_pushes({})
    return session.client.clock()[0]


def resumable(iterable: Iterable[T], **stateful: Any) -> Iterator[T]:
    """Yields the items of `iterable` that have not been trained on yet. Call it once per epoch.

    `stateful` names the objects, such as an LR scheduler, that a restart must put back as they were.
    """
    check_stateful(stateful)
    return _Items(Pass(stateful, rng.generators_of(iterable), session[_Loop].items), iterable)


def iterations(
    iterable: Iterable[T], stateful: dict[str, Any], mends: bool = False
) -> Generator[T, None, None]:
    """A pass for a caller that takes its items with `next`, and closes it."""
    return _iterations(Pass(stateful, rng.generators_of(iterable), session[_Loop].items, mends), iterable)


def upcoming_states() -> dict[str, Any]:
    """What the next pass will put back, by name. That is nothing unless the job stopped in it."""
    return replay.states_at(_next_path()) if session.is_replaying else {}


def _next_path() -> list[int]:
    return [
        *(this.number for this in session[_Loop].open),
        (session[_Loop].open[-1] if session[_Loop].open else session[_Loop]).children,
    ]


class _Items(Iterator[T]):
    """Gives each `for` a generator of its own, which `break` closes even if something else holds this."""

    def __init__(self, this: Pass, iterable: Iterable[T]) -> None:
        self._pass, self._items = this, _iterations(this, iterable)

    def __next__(self) -> T:
        return next(self._items)

    def __iter__(self) -> Iterator[T]:
        try:
            # `yield from` would close it.
            for item in self._items:  # noqa: UP028
                yield item
        except GeneratorExit:
            if self._pass in session[_Loop].open and frames.is_break():
                _end_iteration(self._pass, is_last=True)
                _close(self._pass)
            raise


def _iterations(this: Pass, iterable: Iterable[T]) -> Generator[T, None, None]:
    _begin(this, iterable)
    try:
        is_resumed = session.is_replaying
        for item in _resume(iterable) if is_resumed else iterable:
            if is_resumed and this.items:
                _check_position(this)
            is_resumed = False
            session[_Loop].items += 1
            this.count(item, session[_Loop].items)
            this.loop = frames.asking_loop()
            _turn(None)
            yield item
            if session.is_replaying:
                raise replay.missed()
            if this not in session[_Loop].open:
                _reopen(this)
            _end_iteration(this, is_last=False)
    except GeneratorExit:
        if this in session[_Loop].open and this.children and not this.loop:
            _warn(
                "a pass was left unfinished after another had begun, so a restart may take one for the "
                "other; take its items with `for`, or use them all"
            )
        raise
    finally:
        if this in session[_Loop].open and not sys.is_finalizing():
            _close(this)


def _begin(this: Pass, iterable: Iterable[Any]) -> None:
    # Something has kept the generator of these alive past their `break`.
    while session[_Loop].open and (loop := session[_Loop].open[-1].loop) and not loop.is_running():
        session[_Loop].open.pop()
    if session[_Loop].open and session[_Loop].open[-1].yielded_at > this.called_at:
        raise _interleaved()
    parent = session[_Loop].open[-1] if session[_Loop].open else session[_Loop]
    this.begin(iterable, parent.children, session[_Loop].lead_in)
    parent.children += 1
    session[_Loop].open.append(this)
    session[_Loop].closed = session[_Loop].flushed = None
    state.begin_pass()
    remember(this)


def _resume(iterable: Iterable[T]) -> Iterator[T]:
    items = replay.remainder(session[_Loop].open, iterable)
    if not session.is_replaying:
        loop = replay.saved_loop()
        session[_Loop].paces = loop.get("paces", {})
        session[_Loop].flushed = session[_Loop].open[-1] if loop.get("isLeftover") else None
    return items


def _check_position(this: Pass) -> None:
    if frames.is_counted():
        say(
            f"warning: this pass goes on after {this.items} items, but an enumerate or islice around it "
            "counts from 0; put that inside, as in resumable(enumerate(loader))"
        )


def _reopen(this: Pass) -> None:
    if this is not session[_Loop].closed:
        raise _interleaved()
    _warn(
        "this pass goes on after a break, which a restart takes for its end; call resumable() for each loop"
    )
    session[_Loop].open.append(this)


def _interleaved() -> Error:
    return Error(
        "two passes of shardkeep.resumable() take turns, so a restart could not find its place; make them "
        "one, as in resumable(zip(a, b)), or begin and end one within an iteration of the other"
    )


def _close(this: Pass) -> None:
    del session[_Loop].open[session[_Loop].open.index(this) :]
    _turn(this)


def _turn(closed: Pass | None) -> None:
    """The script gets an item, or goes on after the pass that has closed."""
    session[_Loop].closed, session[_Loop].backwards = closed, session[gradients.Backwards].count
    session[_Loop].stepped.clear()
    if session.is_replaying:
        replay.lead_in(_next_path())
    elif session.has_sidecar:
        session[_Loop].lead_in = rng.capture()


def _end_iteration(this: Pass, is_last: bool) -> None:
    depth = session[_Loop].open.index(this) + 1
    unfinished, session[_Loop].open = session[_Loop].open[depth:], session[_Loop].open[:depth]
    if session[_Loop].stepper is this:
        counts = schedulers.counts(session[_Loop].open)
        session[_Loop].paces |= {
            name: count - session[_Loop].counts.get(name, count) for name, count in counts.items()
        }
    # The note at the step has the state of an unfinished child, and this one would not.
    elif session[_Loop].stepper not in unfinished or any(child.stateful or child.own for child in unfinished):
        return
    session[_Loop].stepper = None
    _note(session[_Loop].open, is_final=True, is_last=is_last)
    session.client.end_iteration()


def begin_step(optimizer: int) -> bool:
    """Notes the state at a step, and says whether the step is its iteration's first.

    Outside `resumable`, an iteration ends when an optimizer comes round again.
    """
    leftover = _leftover()
    passes = [*session[_Loop].open, leftover] if leftover else session[_Loop].open
    session[_Loop].ends_at_step = True
    if session.is_replaying or (leftover and leftover is session[_Loop].flushed):
        _repeat_step(passes)
        return False
    if session[_Loop].open and not leftover:
        is_first = session[_Loop].stepper is not session[_Loop].open[-1]
        session[_Loop].stepper, session[_Loop].ends_at_step = session[_Loop].open[-1], False
    else:
        if optimizer in session[_Loop].stepped:
            session[_Loop].stepped.clear()
        is_first, session[_Loop].stepper = not session[_Loop].stepped, None
        session[_Loop].stepped.add(optimizer)
    if not passes and session[_Loop].children:
        _warn(
            "this step is outside shardkeep.resumable(), so a restart from it cannot find the loop's place; "
            "take it inside a pass, even one of a single item"
        )
    for this in passes:
        this.has_stepped = True
        this.is_outer |= this is not passes[-1]
    if is_first:
        session[_Loop].counts = schedulers.counts(passes)
    _note(passes, is_final=False, is_last=leftover is not None)
    return is_first


def end_step() -> None:
    if session[_Loop].ends_at_step:
        session.client.end_iteration()


def _leftover() -> Pass | None:
    """The pass that has just ended, if a step now would take the gradients that it has left."""
    closed = session[_Loop].closed
    if closed is None or session[_Loop].backwards != session[gradients.Backwards].count:
        return None
    # A child that never steps only evaluates, or accumulates, for its parent.
    return closed if closed.has_stepped or not session[_Loop].open else None


def _repeat_step(passes: list[Pass]) -> None:
    if not (session[state.Trainer].has_looped and replay.saved_loop()):
        raise Error(
            f"the job goes on from step {session.client.clock()[0]}, but this step would train on data "
            "from before it; loop over shardkeep.resumable(loader), or start from shardkeep.step() "
            "after shard()"
        )
    if not session.is_replaying and (saved := state.recall()):
        # The script steps its schedulers itself after all.
        replay.put_back(passes, saved[0])
    replay.empty_step()


def _note(passes: list[Pass], is_final: bool, is_last: bool) -> None:
    if not (passes and session.has_sidecar):
        return state.note(None)
    counts = {} if is_final else schedulers.counts(passes)
    lags = {
        name: session[_Loop].counts[name] + session[_Loop].paces.get(name, 1) - count
        for name, count in counts.items()
    }
    state.note(
        {
            "passes": [this.place() for this in passes],
            "isLast": is_last,
            "isLeftover": is_last and not is_final,
            "stateful": [save_states(this.stateful) for this in passes],
            "leftOut": left_out(passes),
            "pushes": history.pushes() if is_final else {},
            "paces": session[_Loop].paces,
            # How often each scheduler has yet to step, unless the iteration has ended.
            "lags": None if is_final else lags,
        }
    )


def _warn(text: str) -> None:
    """Of what a restart would get wrong."""
    if session.has_sidecar:
        warnings.warn(text, stacklevel=2)
