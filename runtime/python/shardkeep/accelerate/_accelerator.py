"""The Accelerator for a script's own loop."""

import contextlib
import inspect
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

import accelerate
from accelerate.data_loader import DataLoaderAdapter
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import GradientState
from accelerate.utils import ProjectConfiguration
from torch import nn
from torch.optim import Optimizer

from .._frameworks import files, settings
from .._frameworks.handover import hand_over
from .._frameworks.loaders import make_resume
from .._native import Error
from .._resume import kinds, loop, replay, script, writes
from .._resume.lost import Lost
from .._runtime.device import device
from .._session import session
from ._sharding import ShardingAccelerator

# Each argument that would shard the model in another way, with the variable that turns it on.
_OTHER_SHARDING = {
    "deepspeed_plugin": "ACCELERATE_USE_DEEPSPEED",
    "deepspeed_plugins": "ACCELERATE_USE_DEEPSPEED",
    "fsdp_plugin": "ACCELERATE_USE_FSDP",
    "megatron_lm_plugin": "ACCELERATE_USE_MEGATRON_LM",
    "parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG",
    "torch_tp_plugin": "ACCELERATE_USE_PARALLELISM_CONFIG",
}


class _Optimizer(AcceleratedOptimizer):  # type: ignore[misc]
    def step(self, closure: Callable[[], Any] | None = None) -> None:
        # An attribute, so that a step that is run again after a restart gets the same answer.
        self.skipped_before = session.client.clock()[1]
        super().step(closure)
        # As with a GradScaler, schedulers then wait.
        if self.gradient_state.sync_gradients and session.identity.precision == "fp16":
            self._is_overflow = session.client.clock()[1] > self.skipped_before


class Accelerator(ShardingAccelerator):
    """`accelerate.Accelerator`, with the state in the sidecars. A loop over a prepared loader resumes."""

    step: int
    _counted_ranks = 0
    _skips_weights = False
    _optimizers: list[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(accelerate.Accelerator).bind(*args, **kwargs).arguments
        for name, variable in _OTHER_SHARDING.items():
            if given.get(name) or os.environ.get(variable, "").lower() == "true":
                raise Error(f"shardkeep does the sharding; remove {name}, and leave {variable} unset")
        settings.check_axes("Accelerate")
        # Unless it is told to use the CPU, accelerate takes each rank for the only one.
        super().__init__(**given | ({"cpu": True} if device().type == "cpu" else {}))
        job = session.identity
        ranks = (self.process_index, self.num_processes)
        if not settings.is_job_device(self.device) or ranks != (job.rank, job.world_size):
            raise Error(
                f"accelerate is rank {ranks[0]} of {ranks[1]} on {self.device}, but the job has rank "
                f"{job.rank} of {job.world_size} on {device()}; remove cpu=True, and make this Accelerator "
                "before any other, or any PartialState"
            )
        if self.mixed_precision == "fp8":
            raise Error("mixed_precision='fp8' would replace sharded parameters; use 'bf16'")
        settings.check_precision(f"mixed_precision={self.mixed_precision!r}", self.mixed_precision)
        self.scaler = None
        writes.guard()
        script.add_package(sys._getframe(1).f_globals.get("__name__", ""))

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        files.mute_save_pretrained(model)
        return super().prepare_model(model, *args, **kwargs)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        if not isinstance(optimizer, AcceleratedOptimizer):
            hand_over([], [] if optimizer in session.optimizers else [optimizer])
            optimizer = _Optimizer(optimizer, device_placement=False)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        return make_resume(super().prepare_data_loader(*args, **kwargs), accelerator=self)

    def skip_first_batches(self, *args: Any, **kwargs: Any) -> Any:
        return make_resume(super().skip_first_batches(*args, **kwargs), accelerator=self)

    def accumulate(self, *models: nn.Module) -> Any:
        # After a resize, as many samples are another number of batches.
        ranks, self._counted_ranks = self._counted_ranks or self.num_processes, self.num_processes
        self.step = self.step * ranks // self.num_processes
        return super().accumulate(*models)

    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if not session.is_replaying:
            super().log(values, *args, **kwargs)
            settings.report(values)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        if self._skips_weights:
            return {}
        if replay.strays():
            why = (
                "the script uses the get_state_dict() of an earlier step, and would get newer weights; write "
                "it with accelerator.save(), or loop over shardkeep.resumable(range(epochs))"
            )
            return {name: Lost(why) for name in model.state_dict(keep_vars=True)}
        return super().get_state_dict(model, unwrap)

    def save(self, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(f, str | os.PathLike) or loop.may_save(f):
            super().save(obj, f, *args, **kwargs)

    def save_model(self, model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        if loop.may_save(save_directory) and self._writes():
            with files.copies_on_disk(save_directory):
                super().save_model(model, save_directory, *args, **kwargs)

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        project = self.project_configuration
        folder = output_dir
        if project.automatic_checkpoint_naming:
            folder = os.path.join(self.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
        if not loop.may_save(folder):
            project.iteration += 1
            return folder
        is_restarted = replay.recalled() or int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        if project.automatic_checkpoint_naming and is_restarted:
            # The trainer that died may have begun it, and accelerate refuses a folder that exists.
            if self._writes():
                shutil.rmtree(folder, ignore_errors=True)
            self.wait_for_everyone()
        with files.copies_on_disk(folder) if self._writes() else self._without_state():
            return super().save_state(output_dir, *args, **kwargs)

    def _writes(self) -> bool:
        on_each = self.project_configuration.save_on_each_node
        return bool(self.is_local_main_process if on_each else self.is_main_process)

    @contextlib.contextmanager
    def _without_state(self) -> Iterator[None]:
        """Accelerate would have every rank gather all that only one of them writes."""
        optimizers, self._optimizers, self._skips_weights = self._optimizers, [], True
        try:
            yield
        finally:
            self._optimizers, self._skips_weights = optimizers, False

    def load_state(self, input_dir: Any = None, load_kwargs: Any = None, **options: Any) -> None:
        # Accelerate would put a whole copy of the optimizer's state on every GPU.
        options = {"map_location": "cpu", **options}
        with files.loading(input_dir or "the latest save_state()"):
            super().load_state(input_dir, {"mmap": True, **(load_kwargs or {})}, **options)


kinds.STATE_ATTRIBUTES |= {
    Accelerator: (
        "step",
        "_counted_ranks",
        "flag_tensor",
        "gradient_state",
        "project_configuration",
        "_optimizers",
        "_schedulers",
        "_custom_objects",
    ),
    DataLoaderAdapter: ("iteration", "synchronized_generator", "base_dataloader"),
    GradientState: ("sync_gradients",),
    ProjectConfiguration: ("iteration",),
}
