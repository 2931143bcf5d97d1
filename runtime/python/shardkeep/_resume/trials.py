"""A loop over a framework's prepared loader is on trial at first, and becomes a pass only when it steps.

So a restart skips the loops that trained, and runs evaluations again.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from .._session import session
from . import frames, nesting, replay, script
from .cursor import Cursor
from .items import Items
from .nesting import Loop
from .passes import Pass, Trial
from .tally import has

T = TypeVar("T")


def prepared(loader: Iterable[T], plain: Callable[[], Iterator[T]], roots: dict[str, Any]) -> Iterator[T]:
    """What `iter(loader)` gives if a loop over it is to resume. `plain` gives the loader's own iterator."""
    loop, asking = session[Loop], frames.asking_loop()
    may_train = session.has_sidecar and session.optimizers and torch.is_grad_enabled()
    # A cursor keeps the place itself. With `next`, the script has a loop of its own, which starts again.
    if not (may_train and asking and script.is_script(asking.module)) or frames.is_called_by(
        Cursor.__module__
    ):
        yield from plain()
        return
    parent = nesting.innermost()
    key, this = parent.tally.count(loader), Pass({}, Cursor(loader), roots, called_at=loop.items)
    if not (resumed := replay.current()):
        this.trial = Trial(
            nesting.first_place(this, [*loop.open, this], True), parent.tally.with_trained(key)
        )
    elif has(resumed.trained_within([one.number for one in loop.open]), key):
        parent.tally = parent.tally.with_trained(key)
    else:
        nesting.take_baseline([*loop.open, this], True)
        yield from plain()
        return
    yield from Items(this)


def end() -> None:
    """At a step, the innermost loop on trial becomes a pass. Of loaders in one `for`, the first does."""
    running = [one for one in session[Loop].on_trial if one.loop and one.loop.is_running()]
    session[Loop].on_trial.clear()
    this = next((one for one in running if one.loop == running[-1].loop), None)
    if this and (trial := this.trial):
        nesting.innermost().tally, this.trial, this.items = trial.tally, None, this.items - 1
        nesting.set_place(this, nesting.open_pass(this)(trial.start))
        nesting.count_item(this)
        if trial.warning:
            nesting.warn(trial.warning)
