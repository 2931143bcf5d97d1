"""Takes a restarted script to the place that the job goes on from. Until then, it changes nothing outside."""

import atexit
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from .._params import gradients
from .._runtime.job import fail_at_exit, say
from .._session import session
from . import bytecode, frames, passes, restore, rng, script, state
from .cursor import ANOTHER_JOB, OWN_CHECKPOINT, Position, differs, start_workers
from .lost import stop
from .nodes import Heap
from .notes import Mark, Note, Place
from .passes import Pass
from .serialize import Encoded, decode


@dataclass
class Replay:
    """What this process goes on from."""

    note: Note
    buffers: dict[str, torch.Tensor]
    step: int
    """As the script saw it at the point that it has reached again."""
    has_looped: bool = False
    has_guessed: bool = False
    """Whether the script has gone on after a skipped pass without the values that this had left."""
    collectors: set[tuple[CodeType, int]] = field(default_factory=set)
    """The comprehensions in which it has."""
    has_strayed: bool = False
    """Whether it has gone without a value or a file of its first run, since the state was last put back."""
    told_step: int | None = None
    """What `step()` has answered before the first pass."""
    steps_left: int | None = None
    """Once the script is at the last place, how many of its steps the job has taken already."""
    unused_gradients: set[int] = field(default_factory=set)
    caught_up_at: int = 0
    """`Backwards.occasions` then."""
    settle: Callable[[], None] = lambda: None
    """Judges the files that the script has open, before the state is put back."""
    at_catch_up: list[Callable[[], None]] = field(default_factory=list)

    @property
    def path(self) -> list[int]:
        return [place.number for place in self.note.places]

    def place_at(self, path: list[int]) -> Place | None:
        is_open = self.steps_left is None and path and path == self.path[: len(path)]
        return self.note.places[len(path) - 1] if is_open else None

    def trained_within(self, parent: list[int]) -> list[list[int]]:
        """`Tally.trained` of the pass with that path, in the iteration that the job had reached."""
        place = self.place_at([*parent, *self.path[len(parent) :][:1]])
        return place.trained if place and len(self.path) > len(parent) else []


@functools.cache
def recalled() -> Replay | None:
    """None if the job is new."""
    if not session.is_replaying:
        return None
    step = session.client.clock()[0]
    atexit.register(_check_exit)
    return Replay(*Note.decode(session.client.recall(), step), step)


def current() -> Replay | None:
    """None once the script has caught up."""
    return recalled() if session.is_replaying else None


def is_behind() -> bool:
    """Whether the code that is running belongs to a step before the job's, and comes after the first pass."""
    return bool((replay := current()) and replay.has_looped)


def strays() -> bool:
    """`is_behind`, for a call that then does something else than it did the first time."""
    if (replay := current()) and replay.has_looped:
        replay.has_strayed = True
    return is_behind()


def is_exact() -> bool:
    """Whether the script has seen only what it saw the first time, since the state was last put back."""
    return not (session.has_read_weights or ((replay := current()) and replay.has_strayed))


def _check_exit() -> None:
    # An uncaught exception has said more already.
    if not (replay := current()) or hasattr(sys, "last_value"):
        return
    # One with no loop may only evaluate.
    if not replay.has_looped:
        return say(f"warning: the script ends with the weights of step {replay.step}; any load was ignored")
    why = (
        "the script has ended before its loop was back there; if code between passes ended it, as early "
        "stopping can, loop over shardkeep.resumable(range(epochs)); "
    )
    fail_at_exit(lambda: stop(why + ANOTHER_JOB))


def is_kept(shard_call: int) -> bool:
    """Whether the sidecars have newer values of that call's parameters than the script can have."""
    replay = current()
    return replay is not None and shard_call < replay.note.shard_calls


def lacks_raw_tensors() -> bool:
    """Under version 1 of the loop state, each trainer had the integer parameters, and no checkpoint did."""
    replay = current()
    return replay is not None and replay.note.version == 1


def _refuse_read() -> None:
    """Whole weights that are handed to code of an earlier step could be written over that step's files."""
    running = [scope.frame for scope in frames.scopes(script.is_script) if scope.frame]
    if running and may_write_weights(running[-1].f_code, running[-1].f_lineno) and strays():
        stop(
            f"line {running[-1].f_lineno} of {running[-1].f_code.co_filename} takes the state_dict() of an "
            "earlier step, and would get newer weights; save with shardkeep.save(), or loop over "
            "shardkeep.resumable(range(epochs)) and take it at the end of an iteration"
        )


def may_write_weights(code: CodeType, line: int) -> bool:
    """Not if the line loads them into another model, or its function only averages: those are put back."""
    names = bytecode.names_on_line(code, line)
    if "save_pretrained" in names:
        return True
    averages = {"lerp_", "mul_", "copy_"} & {*code.co_names} and not any("save" in n for n in code.co_names)
    return "state_dict" in names and "load_state_dict" not in names and not averages


def begin(replay: Replay, open_: list[Pass], has_frames: bool) -> bool:
    """Takes the innermost pass to where it was. Returns False if it had ended."""
    this, path = open_[-1], [this.number for this in open_]
    if not replay.note.places:
        stop(
            "that step was taken outside shardkeep.resumable(), so its place in the data is unknown; call "
            "shardkeep.step() after shard(), and skip that many iterations"
        )
    if not replay.has_looped:
        replay.has_looped, session.before_read = True, _refuse_read
        session[Heap].tick = max(session[Heap].tick, replay.note.tick)
        first = replay.note.places[0]
        replay.step = Mark.decode(first.lead_in or first.start).step
    replay.settle()
    if replay.steps_left is not None:
        return True
    if path > replay.path:
        missed()
    if not (place := replay.place_at(path)):
        start_workers(this.cursor and this.cursor.source)
        return False
    if place.problem:
        stop(place.problem)
    if replay.collectors and replay.collectors & _collectors():
        stop(
            "a comprehension has collected results from passes that a restart skips; use a plain `for`, and "
            "keep the results in a variable"
        )
    start, position = Mark.decode(place.start), Position(**decode(place.position))
    # The script has just run the code before this pass, and has got the same values, or its new settings.
    keeps: tuple[type, ...] = (object,) if place.lead_in or not place.number else ()
    is_resized = start.data_world_size != session.identity.data_world_size
    if start.has_read_weights or replay.has_guessed:
        keeps = (str, int) if keeps and (is_resized or path == [0]) else ()
    moved = _moved_counters(place, is_resized)
    _put_back(replay, start, open_, has_frames, () if moved else keeps)
    for scope, name, value in moved:
        scope.assign(name, value)
    this.began, this.place, this.is_outer = session[Heap].tick, place, place.is_outer

    is_last, size = path == replay.path, session.identity.data_world_size
    count = None
    if position.data_world_size != size:
        count = position.share(size) if is_last and not place.is_outer and this.cursor else position.items
    this.items = position.items if count is None else count
    mark = Mark.decode(replay.note.last if is_last and not replay.note.steps else place.mark)
    if this.cursor and position.items:
        this.cursor.go_to(position, "the data of this pass", count, place.is_over)
    _put_back(replay, mark, open_, has_frames)
    if is_last:
        replay.steps_left = replay.note.steps
        if not replay.steps_left:
            for optimizer in session.optimizers:
                optimizer.zero_grad()
            catch_up(replay, mark)
    return not place.is_over


def _collectors() -> set[tuple[CodeType, int]]:
    return {one for scope in script.scopes() for one in scope.collectors()}


def _moved_counters(place: Place, is_resized: bool) -> list[tuple[frames.Scope, str, int]]:
    """Those to set back. A script that has loaded a checkpoint of its own starts counting from there."""
    moved = []
    for scope in script.scopes() if place.counters else ():
        for name, value in place.counters.get(scope.name, {}).items():
            if type(now := scope.variables.get(name)) is not int or now == value:
                continue
            if name in scope.rounds():
                stop(f"the pass that had begun with {name} = {value} now begins with {now}; {OWN_CHECKPOINT}")
            moved.append((scope, name, value))
    return [] if is_resized else moved


def _put_back(
    replay: Replay, mark: Mark, open_: list[Pass], has_frames: bool, keeps: tuple[type, ...] = ()
) -> None:
    hook, session.before_read = session.before_read, None
    passes.put_back(mark, open_, has_frames, keeps)
    replay.step, session.before_read, session.has_read_weights = mark.step, hook, False
    replay.has_strayed = False


def after_skipped(replay: Replay, this: Pass, open_: list[Pass]) -> None:
    """The script goes on after a pass that had ended before the restart."""
    place = replay.place_at([*(parent.number for parent in open_), this.number + 1])
    if place and place.lead_in:
        return _put_back(replay, Mark.decode(place.lead_in), open_, this.has_frames)
    replay.has_guessed = replay.has_strayed = True
    replay.collectors |= _collectors()
    if loop := this.cursor and frames.asking_loop():
        marks = [mark for place in replay.note.places for mark in (place.lead_in, place.mark) if mark]
        for scope in script.scopes():
            if id(scope.frame) == loop.frame:
                restore.fill_in(scope, loop.statement.assigned, [Mark.decode(mark).nodes for mark in marks])


def missed() -> None:
    stop(
        "the script has gone past the place of that step; after a restart it must make the same calls of "
        "shardkeep.resumable(), in the same order"
    )


def where(open_: list[Pass]) -> list[tuple[int, int, int | None]]:
    return [(this.number, this.items, this.cursor.last_digest if this.cursor else None) for this in open_]


def repeat_step(replay: Replay, open_: list[Pass], has_frames: bool, opens_iteration: bool) -> None:
    """The job has taken this step already. At the last such step, the state noted there is put back."""
    replay.step += opens_iteration
    if replay.steps_left is None:
        return
    replay.steps_left -= 1
    if replay.steps_left:
        return
    mark, noted = Mark.decode(replay.note.last), replay.note.where
    if noted is not None and mark.data_world_size == session.identity.data_world_size:
        if [entry[:2] for entry in noted] != [entry[:2] for entry in where(open_)]:
            stop("with the newer weights, the script takes that step at another point of its loop")
        for this, (_, items, digest) in zip(open_, noted, strict=True):
            if this.cursor and not this.cursor.matches(digest):
                stop(differs("the data of this pass", items - 1))
    replay.settle()
    _put_back(replay, mark, open_, has_frames)
    catch_up(replay, mark)


def catch_up(replay: Replay, mark: Mark) -> None:
    """Ends the replay."""
    rng.restore(mark.random)
    for model in session.models:
        state.restore_buffers(model, replay.buffers)
    if mark.gradients is not None:
        gradients.restore(mark.gradients)
    state.compare_settings(replay.note.first_settings)
    session[gradients.Backwards].occasions += 1
    replay.unused_gradients, replay.caught_up_at = (
        {*mark.unused_gradients},
        session[gradients.Backwards].occasions,
    )
    replay.buffers, replay.note.last = {}, Encoded(b"")
    session.is_replaying, session.before_read = False, None
    while replay.at_catch_up:
        replay.at_catch_up.pop()()


def check_gradients(optimizer: Any) -> None:
    """Stops if the optimizer is about to use gradients from before the restart."""
    replay = recalled()
    if not (replay and replay.unused_gradients) or script.is_transient(optimizer):
        return
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if (
            isinstance(parameter, gradients.ShardedParameter)
            and parameter._stored.id in replay.unused_gradients
        ):
            if parameter._cleared_at < replay.caught_up_at:
                stop(
                    f"the gradient of {parameter._stored.name} was computed before another optimizer's "
                    "step, and is gone; to go on with other gradients, call shardkeep.transient(optimizer)"
                )
            replay.unused_gradients.remove(parameter._stored.id)
