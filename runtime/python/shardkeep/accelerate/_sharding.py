"""The calls through which a script, or a Trainer, reaches the model's state."""

from collections.abc import Iterable
from typing import Any, NoReturn

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.optim import Optimizer

from .._frameworks.handover import hand_over
from .._native import Error
from .._params.gradients import ShardedParameter, backward, clip_grad_norm_, has_sharded


class ShardingAccelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Leaves data, autocast and metrics to accelerate, and takes the place of DDP and the GradScaler."""

    def prepare(self, *objects: Any, **options: Any) -> Any:
        models = [one for one in objects if isinstance(one, nn.Module)]
        optimizers = [one for one in objects if isinstance(one, Optimizer)]
        hand_over(models, [o.optimizer if isinstance(o, AcceleratedOptimizer) else o for o in optimizers])
        return super().prepare(*objects, **options)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if self._shards(model):
            hand_over([model], [], trains=not evaluation_mode)
        # That mode means only that the model is not wrapped in DDP.
        return super().prepare_model(
            model, False if has_sharded(model) else device_placement, evaluation_mode=True
        )

    def _shards(self, model: nn.Module) -> bool:
        return True

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        backward(loss / self.gradient_accumulation_steps, **options)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """`p.grad` never has the loss scale."""

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        given = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if norm_type == 2 and all(isinstance(p, ShardedParameter) or not p.requires_grad for p in given):
            return clip_grad_norm_(given, max_norm)
        return nn.utils.clip_grad_norm_(given, max_norm, norm_type)

    def join_uneven_inputs(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(
            "join_uneven_inputs needs DDP, and here every rank must take every step; use even_batches"
        )
