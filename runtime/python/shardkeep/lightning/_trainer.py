"""The strategy under Lightning's Trainer."""

from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden

from .._frameworks.handover import hand_over
from .._optim.optimizer import thaw_model
from .._params.gradients import has_sharded
from .._resume import loop
from .._session import session
from . import _loop
from ._job import JobStrategy, fit_precision


class TrainerStrategy(JobStrategy, DDPStrategy):  # type: ignore[misc]
    model: Any
    closure: Any = None
    """That of the step that is running."""

    def setup(self, trainer: Any) -> None:
        module, is_fit = self.lightning_module, trainer.state.fn == TrainerFn.FITTING
        fit_precision(self.precision_plugin, is_overridden("backward", module, LightningModule))
        # An evaluation before training leaves it for `fit()`, so that the plan has room for the optimizer.
        if not (is_fit or has_sharded(module)) and session.has_sidecar:
            super().setup(trainer)
            return
        self.accelerator.setup(trainer)
        if is_fit and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        self.precision_plugin.convert_module(module)
        if is_fit:
            _loop.follow(trainer)
            thaw_model(module)
            self.setup_optimizers(trainer)
            hand_over([module], self.optimizers)
        # Only now, since the whole model may not fit there.
        self.model_to_device()
        self.setup_precision_plugin()

    def optimizer_step(self, optimizer: Any, closure: Any, *args: Any, **kwargs: Any) -> Any:
        self.closure = closure
        try:
            return super().optimizer_step(optimizer, closure, *args, **kwargs)
        finally:
            self.closure = None

    def _writes(self) -> bool:
        """Lightning would have every rank gather all that only one of them writes."""
        return bool(self.is_global_zero)

    def lightning_module_state_dict(self) -> Any:
        return self.lightning_module.state_dict(**{} if self._writes() else {"keep_vars": True})

    def optimizer_state(self, optimizer: Any) -> Any:
        return super().optimizer_state(optimizer) if self._writes() else {}

    def save_checkpoint(self, checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        if loop.may_save(filepath):
            super().save_checkpoint(checkpoint, filepath, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        if self.lightning_module is None or not has_sharded(self.lightning_module):
            super().teardown()
            return
        # Lightning would also move the model and the optimizers to the CPU.
        if self._layer_sync and self.lightning_module.trainer.state.fn == TrainerFn.FITTING:
            self.model = self._layer_sync.revert(self.model)
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()
