"""The passes and iterations of the training loop, and which of them a step belongs to.

A pass that begins in an iteration of another is its child. A restart knows a pass by its path: its number
among its siblings, after those of its parents. Skipping an iteration thus changes no other pass's path.

A loop over a framework's prepared loader is on trial at first, and becomes a pass only when it steps. So a
restart skips the loops that trained, and runs evaluations again.
"""

import functools
import json
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from .._history import table as history
from .._native import Error
from .._runtime.job import report_done, say
from .._session import session
from . import frames, manual, passes, replay, rng, script, serialize, snapshot, state, stateful, writes
from .cursor import Cursor, follow_loaders
from .lost import stop
from .nodes import Heap
from .notes import Mark, Note, Place, Signs
from .passes import Pass, Trial
from .serialize import Encoded
from .tally import Tally, has

T = TypeVar("T")

_REOPENED = (
    "the pass goes on after a break, which a restart takes for its end; call resumable() for each loop"
)


@dataclass
class _Loop:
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


def step() -> int:
    """How many iterations have stepped an optimizer, across restarts."""
    if resumed := replay.current():
        # Without `resumable`, this is how a script finds its place.
        if not resumed.note.places and session.shard_calls:
            replay.catch_up(resumed, Mark.decode(resumed.note.last))
            history.replace_pushes({})
            session[_Loop].signs, session[_Loop].must_check_signs = resumed.note.signs, True
        resumed.told_step = resumed.told_step if resumed.has_looped else resumed.step
        return resumed.step
    return session.client.clock()[0]


def resumable(iterable: Iterable[T], **named: Any) -> Iterator[T]:
    """Yields the items of `iterable` that have not been trained on yet, with the loop's state as it was.

    A restart finds that state itself. An object that is given by name is kept through its `state_dict()`.
    """
    stateful.check(named)
    script.add_package(sys._getframe(1).f_globals.get("__name__", ""))
    return _Items(Pass(named, Cursor(iterable), called_at=session[_Loop].items))


def prepared(loader: Iterable[T], plain: Callable[[], Iterator[T]], roots: dict[str, Any]) -> Iterator[T]:
    """What `iter(loader)` gives if a loop over it is to resume. `plain` gives the loader's own iterator."""
    loop, asking = session[_Loop], frames.asking_loop()
    may_train = session.has_sidecar and session.optimizers and torch.is_grad_enabled()
    # A cursor keeps the place itself. With `next`, the script has a loop of its own, which starts again.
    if not (may_train and asking and script.is_script(asking.module)) or frames.is_called_by(
        Cursor.__module__
    ):
        yield from plain()
        return
    parent = _parent()
    key, this = parent.tally.count(loader), Pass({}, Cursor(loader), roots, called_at=loop.items)
    if not (resumed := replay.current()):
        this.trial = Trial(_start(this, [*loop.open, this], True), parent.tally.with_trained(key))
    elif has(resumed.trained_within([one.number for one in loop.open]), key):
        parent.tally = parent.tally.with_trained(key)
    else:
        _take_baseline([*loop.open, this], True)
        yield from plain()
        return
    yield from _Items(this)


class Iterations:
    """A pass for an integration, which reads its own data and says when each iteration begins.

    It keeps the `named` objects, the sharded models, and what `roots` reach. `has_frames` is for a script
    that calls `step()` itself, and so has variables that live across it.
    """

    def __init__(
        self, named: dict[str, Any], roots: MutableMapping[str, Any], has_frames: bool = False
    ) -> None:
        self._pass = Pass(named, None, roots, has_frames, called_at=session[_Loop].items)
        self._has_begun = False

    def advance(self) -> None:
        """Ends the iteration, and begins the next. After a restart the first call puts all state back.

        If the job stopped within an iteration, that one is to be run again. Its steps then change nothing.
        """
        if not self._has_begun:
            self._has_begun = True
            if not _begin(self._pass):
                return _close(self._pass)
        elif self._pass in session[_Loop].open:
            _end_iteration(self._pass)
        _count(self._pass)

    def end(self) -> None:
        """Ends the last iteration, and the pass."""
        if not self._has_begun:
            self.advance()
        if self._pass in session[_Loop].open:
            _end_iteration(self._pass, is_over=True)
            _close(self._pass)

    def abandon(self) -> None:
        """After an exception, ends the pass but not its iteration."""
        if self._pass in session[_Loop].open:
            _close(self._pass, is_abandoned=True)


def upcoming_states() -> dict[str, Any]:
    """What the next pass will put back, by name. That is nothing unless the job stopped in it."""
    loop, resumed = session[_Loop], replay.current()
    path = [*(this.number for this in loop.open), (loop.open[-1] if loop.open else loop).children]
    if not (resumed and (place := resumed.place_at(path))):
        return {}
    is_last = path == resumed.path and not resumed.note.steps
    states = Mark.decode(resumed.note.last if is_last else place.mark).named[len(path) - 1]
    return {name: serialize.decode(encoded) for name, encoded in states.items() if encoded}


class _Items(Iterator[T]):
    """Gives each `for` a generator of its own, which `break` closes even if something else holds this."""

    def __init__(self, this: Pass) -> None:
        self._pass = this
        self._items: Iterator[T] = _iterations(this)

    def __next__(self) -> T:
        return next(self._items)

    def __iter__(self) -> Iterator[T]:
        if self._pass.place and self._pass.place.is_over and not self._pass.yielded_at:
            stop(_REOPENED)
        try:
            # `yield from` would close it.
            for item in self._items:  # noqa: UP028
                yield item
        except GeneratorExit:
            if self._pass in session[_Loop].open and frames.is_break():
                _end_iteration(self._pass, is_over=True)
                _close(self._pass)
            raise


def _iterations(this: Pass) -> Generator[Any, None, None]:
    loop = session[_Loop]
    try:
        if this.trial:
            loop.on_trial.append(this)
        has_items = bool(this.trial) or _begin(this)
        if has_items:
            _check_counters(this)
        while has_items:
            try:
                item = _fetch(this)
            except StopIteration:
                break
            this.loop = frames.asking_loop()
            _count(this)
            yield item
            del item
            if this.trial:
                continue
            if this not in loop.open:
                _reopen(this)
            _end_iteration(this)
        if not this.trial:
            _close(this)
    except GeneratorExit:
        if this in loop.open and this.children and not this.loop:
            _warn("a pass was left unfinished after another had begun; take its items with `for`")
        raise
    finally:
        if this in loop.on_trial:
            loop.on_trial.remove(this)
        if this in loop.open and not sys.is_finalizing():
            _close(this, is_abandoned=True)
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


def _parent() -> Pass | _Loop:
    loop = session[_Loop]
    # Something has kept the generator of these alive past their `break`.
    while loop.open and (statement := loop.open[-1].loop) and not statement.is_running():
        loop.open.pop()
    return loop.open[-1] if loop.open else loop


def _open(this: Pass) -> Callable[[Place], Place]:
    """The result adds to a place what the passes before this one have left."""
    loop, parent = session[_Loop], _parent()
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


def _begin(this: Pass) -> bool:
    """Returns False if the pass had ended before the restart."""
    loop, placed = session[_Loop], _open(this)
    if not session.has_sidecar:
        return True
    if resumed := replay.current():
        _take_baseline(loop.open, loop.has_frames)
        loop.signs = resumed.note.signs
        has_items = replay.begin(resumed, loop.open, loop.has_frames)
        if this.place:
            loop.places, loop.steps = resumed.note.places[: len(loop.open)], 0
        for outer in loop.open[:-1] if this.items else ():
            outer.has_stepped = False
        return has_items
    _set_place(this, placed(_start(this, loop.open, False)))
    return True


def _take_baseline(open_: list[Pass], has_frames: bool) -> None:
    if session[Heap].baseline is None:
        snapshot.take(passes.scopes(open_, has_frames), snapshot.Moment())


def _start(this: Pass, open_: list[Pass], is_on_trial: bool) -> Place:
    mark = passes.take_mark(open_, this.has_frames, snapshot.Moment())
    # The mark may never be used, and the next one must then know.
    session.has_read_weights = is_on_trial and mark.has_read_weights
    start, this.began = mark.encode_light(mark.encode()), session[Heap].tick
    return Place(0, None, start, start, this.position(), counters=passes.counters(open_, this.has_frames))


def _end_trials() -> None:
    """At a step, the innermost loop on trial becomes a pass. Of loaders in one `for`, the first does."""
    running = [one for one in session[_Loop].on_trial if one.loop and one.loop.is_running()]
    session[_Loop].on_trial.clear()
    this = next((one for one in running if one.loop == running[-1].loop), None)
    if this and (trial := this.trial):
        _parent().tally, this.trial, this.items = trial.tally, None, this.items - 1
        _set_place(this, _open(this)(trial.start))
        _count(this)
        if trial.warning:
            _warn(trial.warning)


def _set_place(this: Pass, place: Place) -> None:
    loop = session[_Loop]
    this.place, loop.steps, loop.has_frames = place, 0, this.has_frames
    loop.places = [replace(one.place, is_outer=one.is_outer) for one in loop.open if one.place]


def _check_counters(this: Pass) -> None:
    """Moves on an `enumerate` around a resumed pass. Anything else that counts its items would be wrong."""
    loop, asking = session[_Loop], frames.asking_loop()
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
            _warn(warning)


def _count(this: Pass) -> None:
    loop = session[_Loop]
    this.items += 1
    if this.trial:
        return
    loop.items += 1
    this.children, this.tally, this.yielded_at, this.has_stepped = 0, Tally(), loop.items, False
    loop.closed = loop.lead_in = None
    loop.stepped.clear()


def _reopen(this: Pass) -> None:
    if this is not session[_Loop].closed:
        raise _interleaved()
    session[_Loop].open.append(this)
    if this.place and not this.place.problem:
        _warn(f"a restart within this pass fails, because {_REOPENED}")
        _set_place(this, replace(this.place, problem=_REOPENED))


def _interleaved() -> Error:
    return Error(
        "two passes of shardkeep.resumable() take turns, so a restart could not find its place; make them "
        "one, as in resumable(zip(a, b)), or begin and end one within an iteration of the other"
    )


def _close(this: Pass, is_abandoned: bool = False) -> None:
    loop = session[_Loop]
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


def _end_iteration(this: Pass, is_over: bool = False) -> None:
    loop = session[_Loop]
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
        _set_place(
            this,
            replace(this.place, mark=mark.encode_light(whole), position=this.position(), is_over=is_over),
        )
        if ends_step:
            _note(whole)
    if ends_step:
        loop.stepper = None
        report_done(passes.share_done(loop.open))
        session.client.end_iteration()


def begin_step(optimizer: Optimizer) -> bool | None:
    """Notes the state at a step, and says whether the step is its iteration's first.

    Returns None if the job has taken the step already. Outside all passes, an iteration ends when an
    optimizer comes round again.
    """
    loop, number = session[_Loop], session.optimizers[optimizer]
    _end_trials()
    if loop.open:
        is_first = not loop.open[-1].has_stepped
        for this in loop.open:
            this.has_stepped = this is loop.open[-1]
            this.is_outer |= not this.has_stepped
    else:
        if number in loop.stepped:
            loop.stepped.clear()
        is_first = not loop.stepped
        loop.stepped.add(number)
    loop.steps += 1
    if resumed := replay.current():
        if not resumed.note.places or (not resumed.has_looped and not resumed.note.signs):
            manual.refuse()
        optimizer.zero_grad()
        history.replace_pushes({})
        replay.repeat_step(resumed, loop.open, loop.has_frames, is_first)
        loop.stepper = loop.open[-1] if loop.open and not session.is_replaying else None
        return None
    loop.stepper = loop.open[-1] if loop.open else None
    if session.has_sidecar:
        replay.check_gradients(optimizer)
        _note(_mark_step(optimizer, is_first).encode())
    return is_first


def _mark_step(optimizer: Optimizer, is_first: bool) -> Mark:
    loop = session[_Loop]
    if loop.places:
        moment = snapshot.Moment(pass_began=loop.open[-1].began if loop.open else 0)
        mark = passes.take_mark(loop.open, loop.has_frames, moment)
        mark.unused_gradients = passes.unused_gradients(stepping=optimizer)
    else:
        mark, now = passes.bare_mark(), manual.signs(is_first=not loop.signs)
        if loop.must_check_signs and loop.signs:
            manual.check(loop.signs[0], loop.signs[-1], now)
        loop.signs, loop.must_check_signs = [*(loop.signs or [now])[:1], now], False
    mark.step += is_first
    return mark


def end_step() -> None:
    """Outside all passes, no later moment is known to end the iteration."""
    if session[_Loop].stepper is None:
        session.client.end_iteration()


def _note(last: Encoded) -> None:
    """Gives the sidecar the state for the next step or end of an iteration."""
    loop = session[_Loop]
    note = Note(
        session.shard_calls, last, loop.places, loop.steps, replay.where(loop.open), state.first_settings()
    )
    note.shard_mark, note.early_saves, note.signs = loop.shard_mark, loop.early_saves, loop.signs
    note.tick = session[Heap].tick
    session.client.note(note.encode(state.named_tensors()))


def add_model(module: nn.Module, describe: Callable[[int], dict[str, Any]]) -> None:
    """Notes a call of `shard`. After a restart, the module's buffers are put back."""
    model, resumed = session.model_of(module), replay.current()
    state.find_buffers(model, module)
    session[Heap].forget_unused(seen_too=True)
    if session.has_sidecar and session.identity.data_rank == 0:
        session.recipes[model.number] = describe(model.number)
        session[state.Trainer].recipes = serialize.from_bytes(json.dumps(session.recipes).encode())
    if resumed and replay.is_kept(session.shard_calls):
        state.restore_buffers(model, resumed.buffers)
    if session.has_sidecar and not session.shard_calls:
        follow_loaders()
        writes.guard()
        snapshot.note_shard(passes.scopes([], has_frames=True))
        # What a script with no seed draws from here on is then the same after a restart.
        size, saved = session.identity.data_world_size, resumed and resumed.note.shard_mark
        if saved and not session[_Loop].children and (mark := Mark.decode(saved)).data_world_size == size:
            rng.restore(mark.random)
        session[_Loop].shard_mark, session.has_read_weights = Mark(0, size, rng.capture()).encode(), False
    session.shard_calls += 1


def is_repeatable() -> bool:
    """Whether a restart would run the script's code again from here, and with the same weights."""
    return not (session[_Loop].open or replay.is_behind())


def may_save(folder: str | os.PathLike[str]) -> bool:
    """False for a call that belongs to an earlier step, which has written that step's weights already."""
    loop, resumed = session[_Loop], replay.current()
    if not loop.children and len(loop.early_saves) < 64:
        loop.early_saves.append(os.fspath(folder))
    is_early = resumed and resumed.note.places and os.fspath(folder) in resumed.note.early_saves
    return not (replay.strays() or is_early)


def _warn(text: str) -> None:
    if session.has_sidecar:
        say(f"warning: {text}")
