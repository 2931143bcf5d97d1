"""Has the sidecars check that parameters which are trained outside them stay alike on all ranks."""

import contextlib

import torch
from torch import nn
from torch.optim import Optimizer

from .._native import Error
from .._runtime.bits import as_integers
from .._session import session


def report_step(optimizer: Optimizer, *_: object) -> None:
    """Under DDP, or after an all-reduce of the script's own, every rank has applied the same bits."""
    if optimizer in session.optimizers or session.identity.data_world_size == 1:
        return
    # Other tensors are a rank's own, such as an input that it optimizes, or another library has split them.
    parameters = [p for group in optimizer.param_groups for p in group["params"] if type(p) is nn.Parameter]
    gradients = [p.grad for p in parameters if p.grad is not None]
    if not gradients:
        return
    checksum = int(torch.stack([_checksum(g).to(gradients[0].device) for g in gradients]).sum()) % 2**64
    shape, kind = list(parameters[0].shape), type(optimizer).__name__
    what = f"the {kind} of {len(parameters)} parameters whose first has the shape {shape}"
    # A forked process has no part in the job, and a job that has failed says so at the next call.
    with contextlib.suppress(Error):
        session.client.unsharded(what, checksum)


def _checksum(gradient: torch.Tensor) -> torch.Tensor:
    """A sum of integers does not depend on the order, and so on no rank's hardware."""
    values = gradient.detach().coalesce().values() if gradient.is_sparse else gradient.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return as_integers(values).sum(dtype=torch.int64)
