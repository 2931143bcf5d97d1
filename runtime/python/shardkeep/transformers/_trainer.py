"""The Trainer.

A call of `train()` is one resumable pass, in which an iteration runs from one fetch of batches to the next.
An evaluation or a save needs the new weights, and so commits the step before its iteration has ended. After a
crash there, what follows the step is done again.
"""

import contextlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import TrainOutput

from .. import _torch
from .._io.save import save
from .._native import Error
from .._optim.optimizer import thaw_model
from .._resume import loop, rng
from .._runtime.job import log, say
from .._session import session
from . import _arguments
from ._accelerator import ShardingAccelerator
from ._progress import Place, Progress, Remainder

# An override of a method that is not there would silently never run.
for _hook in ("_init_training_state", "_run_epoch", "_finalize_training", "get_resumed_dataloader"):
    if not hasattr(transformers.Trainer, _hook):
        raise Error(
            f"the Trainer of transformers {transformers.__version__} has no {_hook}; "
            "install 5.27, which needs Python 3.11"
        )

# The job's status has room for few metrics.
_NOT_REPORTED = ("_runtime", "_per_second", "_preparation_time", "_delta", "total_flos")


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with the state in the sidecars. After a restart, `train()` resumes."""

    model: torch.nn.Module
    _progress: Progress
    _iterations: Generator[bool, None, None] | None = None
    _is_restarting = False
    """Whether `train()` has yet to find the place that the job had reached."""
    _mended_step: int | None = None
    """The step whose iteration `train()` finished after a restart."""

    def create_accelerator_and_postprocess(self) -> None:
        _arguments.check(self.args)
        _arguments.join_job(self.args)
        super().create_accelerator_and_postprocess()
        # Transformers has no hook for the class.
        self.accelerator.__class__ = ShardingAccelerator
        self.accelerator.scaler = None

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

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        """The whole model may not fit there. `shard` moves what must be."""

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        self._progress, self._is_restarting = Progress(self), session.is_replaying
        self._mended_step = None
        try:
            # What the sidecars have is newer, and the crash may have left a checkpoint half written.
            return super().train(None if self._is_restarting else resume_from_checkpoint, *args, **kwargs)
        finally:
            if self._iterations:
                self._iterations.close()
            self._iterations = None

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise Error("hyperparameter_search would hold every trial's model until the end; run a job per trial")

    def _next_iteration(self) -> None:
        """Ends the current one. After a restart, the first call puts all state back instead."""
        progress = self._progress
        if self._iterations is None:
            stateful = {"trainer": progress, "scheduler": self.lr_scheduler}
            self._iterations = loop.iterations(
                iter(lambda: progress.place.is_over, True), stateful, mends=True
            )
        next(self._iterations, None)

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
        if self._is_restarting:
            run |= self._find_place(run)
        else:
            skipped = run["steps_trained_in_current_epoch"] if run["epoch"] == run["epochs_trained"] else 0
            self._progress.place = Place.at_start(run["epoch"], skipped, run["train_dataloader"])
        super()._run_epoch(**run)  # type: ignore[no-untyped-call]

    def _find_place(self, run: dict[str, Any]) -> dict[str, Any]:
        """Puts the state back, and gives the arguments with which `_run_epoch` goes on from there."""
        self._next_iteration()
        self._is_restarting = False
        place = self._progress.place
        if place.is_mid_step:
            self._finish_step(run)
        loader, batches = run["train_dataloader"], place.batches
        should_stop = self.control.should_training_stop or self.control.should_epoch_stop
        if should_stop or batches >= run["steps_in_epoch"]:
            # Only the end of the epoch is left.
            loader, batches = (), run["num_update_steps_per_epoch"] * self.args.gradient_accumulation_steps
        return {
            "train_dataloader": Remainder(loader, place),
            "steps_trained_in_current_epoch": batches,
            # It skips only if it is given a checkpoint.
            "resume_from_checkpoint": "",
        }

    def _finish_step(self, run: dict[str, Any]) -> None:
        """What `_run_epoch` does after `optimizer.step()`."""
        args, state, callbacks = self.args, self.state, self.callback_handler
        self.control = callbacks.on_optimizer_step(args, state, self.control)
        learning_rate = self._get_learning_rate()
        awaits_metric = isinstance(self.lr_scheduler, ReduceLROnPlateau | transformers.GreedyLR)
        if self.lr_scheduler and not (awaits_metric or self.accelerator.optimizer_step_was_skipped):
            _torch.mark_stepped(self.optimizer)
            self.lr_scheduler.step()
        self._mended_step = state.global_step = state.global_step + 1
        state.epoch = run["epoch"] + min(self._progress.place.batches / run["steps_in_epoch"], 1)
        self.control = callbacks.on_step_end(args, state, self.control)
        names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
        self._maybe_log_save_evaluate(
            self._tr_loss,
            self.accelerator.grad_norm,
            **{n: run[n] for n in names},
            learning_rate=learning_rate,
        )

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        is_resumed = isinstance(dataloader, Remainder)
        return dataloader if is_resumed else super().get_resumed_dataloader(dataloader, num_batches)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not checkpoint:
            return
        super()._load_rng_state(checkpoint)
        if not self._progress.place.batches:
            self._progress.place.random_at_start = rng.capture()

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], torch.Tensor | int | None]:
        place = self._progress.place
        place.is_mid_step = False
        self._next_iteration()
        place.random_at_fetch = rng.capture()
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        place.batches, place.last_fetch, place.is_mid_step = place.batches + len(batches), len(batches), True
        return batches, items

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        # The pass ends first, so that a restart does not take the best model for the last.
        self._progress.place.is_over = True
        has_no_step = self._mended_step == self.state.global_step
        if self.optimizer and self.args.load_best_model_at_end and has_no_step:
            # Only a step can take that to the sidecars. With no gradients, it changes no weight.
            self.optimizer.step()
        self._next_iteration()
        self._is_restarting = False
        return super()._finalize_training(trial, num_train_samples, self._progress.start_time)  # type: ignore[no-untyped-call]

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if state_dict is not None or not self.args.should_save:
            return super()._save(output_dir, state_dict)
        folder = Path(output_dir or str(self.args.output_dir))
        save(self.model, folder)
        if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
            processor.save_pretrained(str(folder))
        torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        for name, value in logs.items():
            if not name.endswith(_NOT_REPORTED):
                # One that the status cannot hold has still reached the callbacks.
                with contextlib.suppress(Error):
                    log(**{name: value})
