"""This process's place in the job, and its connection to the sidecar."""

import atexit
import faulthandler
import functools
import json
import os
import signal
from typing import Any, SupportsFloat

from .._native import MAX_METRIC_NAME_BYTES, MAX_METRICS, SOCKET_VARIABLE, Client, Error, Identity

_metric_names: set[str] = set()


def _sidecar() -> tuple[str | None, int]:
    """The socket and the local rank. With no socket, this process runs a private runtime."""
    if socket := os.environ.get(SOCKET_VARIABLE):
        return socket, int(os.environ["LOCAL_RANK"])
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise Error(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']} but there is no sidecar, so each process would train "
            "alone; start the script with `shardkeep run` or in a TrainingJob, not with torchrun"
        )
    return None, 0


def has_sidecar() -> bool:
    """Without one, nothing outlives this process."""
    return _sidecar()[0] is not None


@functools.cache
def identity() -> Identity:
    return Identity(*_sidecar())


@functools.cache
def client() -> Client:
    connected = Client(*_sidecar())
    atexit.register(connected.leave)
    if has_sidecar():
        # The launcher sends it at a step timeout. Other processes ignore it.
        faulthandler.register(signal.SIGURG, 2, chain=True)
    return connected


def rank() -> int:
    """This trainer's number in the job."""
    return identity().rank


def world_size() -> int:
    """The number of trainers in the job."""
    return identity().world_size


def data_rank() -> int:
    """Which share of the data this trainer takes. Ranks along a `model` axis take the same."""
    return identity().data_rank


def data_world_size() -> int:
    """The number of shares into which the data is split."""
    return identity().data_world_size


def log(**metrics: SupportsFloat) -> None:
    """Reports numbers, or tensors of one element. Rank 0's latest values reach the job's status."""
    values = [(name, _number(name, value)) for name, value in metrics.items()]
    for name in metrics.keys() - _metric_names:
        if not 0 < len(name.encode()) <= MAX_METRIC_NAME_BYTES:
            raise Error(f"the metric name {name!r} must be 1 to {MAX_METRIC_NAME_BYTES} bytes long")
    if len(_metric_names | metrics.keys()) > MAX_METRICS:
        raise Error(f"a job can log {MAX_METRICS} metrics, and {sorted(metrics)} would make more; log fewer")
    _metric_names.update(metrics)
    client().log(values)


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"the metric {name!r} must be a single number: {error}") from None


def stats() -> dict[str, Any]:
    """This rank's counters: traffic, evictions, memory, skipped steps, and the condition of each chunk."""
    _, skipped_steps, loss_scale = client().clock()
    return {"skipped_steps": skipped_steps, "loss_scale": loss_scale, **json.loads(client().stats())}
