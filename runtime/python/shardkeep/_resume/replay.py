"""Takes a restarted script through its passes, to the place that the job goes on from."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from .._history import table as history
from .._native import Error
from .._runtime.job import say
from .._session import session
from . import rng, schedulers, state
from .passes import Pass, start_workers
from .stateful import load_states

T = TypeVar("T")


def saved_loop() -> dict[str, Any]:
    """Empty if the step was taken outside `resumable`."""
    tree, _ = state.recalled() or ({}, {})
    return tree.get("loop") or {}


def _saved_path() -> list[int]:
    return [place["number"] for place in saved_loop().get("passes", [])]


def _is_open(path: list[int]) -> bool:
    return path == _saved_path()[: len(path)]


def states_at(path: list[int]) -> dict[str, Any]:
    return saved_loop()["stateful"][len(path) - 1] if _is_open(path) else {}


def lead_in(path: list[int]) -> None:
    """Has the code before an open pass draw what it drew, since it may shuffle the pass's data."""
    if _is_open(path) and (states := saved_loop()["passes"][len(path) - 1]["start"].get("leadIn")):
        rng.restore(states)


def remainder(passes: list[Pass], iterable: Iterable[T]) -> Iterator[T]:
    """What is left of the last of `passes`. If the step was taken in it, this ends the replay."""
    tree, _ = state.recalled() or ({}, {})
    if not (loop := saved_loop()):
        raise Error(
            f"the job took step {session.client.clock()[0]} outside shardkeep.resumable(), so its place in "
            "the data is unknown; call shardkeep.step() after shard(), and skip that many iterations"
        )
    this, path, wanted = passes[-1], [this.number for this in passes], _saved_path()
    if path > wanted:
        raise missed()
    if not _is_open(path):
        start_workers(iterable)
        return iter(())
    place = loop["passes"][len(path) - 1]
    old_size, size = tree["dataWorldSize"], session.identity.data_world_size
    if path != wanted:
        # The iteration of an outer pass is not over, so it is yielded again.
        return this.skip(iterable, place, place["items"] - 1, checks=old_size == size)
    count = place["items"] if place.get("is_outer") else place["items"] * old_size // size
    # Of a pass that has ended, one item shows whether its data still replays.
    items = this.skip(iterable, place, min(count, 1) if loop["isLast"] else count, checks=old_size == size)
    this.items = count
    _catch_up(passes, tree)
    return iter(()) if loop["isLast"] else items


def missed() -> Error:
    return Error(
        f"the script has gone past the pass in which the job took step {session.client.clock()[0]}; after a "
        "restart it must make the same calls of shardkeep.resumable(), in the same order"
    )


def _catch_up(passes: list[Pass], tree: dict[str, Any]) -> None:
    loop = tree["loop"]
    schedulers.check_named(passes)
    state.compare_settings(tree)
    if names := loop.get("leftOut"):
        say(
            f"warning: only finished passes had {', '.join(names)}, which is not put back; if it is used "
            "again, name it in every call of resumable(), or in one around them all"
        )
    put_back(passes, tree)
    if loop["lags"] is not None and not passes[-1].mends:
        schedulers.catch_up(passes, loop["lags"])
        say(
            f"step {session.client.clock()[0]} was taken, but its iteration had not ended: the rest of it is "
            "skipped, even a break, and LR schedulers are caught up"
        )


def put_back(passes: list[Pass], tree: dict[str, Any]) -> None:
    loop = tree["loop"]
    for this, place, states in zip(passes, loop["passes"], loop["stateful"], strict=True):
        this.set_own(place.get("own", []))
        load_states(this.stateful, states)
    state.catch_up(tree, with_settings=True)
    history.replace_pushes(loop["pushes"])
    _drop_gradients()


def empty_step() -> None:
    """Has the step that is being made change nothing, since the job has taken it already."""
    _drop_gradients()
    history.replace_pushes({})
    session.client.note(session.client.recall())


def _drop_gradients() -> None:
    for optimizer in session.optimizers:
        optimizer.zero_grad()
