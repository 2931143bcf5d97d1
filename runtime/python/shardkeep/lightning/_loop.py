"""Follows the Trainer's loop.

A call of `fit()` is one resumable pass, in which an iteration runs from one fetch of a batch to the next. It
thus includes any validation, and the end of an epoch. A restart lets Lightning begin the epoch as usual, and
puts all state back at the first fetch. Lightning's own way to resume within an epoch is not exact.
"""

import functools
from collections.abc import Iterator
from typing import Any

import lightning
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
from lightning.pytorch.utilities.combined_loader import _SUPPORTED_MODES

from .._frameworks import settings
from .._frameworks.variables import Variables
from .._native import Error
from .._resume import kinds, loop, rng, script, writes
from .._resume.cursor import Cursor, Position
from .._runtime.job import report_done, say
from .._session import session
from ._progress import Progress

# A strategy has no hook for the place in the data, so this file and `_progress` use private names.
if not lightning.__version__.startswith("2.6."):
    raise Error(f"shardkeep follows the loop of Lightning 2.6, not of {lightning.__version__}; install 2.6")


def follow(trainer: Any) -> None:
    """Must come before the loader is set up, which `configure_optimizers` may ask for."""
    if type(trainer.fit_loop) not in (_FitLoop, _Fit):
        raise Error("a restart could not find its place in a fit_loop of your own; use Lightning's")
    trainer.fit_loop.__class__ = _Fit
    trainer.fit_loop.is_restarting = session.is_replaying
    # The sanity check would write over the first epoch's results.
    writes.guard(lambda: trainer.sanity_checking)
    # A subclass of the Trainer would be searched as the script's own, and `Progress` has its state.
    script.transient(trainer)


class _Fit(_FitLoop):  # type: ignore[misc]
    is_restarting = False
    """Whether it has yet to find the place that the job had reached."""
    _pass: tuple[Progress, loop.Iterations] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_data_fetcher" and value is not None:
            if not isinstance(value, _PrefetchDataFetcher):
                raise Error("with dataloader_iter a restart could not find its place; take a batch instead")
            value.__class__, value.fit = _Fetcher, self
        super().__setattr__(name, value)

    def run(self) -> None:
        progress = Progress(self.trainer)
        # With manual optimization, the variables of `training_step` live across its steps.
        has_frames = not self.trainer.lightning_module.automatic_optimization
        iterations = loop.Iterations({"trainer": progress}, self._variables(), has_frames)
        self._pass = progress, iterations
        try:
            if not self.is_restarting:
                super().run()
            elif saved := loop.upcoming_states().get("trainer"):
                self._run_again(progress, saved)
            else:
                say("this call of fit() had ended before the restart, so it does nothing")
            self._end()
        finally:
            iterations.abandon()
            self._pass, self.is_restarting = None, False

    def _run_again(self, progress: Progress, saved: dict[str, Any]) -> None:
        progress.go_to_epoch(saved)
        if saved["is_over"]:
            # What these hooks do to the weights has been undone by the crash.
            self.on_run_start()
            self.on_run_end()
        else:
            super().run()

    def _variables(self) -> Variables:
        trainer = self.trainer
        whole = {"module": trainer.lightning_module, "datamodule": trainer.datamodule}
        for at, callback in enumerate(trainer.callbacks):
            name = f"{type(callback).__name__}{at}"
            if isinstance(callback, ProgressBar):
                script.transient(callback)
            elif kinds.is_own(type(callback)):
                whole[name] = callback
            # The `state_dict()` of WeightAveraging leaves it out.
            elif average := getattr(callback, "_average_model", None):
                whole[name] = average
        return Variables(whole, {})

    def next_iteration(self, fetcher: "_Fetcher") -> None:
        assert self._pass is not None
        progress, iterations = self._pass
        if self.is_restarting:
            progress.batches_read = fetcher.go_to(progress.upcoming["data"])
        iterations.advance()
        self.is_restarting = False
        settings.report(self.trainer._logger_connector._callback_metrics)
        report_done(self._share_done())

    def _share_done(self) -> float | None:
        """A limit of -1 is none."""
        epochs = self.trainer.current_epoch + (self.batch_idx + 1) / self.max_batches
        limits = [(epochs, self.max_epochs), (self.trainer.global_step, self.max_steps)]
        return max((float(count / limit) for count, limit in limits if limit > 0), default=None)

    def _end(self) -> None:
        assert self._pass is not None
        self._pass[0].is_over = True
        self._pass[1].end()

    def on_run_end(self) -> None:
        self._end()
        super().on_run_end()


class _Fetcher(_PrefetchDataFetcher):  # type: ignore[misc]
    """Knows its place in the epoch."""

    fit: _Fit
    fetched: int
    cursor: Cursor[Any]
    epoch = 0
    """The one that the samplers had at `iter()`. Lightning calls that before it has loaded a checkpoint."""

    def __iter__(self) -> "_Fetcher":
        self.cursor, self.epoch = _Batches(self), self.fit.epoch_progress.current.processed
        if self.fit.is_restarting:
            # It is iterated once, at its place. Until then Lightning needs only its length.
            loader = self.combined_loader
            loader._iterator = _SUPPORTED_MODES[loader._mode]["iterator"](loader.flattened, loader.limits)
            self.reset()
        else:
            self.cursor.open()
        return self

    def __next__(self) -> tuple[Any, int, int]:
        self.fit.next_iteration(self)
        return next(self.cursor), self.fetched - 1, 0

    def set_epoch(self, epoch: int) -> None:
        for loader in self.combined_loader.flattened:
            _set_sampler_epoch(loader, epoch)

    def place(self) -> dict[str, Any]:
        return {"position": vars(self.cursor.position()), "epoch": self.epoch, "fetched": self.fetched}

    def go_to(self, place: dict[str, Any]) -> int | None:
        """After a resize the batches are others, and it says how many of them count as read."""
        position, size = Position(**place["position"]), session.identity.data_world_size
        count = None
        if position.data_world_size != size:
            # With no batch left, Lightning would skip the validation at the end of the epoch.
            count = min(position.share(size), (self.length or 1 << 62) - 1)
        self.epoch = place["epoch"]
        self.cursor.go_to(position, "the Trainer's data", count)
        if count is None:
            self.fetched = place["fetched"]
        return count


class _Batches(Cursor[Any]):
    """Reads through the fetcher, so that its look-ahead and its combined loaders come back as they were."""

    def __init__(self, fetcher: _Fetcher) -> None:
        loaders = fetcher.combined_loader.flattened
        super().__init__(loaders[0] if len(loaders) == 1 else None)
        self._fetcher = fetcher
        self._generators = [generator for loader in loaders for generator in rng.generators_of(loader)]

    def _iterate(self) -> Iterator[Any]:
        fetcher = self._fetcher
        fetcher.set_epoch(fetcher.epoch)
        _PrefetchDataFetcher.__iter__(fetcher)
        fetcher.set_epoch(fetcher.fit.epoch_progress.current.processed)
        self._reads_ahead = fetcher.length is None
        fetched = iter(functools.partial(_PrefetchDataFetcher.__next__, fetcher), None)
        return (batch for batch, _, _ in fetched)
