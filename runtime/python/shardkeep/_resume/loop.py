"""What the script, the integrations and the optimizers tell the loop, and which iteration a step is in."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from .._history import table as history
from .._session import session
from . import (
    manual,
    nesting,
    passes,
    replay,
    rng,
    script,
    serialize,
    snapshot,
    state,
    stateful,
    trials,
    writes,
)
from .cursor import Cursor, follow_loaders
from .items import Items, SizedItems
from .nesting import Loop
from .nodes import Heap
from .notes import Mark
from .passes import Pass

T = TypeVar("T")


def step() -> int:
    """How many iterations have stepped an optimizer, across restarts."""
    if resumed := replay.current():
        # Without `resumable`, this is how a script finds its place.
        if not resumed.note.places and session.shard_calls:
            replay.catch_up(resumed, Mark.decode(resumed.note.last))
            history.replace_pushes({})
            session[Loop].signs, session[Loop].must_check_signs = resumed.note.signs, True
        resumed.told_step = resumed.told_step if resumed.has_looped else resumed.step
        return resumed.step
    return session.client.clock()[0]


def resumable(iterable: Iterable[T], **named: Any) -> Iterator[T]:
    """Yields the items of `iterable` that have not been trained on yet, with the loop's state as it was.

    A restart finds that state itself. An object that is given by name is kept through its `state_dict()`.
    """
    stateful.check(named)
    script.add_package(sys._getframe(1).f_globals.get("__name__", ""))
    this = Pass(named, Cursor(iterable), called_at=session[Loop].items)
    return SizedItems(this) if this.length else Items(this)


class Iterations:
    """A pass for an integration, which reads its own data and says when each iteration begins.

    It keeps the `named` objects, the sharded models, and what `roots` reach. `has_frames` is for a script
    that calls `step()` itself, and so has variables that live across it.
    """

    def __init__(
        self, named: dict[str, Any], roots: MutableMapping[str, Any], has_frames: bool = False
    ) -> None:
        self._pass = Pass(named, None, roots, has_frames, called_at=session[Loop].items)
        self._has_begun = False

    def advance(self) -> None:
        """Ends the iteration, and begins the next. After a restart the first call puts all state back.

        If the job stopped within an iteration, that one is to be run again. Its steps then change nothing.
        """
        if not self._has_begun:
            self._has_begun = True
            if not nesting.begin(self._pass):
                return nesting.close(self._pass)
        elif self._pass in session[Loop].open:
            nesting.end_iteration(self._pass)
        nesting.count_item(self._pass)

    def end(self) -> None:
        """Ends the last iteration, and the pass."""
        if not self._has_begun:
            self.advance()
        if self._pass in session[Loop].open:
            nesting.end_iteration(self._pass, is_over=True)
            nesting.close(self._pass)

    def abandon(self) -> None:
        """After an exception, ends the pass but not its iteration."""
        if self._pass in session[Loop].open:
            nesting.close(self._pass, is_abandoned=True)


def upcoming_states() -> dict[str, Any]:
    """What the next pass will put back, by name. That is nothing unless the job stopped in it."""
    loop, resumed = session[Loop], replay.current()
    path = [*(this.number for this in loop.open), (loop.open[-1] if loop.open else loop).children]
    if not (resumed and (place := resumed.place_at(path))):
        return {}
    is_last = path == resumed.path and not resumed.note.steps
    states = Mark.decode(resumed.note.last if is_last else place.mark).named[len(path) - 1]
    return {name: serialize.decode(encoded) for name, encoded in states.items() if encoded}


def begin_step(optimizer: Optimizer) -> bool | None:
    """Notes the state at a step, and says whether the step is its iteration's first.

    Returns None if the job has taken the step already. Outside all passes, an iteration ends when an
    optimizer comes round again.
    """
    loop, number = session[Loop], session.optimizers[optimizer]
    trials.end()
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
        nesting.send_note(_mark_step(optimizer, is_first).encode())
    return is_first


def _mark_step(optimizer: Optimizer, is_first: bool) -> Mark:
    loop = session[Loop]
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
    if session[Loop].stepper is None:
        session.client.end_iteration()


def add_model(module: nn.Module, describe: Callable[[int], dict[str, Any]]) -> None:
    """Notes a call of `shard`. After a restart, the module's buffers are put back."""
    model, resumed = session.model_of(module), replay.current()
    state.find_buffers(model, module)
    session[Heap].forget_unused(seen_too=True)
    if session.has_sidecar and session.identity.data_rank == 0:
        state.set_recipe(model.number, describe(model.number))
    if resumed and replay.is_kept(session.shard_calls):
        state.restore_buffers(model, resumed.buffers)
    if session.has_sidecar and not session.shard_calls:
        follow_loaders()
        writes.guard()
        snapshot.note_shard(passes.scopes([], has_frames=True))
        # What a script with no seed draws from here on is then the same after a restart.
        size, saved = session.identity.data_world_size, resumed and resumed.note.shard_mark
        if saved and not session[Loop].children and (mark := Mark.decode(saved)).data_world_size == size:
            rng.restore(mark.random)
        session[Loop].shard_mark, session.has_read_weights = Mark(0, size, rng.capture()).encode(), False
    session.shard_calls += 1


def is_repeatable() -> bool:
    """Whether a restart would run the script's code again from here, and with the same weights."""
    return not (session[Loop].open or replay.is_behind())


def may_save(folder: str | os.PathLike[str]) -> bool:
    """False for a call that belongs to an earlier step, which has written that step's weights already."""
    loop, resumed = session[Loop], replay.current()
    if not loop.children and len(loop.early_saves) < 64:
        loop.early_saves.append(os.fspath(folder))
    is_early = resumed and resumed.note.places and os.fspath(folder) in resumed.note.early_saves
    return not (replay.strays() or is_early)
