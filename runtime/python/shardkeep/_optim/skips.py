"""Fails a job that has stopped learning because its gradients are not finite."""

import atexit
import json
import os
import sys
from dataclasses import dataclass, field
from typing import NoReturn

from .._runtime.job import fail_at_exit
from .._session import session

LONGEST_RUN = 50
"""So many skipped steps of one optimizer in a row fail the job."""

_Clock = tuple[int, int, float]
"""The step, the skipped steps and the loss scale."""


@dataclass
class _Skips:
    runs: dict[int, int] = field(default_factory=dict)
    """For each optimizer whose last step was skipped, how many in a row were."""
    has_learnt: bool = False
    """Whether this process has seen a step that was not skipped."""


def note_step(optimizer: int, before: _Clock, after: _Clock) -> None:
    skips = session[_Skips]
    if after[1] == before[1]:
        skips.has_learnt = True
        skips.runs.pop(optimizer, None)
    # While the loss scale can still fall, fp16 is only searching for it.
    elif after[2] == before[2]:
        run = skips.runs[optimizer] = skips.runs.get(optimizer, 0) + 1
        # Another slice of the model may have the tensor, and gets a step in which to name it.
        if run > LONGEST_RUN or (run == LONGEST_RUN and _first_tensor()):
            _fail(f"the last {run} steps, up to step {after[0]}, were all skipped")


def watch_exit() -> None:
    atexit.register(_check_exit, session.client.clock(), os.getpid())


def _check_exit(start: _Clock, process: int) -> None:
    # An uncaught exception has said more already.
    if session[_Skips].has_learnt or os.getpid() != process or hasattr(sys, "last_value"):
        return
    steps, skipped, _ = session.client.clock()
    # Of the time before a restart only the counts are known, and every optimizer may have stepped.
    if not skipped or start[1] < start[0] * max(next(session.optimizer_numbers), 1):
        return
    fail_at_exit(lambda: _fail(f"every one of the job's {steps} steps was skipped, so nothing was trained"))


def _first_tensor() -> str | None:
    name: str | None = json.loads(session.client.stats())["non_finite"]
    return name


def _fail(what: str) -> NoReturn:
    first, scale = _first_tensor(), session.client.clock()[2]
    cause = f"the gradient of {first} is the first that is" if first else "a gradient is"
    fix = "torch.autograd.detect_anomaly() finds the operator that makes it so"
    if scale > 1:
        fix = f"fp16's loss scale was still falling, at {scale:.0f}, so train for more steps"
    session.client.fail("NotFinite", f"{what}: {cause} not finite; {fix}")
