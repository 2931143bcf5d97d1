"""Checks that a restarted loop with no `resumable` has skipped the steps that the job has taken."""

from typing import Any

from .._session import session
from . import samples, script
from .lost import stop
from .notes import Signs

_TARGET = "for "


def signs(is_first: bool) -> Signs:
    counters = {}
    for scope in script.scopes():
        targets = scope.loop_targets()
        for name, value in scope.variables.items() if scope.frame else ():
            if name in targets:
                counters[f"{_TARGET}{scope.name}.{name}"] = samples.digest(value)
            elif type(value) is int:
                counters[f"{scope.name}.{name}"] = value
    rates = [
        float(group.get("lr") or 0) for optimizer in session.optimizers for group in optimizer.param_groups
    ]
    has_written, session.has_written = session.has_written and not is_first, False
    return Signs(counters, rates, has_written)


def check(first: Signs, last: Signs, now: Signs) -> None:
    """Takes the signs at the job's first step, at its last, and at the first since the restart."""
    if has_started_over(first.counters, last.counters, now.counters):
        refuse()
    if last.has_written:
        stop(
            "the loop writes to the job's state between steps, and the restart has skipped that; loop over "
            "shardkeep.resumable(loader)"
        )
    if first.rates != last.rates and now.rates == first.rates:
        stop(
            "the learning rate has gone back to that of the first step; loop over "
            "shardkeep.resumable(loader), which puts schedulers back, or compute it from shardkeep.step()"
        )


def has_started_over(first: dict[str, Any], last: dict[str, Any], now: dict[str, Any]) -> bool:
    """The variables of `for` statements tell best. Others may hold `step()` only to log it."""
    moved = [name for name in first if last.get(name) != first[name]]
    targets = [name for name in first if name.startswith(_TARGET)]
    telling = [name for name in targets if name in moved] or moved or targets or list(first)
    return bool(telling) and all(now.get(name) == first[name] for name in telling)


def refuse() -> None:
    stop(
        "the script's next step would train on data from before it; loop over shardkeep.resumable(loader), "
        "or skip shardkeep.step() iterations"
    )
