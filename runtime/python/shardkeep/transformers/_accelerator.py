"""The calls through which the Trainer, and subclasses of it, reach the model's state."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from accelerate import Accelerator  # type: ignore[import-untyped]
from torch import nn
from torch.optim import Optimizer

from .._params.gradients import ShardedParameter, backward, clip_grad_norm_
from .._shard import shard


class ShardingAccelerator(Accelerator):  # type: ignore[misc]
    """Leaves data, autocast and metrics to accelerate, and takes the place of DDP and the GradScaler."""

    grad_norm = 0.0
    """That of the latest step, before clipping."""

    def prepare(self, *objects: Any, **options: Any) -> Any:
        match objects:
            case (nn.Module() as model, Optimizer() as optimizer, *_):
                shard(model, optimizer)
        return super().prepare(*objects, **options)

    def prepare_model(self, model: nn.Module, device_placement: bool | None = None, **_: Any) -> Any:
        if any(isinstance(parameter, ShardedParameter) for parameter in model.parameters()):
            device_placement = False
        # That mode means only that the model is not wrapped in DDP.
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Optimizer:
        return optimizer

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        backward(loss, **options)

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        norm = clip_grad_norm_(parameters, max_norm, norm_type)
        self.grad_norm = norm.item()
        return norm

    @property
    def optimizer_step_was_skipped(self) -> bool:
        # The Trainer measures the norm even if it does not clip. Asking the sidecar would force a commit.
        return not math.isfinite(self.grad_norm)
