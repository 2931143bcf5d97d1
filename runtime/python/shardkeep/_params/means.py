"""The mean of all ranks' gradients, which the sidecars hold as a sum and a factor."""

from dataclasses import dataclass

import torch

from .._native import Error
from .._runtime import memory
from .._runtime.device import device
from .._runtime.stored import Stored
from .._runtime.watchdog import started
from .._session import session


@dataclass
class Means:
    """What the sidecars know of some gradients, once every rank has ended its backward pass."""

    held: dict[int, tuple[float, float]]
    """For each tensor that any rank has a gradient for: its norm, and the factor that its sum lacks."""
    is_alone: bool
    """Whether other ranks were in another call, and so may have run more backward passes."""

    @classmethod
    def of(cls, tensors: list[Stored]) -> "Means":
        held, is_alone = session.client.inspect([stored.id for stored in tensors], started())
        return cls({tensor: (norm, factor) for tensor, norm, factor in held}, is_alone)

    def norm(self, stored: Stored) -> float:
        return self.held[stored.id][0] if stored.id in self.held else 0.0

    def value(self, stored: Stored) -> torch.Tensor:
        if stored.id not in self.held:
            return torch.zeros_like(stored.layout, dtype=torch.float32, device=device())
        total = memory.read_gradient(stored)
        if total is None:
            raise Error(
                f"another rank's next backward pass changed the gradient of {stored.name} while this one "
                "read it; read it on every rank, or after the last backward pass of a step"
            )
        return total.to(device()).mul_(self.held[stored.id][1])
