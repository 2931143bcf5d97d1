"""Follows the Trainer's loop, around any subclass's own methods.

A call of `train()` is one resumable pass, in which an iteration runs from one fetch of batches to the next.
An evaluation or a save needs the new weights, and so commits the step before its iteration has ended. After a
crash there, the iteration is run again, and its step changes nothing.
"""

import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput

from .._frameworks.variables import Variables, assigned_attributes
from .._io.save import Streamer
from .._native import Error
from .._optim.optimizer import thaw_model
from .._resume import kinds, loop
from .._runtime.job import report_done, say
from .._session import session
from .._shard import shard
from . import _arguments
from ._accelerator import TrainerAccelerator
from ._progress import Batches, Place, Progress

# An override of a method that is not there would silently never run.
for _hook in ("_init_training_state", "_run_epoch", "_finalize_training", "get_resumed_dataloader"):
    if not hasattr(transformers.Trainer, _hook):
        raise Error(
            f"the Trainer of transformers {transformers.__version__} has no {_hook}; "
            "install 5.27, which needs Python 3.11"
        )


class _Bystander(Streamer):
    def write(self, *_: Any, **__: Any) -> None:
        """Another rank writes these files."""


class Loop(transformers.Trainer):
    model: torch.nn.Module
    _progress: Progress
    _iterations: loop.Iterations | None = None
    _is_restarting = False
    """Whether `train()` has yet to find the place that the job had reached."""

    def __init__(self, *args: Any, weights: str | os.PathLike[str] | None = None, **kwargs: Any) -> None:
        """`weights` streams the values of a model that was built under `empty_weights()`."""
        if weights is not None:
            model = args[0] if args else kwargs.get("model")
            if not isinstance(model, torch.nn.Module):
                raise Error(
                    "weights= fills the model that is given; build it under shardkeep.empty_weights()"
                )
            # Before a subclass can wrap it in adapters, or run it.
            shard(model, kwargs.get("optimizers", (None,))[0], weights=weights)
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        _arguments.check(self.args)
        _arguments.join_job(self.args)
        super().create_accelerator_and_postprocess()
        # Transformers has no hook for the class.
        self.accelerator.__class__ = TrainerAccelerator
        self.accelerator.scaler, self.accelerator.trainer = None, weakref.ref(self)

    def _validate_args(self) -> None:
        super()._validate_args()
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            _arguments.check_optimizer(self.args)
        if self.args.load_best_model_at_end and self.args.world_size > 1:
            _arguments.check_output_is_shared(self.args)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        self._thaw()
        return super().create_optimizer(*args, **kwargs)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        # A subclass may have a `create_optimizer` of its own.
        self._thaw()
        return super()._prepare_for_training(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _thaw(self) -> None:
        if self.optimizer is None:
            thaw_model(self.model)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._progress, self._is_restarting = Progress(self), session.is_replaying
        if self._is_restarting:
            # What the sidecars have is newer, and the crash may have left a checkpoint half written.
            args = (None, *args[1:]) if args else args
            kwargs.pop("resume_from_checkpoint", None)
        try:
            return super().train(*args, **kwargs)
        finally:
            if self._iterations:
                self._iterations.abandon()
            self._iterations = None

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise Error("hyperparameter_search would hold every trial's model until the end; run a job per trial")

    def _loop(self) -> loop.Iterations:
        if self._iterations is None:
            named = {"trainer": self._progress, "scheduler": self.lr_scheduler}
            self._iterations = loop.Iterations(named, self._variables())
        return self._iterations

    def _variables(self) -> Variables:
        """What subclasses have added, and the callbacks. `Progress` has the state of transformers' own."""
        stock = assigned_attributes(Loop)
        whole: dict[str, Any] = {}
        opened: dict[str, tuple[Any, Any]] = {"self": (self, stock)}
        for callback in self.callback_handler.callbacks:
            kind = type(callback)
            if kinds.is_own(kind):
                whole[f"{kind.__name__}{len(whole)}"] = callback
            elif not (kind.__module__.startswith("transformers.") or isinstance(callback, ExportableState)):
                opened[f"{kind.__name__}{len(opened)}"] = callback, ()
        return Variables(whole, opened)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        start = super()._init_training_state(*args, **kwargs)
        if not self._is_restarting:
            return start
        # Callbacks expect the state in on_train_begin, before the pass can start.
        if saved := loop.upcoming_states().get("trainer"):
            self._progress.load_state_dict(saved)
        else:
            say("this call of train() had ended before the restart, so it does nothing")
            self._progress.place.is_over = True
        place = self._progress.place
        return self.state.num_train_epochs if place.is_over else place.epoch, 0

    def _evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        # eval_on_start was done at the real start.
        return {} if self._is_restarting else super()._evaluate(*args, **kwargs)

    def _run_epoch(self, **run: Any) -> None:  # type: ignore[override]
        progress, loader = self._progress, run["train_dataloader"]
        if not self._is_restarting:
            is_resumed = run["epoch"] == run["epochs_trained"] and run["resume_from_checkpoint"] is not None
            progress.place = Place(run["epoch"], run["steps_trained_in_current_epoch"] if is_resumed else 0)
            progress.batches = Batches(loader)
        if progress.place.skipped:
            loader = super().get_resumed_dataloader(loader, progress.place.skipped)
        progress.batches.loader = loader
        if self._is_restarting:
            # It skips only if it is given a checkpoint.
            done = progress.place.skipped + progress.batches.count
            run |= {"steps_trained_in_current_epoch": done, "resume_from_checkpoint": ""}
        super()._run_epoch(**run | {"train_dataloader": progress.batches})  # type: ignore[no-untyped-call]
        if self._is_restarting:
            # After a resize no batch may have been left of the epoch.
            self._next_iteration()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """`_run_epoch` has seen to that."""
        return dataloader

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint:
            super()._load_rng_state(checkpoint)

    def _next_iteration(self) -> None:
        self._loop().advance()
        report_done(self.state.global_step / max(self.state.max_steps, 1))
        self._is_restarting = False

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], torch.Tensor | int | None]:
        self._next_iteration()
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _maybe_log_save_evaluate(self, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        # An iteration that is run again has measured another norm, and the job's own has been put back.
        grad_norm = None if grad_norm is None else self.accelerator.grad_norm
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        self._progress.place.is_over = True
        self._loop().end()
        self._is_restarting = False
        return super()._finalize_training(trial, num_train_samples, self._progress.start_time)  # type: ignore[no-untyped-call]

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        # A subclass may have a `_save` of its own, which every rank runs.
        if loop.may_save(output_dir or str(self.args.output_dir)):
            with (Streamer() if self.args.should_save else _Bystander()).writing_parts(self.model):
                super().save_model(output_dir, *args, **kwargs)
