"""How far one call of `train()` has come. The sidecar keeps a copy with each step, for a restart."""

import collections
import itertools
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.trainer_callback import ExportableState

from .._native import Error
from .._resume import rng

# The rest of TrainerState follows from the arguments and the rank.
_STATE = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
_TRAINER = (
    "_tr_loss",
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "current_flos",
)


@dataclass
class Place:
    """A place in the data, with the random states that it takes to get there again."""

    epoch: int = 0
    batches: int = 0
    """How many this rank has fetched in the epoch."""
    last_fetch: int = 0
    """How many of them are for the latest step."""
    is_mid_step: bool = False
    """Whether the scheduling, logging, evaluation and saving after the latest step are still to come."""
    is_over: bool = False
    random_at_start: dict[str, Any] = field(default_factory=dict)
    generators_at_start: list[torch.Tensor] = field(default_factory=list)
    random_at_fetch: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def at_start(cls, epoch: int, batches: int, loader: Any) -> "Place":
        generators = [generator.get_state() for generator in _generators_of(loader)]
        return cls(epoch, batches, random_at_start=rng.capture(), generators_at_start=generators)


def _generators_of(loader: Any) -> list[torch.Generator]:
    synchronized = getattr(loader, "synchronized_generator", None)
    return [*([synchronized] if synchronized else []), *rng.generators_of(loader)]


@dataclass
class Remainder:
    """What is left of a loader's epoch."""

    loader: Any
    place: Place

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Any]:
        place, now = self.place, rng.capture()
        if place.epoch and getattr(self.loader, "persistent_workers", False):
            # Such a loader draws a seed only the first time.
            iter(getattr(self.loader, "base_dataloader", self.loader))
        rng.restore(place.random_at_start)
        for generator, state in zip(_generators_of(self.loader), place.generators_at_start, strict=False):
            generator.set_state(state)
        batches: Iterator[Any] = iter(self.loader)
        if place.batches:
            _skip(batches, place.batches - place.last_fetch)
            # The loader reads ahead, so a collator that draws numbers made the next batch in this fetch.
            rng.restore(place.random_at_fetch)
            _skip(batches, place.last_fetch)
        rng.restore(now)
        return batches


def _skip(items: Iterator[Any], count: int) -> None:
    collections.deque(itertools.islice(items, count), maxlen=0)


class Progress:
    """A Trainer's counters, logs and callbacks, and its place."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.place = Place()
        self.start_time = time.time()
        # It is copied in each step, so each entry is encoded only once.
        self._history: list[bytes] = []

    def _plan(self) -> str:
        trainer = self.trainer
        return (
            f"{trainer.state.max_steps} steps of {trainer.get_total_train_batch_size(trainer.args)} samples"
        )

    def _callbacks(self) -> list[Any]:
        return [c for c in self.trainer.callback_handler.callbacks if isinstance(c, ExportableState)]

    def state_dict(self) -> dict[str, Any]:
        trainer, history = self.trainer, self.trainer.state.log_history
        self._history[len(history) :] = []
        self._history += [
            json.dumps(entry, default=_plain).encode() for entry in history[len(self._history) :]
        ]
        return {
            "plan": self._plan(),
            "place": vars(self.place),
            "batch_size": trainer._train_batch_size * trainer.args.world_size,
            "seconds": time.time() - self.start_time,
            "grad_norm": trainer.accelerator.grad_norm,
            "trainer": {name: getattr(trainer, name) for name in _TRAINER},
            "state": {name: getattr(trainer.state, name) for name in _STATE},
            "history": b"\n".join(self._history),
            "control": vars(trainer.control),
            "callbacks": [(type(callback).__name__, callback.state()) for callback in self._callbacks()],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer = self.trainer
        if saved["plan"] != self._plan():
            raise Error(
                f"the job was training for {saved['plan']}, and cannot go on with {self._plan()}; keep both, "
                "as by dividing gradient_accumulation_steps by shardkeep.world_size(), or start a new job"
            )
        self.place = place = Place(**saved["place"])
        # After a resize, as many samples are another number of batches.
        old, new = saved["batch_size"], trainer._train_batch_size * trainer.args.world_size
        place.batches, place.last_fetch = (
            -(-count * old // new) for count in (place.batches, place.last_fetch)
        )
        self.start_time = time.time() - saved["seconds"]
        trainer.accelerator.grad_norm = saved["grad_norm"]
        vars(trainer).update(saved["trainer"])
        vars(trainer.control).update(saved["control"])
        history = [json.loads(line) for line in saved["history"].splitlines()]
        vars(trainer.state).update(saved["state"], log_history=history)
        for callback, (name, state) in zip(self._callbacks(), saved["callbacks"], strict=False):
            if type(callback).__name__ == name:
                # In place, because the script may hold the callback.
                vars(callback).update(vars(callback.from_state(state)))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
