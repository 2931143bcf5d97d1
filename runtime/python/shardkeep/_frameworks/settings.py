"""Checks a framework's settings against the job, and passes its metrics on."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from .._native import Error
from .._runtime.device import device
from .._runtime.job import log
from .._session import session

# The job's status has room for few metrics.
_NOT_REPORTED = ("_runtime", "_per_second", "_preparation_time", "_delta", "total_flos")


def check_axes(framework: str) -> None:
    job = session.identity
    if job.data_world_size != job.world_size:
        raise Error(f"{framework} gives every rank the whole model; remove the model axis from processGroups")


def check_precision(setting: str, wanted: str | None) -> None:
    """`wanted` is the narrow type that `setting` asks for, if any."""
    precision = session.identity.precision
    # Only then is the loss scaled.
    if wanted == "fp16" and precision != "fp16":
        raise Error(f"{setting} needs a job with precision: fp16, not {precision}; change one of them")
    if wanted == "bf16" and precision == "fp16":
        raise Error(f"{setting} needs a job with precision: bf16 or fp32, not fp16; change one of them")


def is_job_device(chosen: torch.device) -> bool:
    return chosen.type == device().type and chosen.index in (session.identity.gpu or 0, None)


def report(metrics: Mapping[str, Any]) -> None:
    """Leaves out what the job's status cannot hold, which has still reached the framework's loggers."""
    for name, value in metrics.items():
        if isinstance(name, str) and not name.endswith(_NOT_REPORTED):
            with contextlib.suppress(Error):
                log(**{name: value})
