"""Counts the steps of LR schedulers, to make up those of an iteration that a crash has cut short."""

import warnings
from typing import Any

from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, ReduceLROnPlateau

from .. import _torch
from .._runtime.job import say
from .._session import session
from .passes import Pass


def counts(passes: list[Pass]) -> dict[str, int]:
    return {name: _count(scheduler) for name, scheduler in _named(passes).items()}


def _count(scheduler: LRScheduler) -> int:
    if isinstance(scheduler, ChainedScheduler):
        return _count(_torch.chained_schedulers(scheduler)[0])
    return int(getattr(scheduler, "last_epoch", 0))


def _named(passes: list[Pass]) -> dict[str, LRScheduler]:
    """Each once. One that steps on a metric cannot be caught up."""
    found = {
        id(value): ("../" * (len(passes) - depth) + name, value)
        for depth, this in enumerate(passes, 1)
        for name, value in this.stateful.items()
        if isinstance(value, LRScheduler) and not isinstance(value, ReduceLROnPlateau)
    }
    return dict(found.values())


def catch_up(passes: list[Pass], lags: dict[str, int]) -> None:
    with warnings.catch_warnings():
        # PyTorch has seen no step of the optimizer.
        warnings.simplefilter("ignore")
        for name, scheduler in _named(passes).items():
            for _ in range(lags.get(name, 0)):
                scheduler.step()


def check_named(passes: list[Pass]) -> None:
    """A scheduler leaves `initial_lr` in its optimizer's groups."""
    named = [value for this in passes for value in this.stateful.values()]
    # A named object may keep a scheduler's state in its own.
    inner = [part for value in named for part in getattr(value, "__dict__", {}).values()]
    holders: list[Any] = [*named, *(part for part in inner if isinstance(part, LRScheduler))]
    for optimizer, number in session.optimizers.items():
        is_named = any(getattr(holder, "optimizer", None) is optimizer for holder in holders)
        if not is_named and any("initial_lr" in group for group in optimizer.param_groups):
            say(
                f"warning: optimizer {number} has an LR scheduler that is not put back, and may start again; "
                "name it, as in resumable(loader, scheduler=scheduler)"
            )
