"""A strategy for Lightning's Trainer and Fabric.

`_job` fits DDP's strategy to the job, and `_trainer` and `_fabric` shard in its place. The Trainer's own loop
runs: `_loop` follows it, and `_progress` keeps its state in the sidecars.
"""

import sys
from typing import TYPE_CHECKING, Any

import lightning.fabric
import lightning.pytorch

from .._frameworks import settings
from .._resume import script
from . import _job
from ._fabric import FabricStrategy
from ._trainer import TrainerStrategy

__all__ = ["Strategy"]

if TYPE_CHECKING:
    _Either = Any
else:
    _Either = object


class Strategy(_Either):  # type: ignore[misc]
    """Keeps the state in the sidecars: `Trainer(strategy=Strategy())`, or `Fabric(strategy=Strategy())`.

    The two want different base classes, so it takes on one when it learns which of them it was given to.
    """

    def __init__(self) -> None:
        settings.check_axes("Lightning")
        script.add_package(sys._getframe(1).f_globals.get("__name__", ""))
        self.cluster_environment, self.parallel_devices = _job.Environment(), _job.devices()
        self._accelerator = self._checkpoint_io = self._precision = self._precision_plugin = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "accelerator" and not isinstance(self, _job.JobStrategy):
            is_trainer = isinstance(value, lightning.pytorch.accelerators.Accelerator)
            base: Any = TrainerStrategy if is_trainer else FabricStrategy
            self.__class__ = type(type(self).__name__, (type(self), base), {"__module__": self.__module__})
            base.__init__(self, None, self.__dict__.pop("parallel_devices"), self.cluster_environment)
        super().__setattr__(name, value)


lightning.fabric.strategies.Strategy.register(Strategy)
lightning.pytorch.strategies.Strategy.register(Strategy)
