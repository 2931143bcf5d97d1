"""The passes that are open, and where each begins, iterates and ends.

A pass that begins in an iteration of another is its child. A restart knows a pass by its path: its number
among its siblings, after those of its parents. Skipping an iteration thus changes no other pass's path.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from .._history import table as history
from .._native import Error
from .._runtime.job import report_done, say
from .._session import session
from . import passes, replay, snapshot, state
from .nodes import Heap
from .notes import Note, Place, Signs
from .passes import Pass
from .serialize import Encoded
from .tally import Tally

REOPENED = "the pass goes on after a break, which a restart takes for its end; call resumable() for each loop"


@dataclass
class Loop:
    open: list[Pass] = field(default_factory=list)
    """The innermost last."""
    children: int = 0
    """The passes that have begun with no parent."""
    tally: Tally = field(default_factory=Tally)
    """Of the loops that have no parent."""
    on_trial: list[Pass] = field(default_factory=list)
    """The innermost last."""
    items: int = 0
    """How many all passes have yielded."""
    closed: Pass | None = None
    """The pass that has just ended, until another begins or yields."""
    lead_in: Encoded | None = None
    """The mark at its end."""
    places: list[Place] = field(default_factory=list)
    """Of the passes that were open at the latest start of a pass or end of an iteration."""
    has_frames: bool = False
    """That of the innermost of them."""
    steps: int = 0
    """The calls of `optimizer.step()` since."""
    stepper: Pass | None = None
    """The pass whose iteration has stepped, and has yet to end."""
    stepped: set[int] = field(default_factory=set)
    """The optimizers that have stepped in an iteration that is no pass's."""
    shard_mark: Encoded | None = None
    early_saves: list[str] = field(default_factory=list)
    signs: list[Signs] = field(default_factory=list)
    must_check_signs: bool = False
    checked: set[Any] = field(default_factory=set)
    """The `for` statements of which it is known whether they count a pass's items."""


def innermost() -> Pass | Loop:
    loop = session[Loop]
    # Something has kept the generator of these alive past their `break`.
    while loop.open and (statement := loop.open[-1].loop) and not statement.is_running():
        loop.open.pop()
    return loop.open[-1] if loop.open else loop


def open_pass(this: Pass) -> Callable[[Place], Place]:
    """The result adds to a place what the passes before this one have left."""
    loop, parent = session[Loop], innermost()
    if loop.open and loop.open[-1].yielded_at > this.called_at:
        raise _interleaved()
    this.number, parent.children = parent.children, parent.children + 1
    lead_in, loop.lead_in, loop.closed, loop.has_frames = loop.lead_in, None, None, this.has_frames
    loop.open.append(this)
    # A loop on trial around this one is then like a loop over epochs.
    loop.on_trial.clear()
    if session.has_sidecar:
        state.note_first_settings()
    return functools.partial(replace, number=this.number, lead_in=lead_in, trained=parent.tally.trained)


def begin(this: Pass) -> bool:
    """Returns False if the pass had ended before the restart."""
    loop, placed = session[Loop], open_pass(this)
    if not session.has_sidecar:
        return True
    if resumed := replay.current():
        take_baseline(loop.open, loop.has_frames)
        loop.signs = resumed.note.signs
        has_items = replay.begin(resumed, loop.open, loop.has_frames)
        if this.place:
            loop.places, loop.steps = resumed.note.places[: len(loop.open)], 0
        for outer in loop.open[:-1] if this.items else ():
            outer.has_stepped = False
        return has_items
    set_place(this, placed(first_place(this, loop.open, False)))
    return True


def take_baseline(open_: list[Pass], has_frames: bool) -> None:
    if session[Heap].baseline is None:
        snapshot.take(passes.scopes(open_, has_frames), snapshot.Moment())


def first_place(this: Pass, open_: list[Pass], is_on_trial: bool) -> Place:
    mark = passes.take_mark(open_, this.has_frames, snapshot.Moment())
    # The mark may never be used, and the next one must then know.
    session.has_read_weights = is_on_trial and mark.has_read_weights
    start, this.began = mark.encode_light(mark.encode()), session[Heap].tick
    return Place(0, None, start, start, this.position(), counters=passes.counters(open_, this.has_frames))


def set_place(this: Pass, place: Place) -> None:
    loop = session[Loop]
    this.place, loop.steps, loop.has_frames = place, 0, this.has_frames
    loop.places = [replace(one.place, is_outer=one.is_outer) for one in loop.open if one.place]


def count_item(this: Pass) -> None:
    loop = session[Loop]
    this.items += 1
    if this.trial:
        return
    loop.items += 1
    this.children, this.tally, this.yielded_at, this.has_stepped = 0, Tally(), loop.items, False
    loop.closed = loop.lead_in = None
    loop.stepped.clear()


def reopen(this: Pass) -> None:
    if this is not session[Loop].closed:
        raise _interleaved()
    session[Loop].open.append(this)
    if this.place and not this.place.problem:
        warn(f"a restart within this pass fails, because {REOPENED}")
        set_place(this, replace(this.place, problem=REOPENED))


def _interleaved() -> Error:
    return Error(
        "two passes of shardkeep.resumable() take turns, so a restart could not find its place; make them "
        "one, as in resumable(zip(a, b)), or begin and end one within an iteration of the other"
    )


def close(this: Pass, is_abandoned: bool = False) -> None:
    loop = session[Loop]
    del loop.open[loop.open.index(this) :]
    loop.closed, loop.lead_in = this, None
    loop.stepped.clear()
    if is_abandoned or not session.has_sidecar:
        return
    if not (resumed := replay.current()):
        moment = snapshot.Moment(skipped_since=this.began, pass_began=this.began)
        mark = passes.take_mark(loop.open, this.has_frames, moment)
        loop.lead_in = mark.encode_light(mark.encode())
    elif this.place is None:
        replay.after_skipped(resumed, this, loop.open)


def end_iteration(this: Pass, is_over: bool = False) -> None:
    loop = session[Loop]
    depth = loop.open.index(this) + 1
    ends_step, loop.open = loop.stepper in loop.open[depth - 1 :], loop.open[:depth]
    if resumed := replay.current():
        if resumed.steps_left is None:
            replay.missed()
        return
    if session.has_sidecar and this.place:
        moment = snapshot.Moment(skipped_since=this.began, pass_began=this.began)
        mark = passes.take_mark(loop.open, this.has_frames, moment)
        if ends_step:
            mark.pushes, mark.unused_gradients = history.pushes(), passes.unused_gradients()
        whole = mark.encode()
        set_place(
            this,
            replace(this.place, mark=mark.encode_light(whole), position=this.position(), is_over=is_over),
        )
        if ends_step:
            send_note(whole)
    if ends_step:
        loop.stepper = None
        report_done(passes.share_done(loop.open))
        session.client.end_iteration()


def send_note(last: Encoded) -> None:
    """Gives the sidecar the state for the next step or end of an iteration."""
    loop = session[Loop]
    note = Note(
        session.shard_calls, last, loop.places, loop.steps, replay.where(loop.open), state.first_settings()
    )
    note.shard_mark, note.early_saves, note.signs = loop.shard_mark, loop.early_saves, loop.signs
    note.tick = session[Heap].tick
    session.client.note(note.encode(state.named_tensors()))


def warn(text: str) -> None:
    if session.has_sidecar:
        say(f"warning: {text}")
