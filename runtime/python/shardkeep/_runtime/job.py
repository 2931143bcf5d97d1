"""This process's place in the job, and what it reports."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn, SupportsFloat

from .._native import MAX_METRIC_NAME_BYTES, MAX_METRICS, Error
from .._session import session


def rank() -> int:
    """This trainer's number in the job."""
    return session.identity.rank


def world_size() -> int:
    """The number of trainers in the job."""
    return session.identity.world_size


def data_rank() -> int:
    """Which share of the data this trainer takes. Ranks along a `model` axis take the same."""
    return session.identity.data_rank


def data_world_size() -> int:
    """The number of shares into which the data is split."""
    return session.identity.data_world_size


def say(text: str) -> None:
    if rank() == 0:
        print(f"shardkeep: {text}", file=sys.stderr, flush=True)


def fail_at_exit(fail: Callable[[], NoReturn]) -> NoReturn:
    """In an `atexit` function, the exception that `fail` raises would leave the exit code at 0."""
    try:
        fail()
    except Error as error:
        print(f"shardkeep.Error: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(1)


def log(**metrics: SupportsFloat) -> None:
    """Reports numbers, or tensors of one element. Rank 0's latest values reach the job's status."""
    values = [(name, _number(name, value)) for name, value in metrics.items()]
    for name in metrics.keys() - session.metric_names:
        if not 0 < len(name.encode()) <= MAX_METRIC_NAME_BYTES:
            raise Error(f"the metric name {name!r} must be 1 to {MAX_METRIC_NAME_BYTES} bytes long")
    if len(session.metric_names | metrics.keys()) > MAX_METRICS:
        raise Error(f"a job can log {MAX_METRICS} metrics, and {sorted(metrics)} would make more; log fewer")
    session.metric_names.update(metrics)
    session.client.log(values)


def report_done(share: float | None) -> None:
    """Says how much of the training is done, from 0 to 1, so that the time left can be shown."""
    if share is not None and session.has_sidecar and rank() == 0:
        session.client.report_done(share)


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"the metric {name!r} must be a single number: {error}") from None


def stats() -> dict[str, Any]:
    """This rank's counters: traffic, evictions, memory, skipped steps, and the condition of each chunk."""
    _, skipped_steps, loss_scale = session.client.clock()
    return {"skipped_steps": skipped_steps, "loss_scale": loss_scale, **json.loads(session.client.stats())}
