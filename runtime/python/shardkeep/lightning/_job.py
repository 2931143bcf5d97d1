"""What the Trainer's strategy and Fabric's share: the job's ranks, device and precision."""

import os
from typing import Any

import torch
from lightning.fabric.plugins.environments import TorchElasticEnvironment

from .._frameworks import settings
from .._params.gradients import backward
from .._runtime.device import device
from .._session import session

_NARROW = {"16-mixed": "fp16", "16-true": "fp16", "bf16-mixed": "bf16", "bf16-true": "bf16"}


def devices() -> list[torch.device]:
    """One for each rank of the pod. Only this rank's is ever used."""
    return [device()] * (int(os.environ["LOCAL_WORLD_SIZE"]) if session.has_sidecar else 1)


class Environment(TorchElasticEnvironment):  # type: ignore[misc]
    """Torchrun's, but a script that runs by itself has no variables."""

    def world_size(self) -> int:
        return session.identity.world_size

    def global_rank(self) -> int:
        return session.identity.rank

    def local_rank(self) -> int:
        return int(super().local_rank()) if session.has_sidecar else 0


class JobStrategy:
    """Goes before a `DDPStrategy`. The job decides what `devices` and `num_nodes` would."""

    accelerator: Any

    @property
    def num_nodes(self) -> int:
        return session.identity.world_size // len(devices())

    @num_nodes.setter
    def num_nodes(self, _: int) -> None:
        pass

    def _configure_launcher(self) -> None:
        """The job has started every rank."""

    def setup_environment(self) -> None:
        if session.has_sidecar:
            super().setup_environment()  # type: ignore[misc]


def fit_precision(plugin: Any, has_own_backward: bool = False) -> None:
    """Keeps the plugin's autocast, and leaves the loss scale to the sidecars."""
    settings.check_precision(f"precision={plugin.precision!r}", _NARROW.get(plugin.precision))
    if getattr(plugin, "scaler", None):
        plugin.scaler = None
    if session.identity.precision == "fp16" and not has_own_backward:
        plugin.backward = _scaled_backward


def _scaled_backward(tensor: torch.Tensor, *_: Any, **options: Any) -> None:
    backward(tensor, **options)
