"""The Trainer's accelerator."""

import math
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..accelerate._sharding import ShardingAccelerator


class TrainerAccelerator(ShardingAccelerator):
    """It shards every model that a subclass prepares, such as a reference or a reward model."""

    trainer: weakref.ref[Any]
    grad_norm = 0.0
    """That of the latest step, before clipping."""

    def _shards(self, model: nn.Module) -> bool:
        # An evaluation before training leaves it for `train()`, so that the plan has room for the optimizer.
        return model is not getattr(self.trainer(), "model", None)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Optimizer:
        return optimizer

    def clip_grad_norm_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        norm = super().clip_grad_norm_(*args, **kwargs)
        self.grad_norm = norm.item()
        return norm

    @property
    def optimizer_step_was_skipped(self) -> bool:
        # The Trainer measures the norm even if it does not clip.
        return not math.isfinite(self.grad_norm)
