"""Replaces what the stock Trainer does with whole models, beneath any subclass's own methods."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from .._frameworks import files, settings
from .._io.load import taking_saved_names
from .._io.save import Streamer, save_with


class Files(transformers.Trainer):
    model: torch.nn.Module

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        """The whole model may not fit there. `shard` moves what must be."""

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if state_dict is not None or not self.args.should_save:
            return super()._save(output_dir, state_dict)
        folder = Path(output_dir or str(self.args.output_dir))
        # Transformers resumes a wrapper, such as a SentenceTransformer, only from its plain state.
        loaders = {kind for kind in type(self).__mro__ if "_load_from_checkpoint" in vars(kind)}
        is_for_stock = folder.name == f"checkpoint-{self.state.global_step}" and (
            loaders == {Files, transformers.Trainer}
        )

        def write(model: torch.nn.Module, staging: Path) -> None:
            Streamer().write(model, staging, as_wrapper=not is_for_stock)
            if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                processor.save_pretrained(str(staging))
            torch.save(self.args, staging / TRAINING_ARGS_NAME)

        save_with(write, self.model, folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with files.copies_on_disk(output_dir):
            super()._save_optimizer_and_scheduler(output_dir)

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
        settings.report(logs)
