"""The Trainer.

A call of `train()` is one resumable pass, in which an iteration runs from one fetch of batches to the next.
An evaluation or a save needs the new weights, and so commits the step before its iteration has ended. After a
crash there, the iteration is run again, and its step changes nothing.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import TrainOutput

from .._io.load import taking_saved_names
from .._io.save import Streamer, save_with
from .._native import Error
from .._optim.optimizer import thaw_model
from .._resume import loop
from .._runtime.job import log, report_done, say
from .._session import session
from . import _arguments
from ._accelerator import ShardingAccelerator
from ._progress import Batches, Place, Progress
from ._variables import OwnVariables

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
    _iterations: loop.Iterations | None = None
    _is_restarting = False
    """Whether `train()` has yet to find the place that the job had reached."""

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
        try:
            # What the sidecars have is newer, and the crash may have left a checkpoint half written.
            return super().train(None if self._is_restarting else resume_from_checkpoint, *args, **kwargs)
        finally:
            if self._iterations:
                self._iterations.abandon()
            self._iterations = None

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise Error("hyperparameter_search would hold every trial's model until the end; run a job per trial")

    def _loop(self) -> loop.Iterations:
        if self._iterations is None:
            named = {"trainer": self._progress, "scheduler": self.lr_scheduler}
            self._iterations = loop.Iterations(named, OwnVariables(self, Trainer))
        return self._iterations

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

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if state_dict is not None or not self.args.should_save:
            return super()._save(output_dir, state_dict)
        folder = Path(output_dir or str(self.args.output_dir))
        # Transformers resumes a wrapper, such as a SentenceTransformer, only from its plain state.
        is_for_stock = folder.name == f"checkpoint-{self.state.global_step}" and (
            super()._load_from_checkpoint.__func__ is transformers.Trainer._load_from_checkpoint  # type: ignore[attr-defined]
        )

        def write(model: torch.nn.Module, staging: Path) -> None:
            Streamer().write(model, staging, as_wrapper=not is_for_stock)
            if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                processor.save_pretrained(str(staging))
            torch.save(self.args, staging / TRAINING_ARGS_NAME)

        save_with(write, self.model, folder)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        # Transformers would only warn of the names that it does not know, and keep the old weights.
        with taking_saved_names(self.model):
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Maps the file, of which transformers would put a whole copy on every GPU."""
        paths = [Path(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if not (checkpoint and self.optimizer and self.lr_scheduler and all(map(Path.is_file, paths))):
            return super()._load_optimizer_and_scheduler(checkpoint)
        self.optimizer.load_state_dict(torch.load(paths[0], "cpu", weights_only=True, mmap=True))
        self.lr_scheduler.load_state_dict(torch.load(paths[1], "cpu", weights_only=True))

    def _load_best_model(self) -> None:
        with taking_saved_names(self.model):
            super()._load_best_model()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        for name, value in logs.items():
            if not name.endswith(_NOT_REPORTED):
                # One that the status cannot hold has still reached the callbacks.
                with contextlib.suppress(Error):
                    log(**{name: value})
