"""How far one call of `fit()` has come. The sidecar keeps a copy with each step, for a restart."""

import time
from dataclasses import fields
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops.progress import _BaseProgress
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from torchmetrics import Metric

from .._resume import kinds, serialize, stateful
from .._resume.lost import stop

_LOGS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_current_fx", "_first_loop_iter")
# Its `state_dict()` is loaded only in the same folder, and a restarted logger would name a new one.
_CHECKPOINT = ("dirpath", "_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")
_RESULT = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_computed", "_update_count")


class Progress:
    """A Trainer's counters, metrics, schedulers and Lightning's own callbacks, and its place in the data."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.fit = trainer, trainer.fit_loop
        self.is_over = False
        self.upcoming: dict[str, Any] = {}
        """The state that a restart goes on from."""
        self.batches_read: int | None = None
        """In the epoch in which the job was resized."""

    def _loops(self) -> list[Any]:
        epoch = self.fit.epoch_loop
        return [self.fit, epoch, epoch.automatic_optimization, epoch.manual_optimization, epoch.val_loop]

    def _counters(self) -> list[Any]:
        return [
            part for one in self._loops() for part in vars(one).values() if isinstance(part, _BaseProgress)
        ]

    def _attributes(self) -> dict[str, tuple[Any, tuple[str, ...]]]:
        trainer, epoch = self.trainer, self.fit.epoch_loop
        modules = trainer.lightning_module.named_modules()
        return {
            "trainer": (trainer, ("should_stop",)),
            # It holds for the whole epoch in which a checkpoint was loaded.
            "fit": (self.fit, ("_restarting", "_last_train_dl_reload_epoch")),
            "epoch": (epoch, ("_batches_that_stepped",)),
            "validation": (epoch.val_loop, ("_has_run", "_seen_batches_per_dataloader")),
            "logs": (trainer._logger_connector, _LOGS),
            **{
                f"metric {name}": (one, ("_update_count",))
                for name, one in modules
                if isinstance(one, Metric)
            },
            **{one.state_key: (one, _CHECKPOINT) for one in self._checkpoints()},
        }

    def _checkpoints(self) -> list[Any]:
        return [callback for callback in self.trainer.callbacks if isinstance(callback, ModelCheckpoint)]

    def _stateful(self, with_schedulers: bool = True) -> dict[str, Any]:
        """The script's own callbacks are searched instead."""
        trainer = self.trainer
        parts = [callback for callback in trainer.callbacks if not kinds.is_own(type(callback))]
        parts += [trainer.datamodule] if trainer.datamodule else []
        found = {getattr(part, "state_key", "datamodule"): part for part in parts}
        for at, config in enumerate(trainer.lr_scheduler_configs if with_schedulers else ()):
            found[f"{type(config.scheduler).__name__} {at}"] = config.scheduler
        return found

    def _limits(self) -> str:
        return f"max_epochs={self.fit.max_epochs} and max_steps={self.fit.max_steps}"

    def _output(self) -> Any:
        """What `on_train_batch_end` will be given, during a step."""
        return getattr(self.trainer.strategy.closure, "_result", None)

    def state_dict(self) -> dict[str, Any]:
        fetcher, output = self.fit._data_fetcher, self._output()
        state = {
            "is_over": self.is_over,
            "limits": self._limits(),
            "data": fetcher.place() if fetcher and not self.is_over else None,
            "counters": [counter.state_dict() for counter in self._counters()],
            "attributes": {
                key: {name: getattr(owner, name) for name in names}
                for key, (owner, names) in self._attributes().items()
            },
            "results": {key: _save_result(one) for key, one in self.fit.epoch_loop._results.items()},
            "loss": output and output.loss,
        }
        states = {key: stateful.found_state(part) for key, part in self._stateful().items()}
        return state | {"states": {k: serialize.encode(v, kinds.unknown) for k, v in states.items() if v}}

    def go_to_epoch(self, saved: dict[str, Any]) -> None:
        """Has Lightning begin the epoch that the job was in, whatever checkpoint it has loaded."""
        if saved["is_over"] and saved["limits"] != self._limits():
            stop(
                f"fit() had ended with {saved['limits']}, and cannot go on with {self._limits()}; call it "
                "again after that, or start a new job from its ckpt_path"
            )
        self.upcoming = saved
        self._load(saved, with_schedulers=False)
        for one in self._loops():
            one.on_iteration_done()
        self.fit._combined_loader_states_to_load = []
        # The loader may depend on the epoch in which it was made.
        epochs, self.fit._last_train_dl_reload_epoch = self.fit.epoch_progress, 0
        now, made = dict(vars(epochs.current)), saved["attributes"]["fit"]["_last_train_dl_reload_epoch"]
        epochs.current.load_state_dict(dict.fromkeys(now, max(made, 0)))
        self.fit.setup_data()
        epochs.current.load_state_dict(now)
        for count in () if saved["is_over"] else (epochs.current, epochs.total):
            count.ready, count.started = count.ready - 1, count.started - 1

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        batches = self.fit.epoch_loop.batch_progress
        is_in_step = self.trainer.strategy.closure is not None
        now = dict(vars(batches.current)), batches.is_last_batch
        self._load(saved)
        if self.batches_read is not None:
            read = dict.fromkeys(now[0], self.batches_read), False
            counts, batches.is_last_batch = now if is_in_step else read
            batches.current.load_state_dict(counts)
        results = self.fit.epoch_loop._results
        results.clear()
        results.update({key: self._make_result(**state) for key, state in saved["results"].items()})
        # A step that is run again has seen newer weights.
        if (output := self._output()) and saved["loss"] is not None:
            output.loss = saved["loss"]
        # These were put back with their owners, but held ids and a clock of the process that died.
        self.trainer.lightning_module._metric_attributes = None
        for callback in self._checkpoints():
            callback._last_time_checked = time.monotonic()

    def _load(self, saved: dict[str, Any], with_schedulers: bool = True) -> None:
        for counter, state in zip(self._counters(), saved["counters"], strict=True):
            counter.load_state_dict(state)
        for key, (owner, _) in self._attributes().items():
            vars(owner).update(saved["attributes"].get(key, {}))
        for key, part in self._stateful(with_schedulers).items():
            if key in saved["states"]:
                stateful.load_found(part, saved["states"][key])

    def _make_result(self, meta: dict[str, Any], sync: dict[str, Any], values: dict[str, Any]) -> Any:
        if sync.pop("has_group"):
            stop(f"{meta['name']} is logged with a sync_dist_group, which cannot be made again; remove that")
        result = _ResultMetric(_Metadata(**meta), is_tensor="value" in values)
        result.meta.sync = _Sync(self.trainer.strategy.reduce, **sync)
        vars(result).update(values)
        if not result.is_tensor:
            result.value = self.trainer.lightning_module.get_submodule(meta["metric_attribute"])
        return result


def _save_result(result: Any) -> dict[str, Any]:
    """What `self.log` has gathered of one name in this epoch. A torchmetrics object is part of the model."""
    meta, sync = result.meta, result.meta.sync
    settings = {field.name: getattr(meta, field.name) for field in fields(meta) if field.name != "_sync"}
    values = {name: vars(result)[name] for name in _RESULT if name in vars(result)}
    return {
        "meta": settings | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": {
            "_should": sync.should,
            "rank_zero_only": sync.rank_zero_only,
            "has_group": bool(sync.group),
        },
        "values": {name: value for name, value in values.items() if not isinstance(value, Metric)},
    }
