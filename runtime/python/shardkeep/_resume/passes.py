"""The open passes, and the marks that record the trainer's state among them."""

import functools
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Any

from .._history import table as history
from .._params import gradients
from .._params.gradients import ShardedParameter
from .._session import session
from . import bytecode, rng, script, snapshot, state, stateful
from .cursor import Cursor, Position
from .frames import ForLoop, Scope
from .notes import Mark, Place
from .restore import Restore, sharded_parameters
from .serialize import Encoded, encode
from .tally import Tally


@dataclass(eq=False)
class Pass:
    """One call of `resumable`, one loop over a prepared loader, or one loop of an integration."""

    named: dict[str, Any]
    cursor: Cursor[Any] | None
    """An integration reads its own data, and has none."""
    roots: MutableMapping[str, Any] = field(default_factory=dict)
    """What an integration wants searched for state."""
    has_frames: bool = True
    """Whether the script's frames are searched too."""
    called_at: int = 0
    """How many items all passes had yielded by then."""
    yielded_at: int = 0
    number: int = 0
    children: int = 0
    """The passes that have begun in its current iteration."""
    tally: Tally = field(default_factory=Tally)
    """Of its current iteration."""
    items: int = 0
    """How many it has yielded, the current one included."""
    began: int = 0
    """The number of the snapshot at its start."""
    place: Place | None = None
    is_outer: bool = False
    has_stepped: bool = False
    """In its current iteration, and since any pass inside it last did."""
    loop: ForLoop | None = None
    trial: "Trial | None" = None
    """It has one until its first step, if it may turn out to be an evaluation."""

    @functools.cached_property
    def length(self) -> int:
        """Zero if it is not known."""
        try:
            return len(self.cursor.source)  # type: ignore[union-attr, arg-type]
        except Exception:  # Datasets refuse in many ways.
            return 0

    def position(self) -> Encoded:
        position = (
            self.cursor.position() if self.cursor else Position(session.identity.data_world_size, self.items)
        )
        return encode(vars(position))


def share_done(passes: list[Pass]) -> float | None:
    """How much of the outermost pass is done, at the end of the innermost one's iteration."""
    done, iteration = 0.0, 1.0
    for this in passes:
        if not this.length:
            return None if this is passes[0] else done
        iteration /= this.length
        done += (this.items - 1) * iteration
    return done + iteration


@dataclass
class Trial:
    """What a loop over a prepared loader needs in order to become a pass after it has begun."""

    start: Place
    tally: Tally
    """Its parent's, as a restart will have it: with this loop trained, and none of those inside it."""
    warning: str | None = None


def scopes(passes: list[Pass], has_frames: bool) -> list[Scope]:
    # Models come first, so that their parts have the same names whichever variables hold them.
    models = {str(model.number): module for model in session.models if (module := model.module()) is not None}
    roots = [Scope(f"pass {depth}", this.roots, None) for depth, this in enumerate(passes) if this.roots]
    return [Scope("model", models, None), *roots, *(script.scopes() if has_frames else [])]


def counters(passes: list[Pass], has_frames: bool) -> dict[str, dict[str, int]]:
    """What shows which round of the script's own loops has begun an outermost pass."""
    found = {}
    for scope in script.scopes() if has_frames and len(passes) == 1 else ():
        if scope.frame:
            names = sorted(scope.rounds() | bytecode.incremented(scope.frame.f_code))
            found[scope.name] = {n: scope.variables[n] for n in names if type(scope.variables.get(n)) is int}
    return found


def _named(passes: list[Pass]) -> list[dict[str, Any]]:
    loaders = [part for this in passes if this.cursor for part in (this.cursor.source, this.cursor.stateful)]
    return [stateful.kept(this.named, loaders) for this in passes]


def take_mark(passes: list[Pass], has_frames: bool, moment: snapshot.Moment) -> Mark:
    named = _named(passes)
    moment.named = {id(value) for objects in named for value in objects.values()}
    moment.sources = {id(part) for this in passes if this.cursor for part in this.cursor.parts}
    nodes = snapshot.take(scopes(passes, has_frames), moment)
    mark = bare_mark()
    mark.named, mark.nodes = [{**stateful.save(objects)} for objects in named], {**nodes}
    mark.has_read_weights, session.has_read_weights = session.has_read_weights, False
    return mark


def bare_mark() -> Mark:
    """All but the script's own state."""
    step, size = session.client.clock()[0], session.identity.data_world_size
    return Mark(step, size, rng.capture(), state.groups(), gradients=gradients.capture())


def unused_gradients(stepping: Any = None) -> list[int]:
    groups = [group for other in session.optimizers if other is not stepping for group in other.param_groups]
    return [
        p._stored.id for g in groups for p in g["params"] if isinstance(p, ShardedParameter) and p._is_held
    ]


def put_back(mark: Mark, passes: list[Pass], has_frames: bool, script_keeps: tuple[type, ...] = ()) -> None:
    is_resized = mark.data_world_size != session.identity.data_world_size
    if mark.nodes or mark.gradients is not None:  # Version 1 has neither.
        Restore(mark.nodes, is_resized, script_keeps).run(scopes(passes, has_frames))
    for objects, states in zip(_named(passes), mark.named, strict=False):
        stateful.load(objects, states)
    state.restore_groups(mark.groups, sharded_parameters())
    history.replace_pushes(mark.pushes)
    rng.restore(mark.random)
