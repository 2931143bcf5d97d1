"""The strategy under Fabric, where the script has the loop."""

import contextlib
import copy
import functools
import os
from typing import Any

from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.utilities.apply_func import convert_tensors_to_scalars
from lightning.fabric.wrappers import _FabricDataLoader
from torch import nn
from torch.optim import Optimizer

from .._frameworks import files, settings
from .._frameworks.handover import hand_over
from .._frameworks.loaders import make_resume
from .._resume import kinds, loop, writes
from .._session import session
from ._job import JobStrategy, fit_precision

kinds.STATE_ATTRIBUTES[_FabricDataLoader] = ("_num_iter_calls", "_dataloader")


class _AlwaysSummed:
    """Gradients go to the sidecars as they are made, so there is nothing to put off."""

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class FabricStrategy(JobStrategy, DDPStrategy):  # type: ignore[misc]
    def setup_environment(self) -> None:
        fit_precision(self.precision)
        self._backward_sync_control = _AlwaysSummed()
        _follow_logs()
        writes.guard()
        super().setup_environment()

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> tuple[nn.Module, list[Optimizer], Any]:
        files.mute_save_pretrained(module)
        hand_over([module], optimizers)
        return module, optimizers, scheduler

    def setup_module(self, module: nn.Module) -> nn.Module:
        return self.setup_module_and_optimizers(module, [])[0]

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        hand_over([], [optimizer])
        return optimizer

    def process_dataloader(self, dataloader: Any) -> Any:
        return make_resume(copy.copy(dataloader))

    def save_checkpoint(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if not loop.may_save(path):
            return
        if not self.is_global_zero:
            # Fabric would have every rank gather all that only one of them writes.
            state = {key: part for key, part in state.items() if not isinstance(part, nn.Module | Optimizer)}
        with files.copies_on_disk(os.path.dirname(path)):
            super().save_checkpoint(path, state, *args, **kwargs)

    def load_checkpoint(self, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> Any:
        # With no `state` to fill, the script needs the result.
        with files.loading(path) if state else contextlib.nullcontext():
            return super().load_checkpoint(path, state, *args, **kwargs)
        return {}


@functools.cache
def _follow_logs() -> None:
    """Fabric does not show its strategy what is logged."""
    stock = Fabric.log_dict

    @functools.wraps(stock)
    def log_dict(fabric: Any, metrics: Any, step: int | None = None) -> None:
        if isinstance(fabric.strategy, FabricStrategy):
            if session.is_replaying:
                return
            settings.report(metrics := convert_tensors_to_scalars(metrics))
        stock(fabric, metrics, step)

    Fabric.log_dict = log_dict
