"""Says which parameters the slices of a `model` axis have in common."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._native import Error
from .._session import session

Replicated = Iterable[torch.Tensor | nn.Module | str]


@dataclass
class Sharing:
    is_replica: bool = False
    """Whether a slice before this one has the same values."""
    spans_slices: bool = False
    """Whether every slice has it, or a part of it."""


def find(model: nn.Module, replicated: Replicated | None) -> dict[torch.Tensor, Sharing]:
    """For those that any other slice has. Every rank must call it."""
    job, found = session.identity, {}
    slices = job.world_size // job.data_world_size
    dtensors: list[Any] = [p for p in model.parameters() if _torch.is_dtensor(p)]
    if dtensors:
        from . import distributed

        for parameter in dtensors:
            distributed.check_mesh(parameter.device_mesh)
            found[parameter] = Sharing(
                distributed.is_replica(parameter), parameter.device_mesh.size() == slices
            )
    copies: dict[torch.Tensor, Sharing]
    if dtensors and replicated is None:
        # `parallelize_module` leaves the same copy of all other parameters on each rank of its mesh.
        mesh = max((parameter.device_mesh for parameter in dtensors), key=lambda mesh: mesh.size())
        copies = dict.fromkeys(model.parameters(), Sharing(any(mesh.get_coordinate()), mesh.size() == slices))
    else:
        copies = dict.fromkeys(_listed(model, replicated or ()), Sharing(job.slice > 0, True))
    return copies | found


def _listed(model: nn.Module, replicated: Replicated) -> list[torch.Tensor]:
    known: dict[Any, Any] = dict(model.named_modules(remove_duplicate=False))
    known |= dict(model.named_parameters(remove_duplicate=False))
    members = set(map(id, known.values()))
    listed: list[Any] = []
    for item in [replicated] if isinstance(replicated, str | torch.Tensor | nn.Module) else replicated:
        part = known.get(item) if isinstance(item, str) else item
        if id(part) not in members:
            shown = repr(item) if isinstance(item, str) else f"a {type(item).__name__}"
            raise Error(f"replicated= has {shown}, which is no parameter or module of the model")
        listed += [*part.parameters()] if isinstance(part, nn.Module) else [part]
    return listed
