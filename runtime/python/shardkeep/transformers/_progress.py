"""How far one call of `train()` has come. The sidecar keeps a copy with each step, for a restart."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from transformers.trainer_callback import ExportableState

from .._native import Error
from .._resume.cursor import Cursor, Position
from .._resume.serialize import encode
from .._session import session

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
    """A place in the data."""

    epoch: int = 0
    skipped: int = 0
    """The batches of the epoch that came before the checkpoint that `train()` was given."""
    is_over: bool = False


@dataclass
class Batches:
    """A loader's epoch, or what is left of it."""

    loader: Any
    saved: Position | None = None
    count: int = 0
    """How many of them to pass. After a resize, as many samples are another number of batches."""
    cursor: Cursor[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Any]:
        self.cursor = Cursor(self.loader)
        if self.saved:
            is_same = (self.saved.items, self.saved.data_world_size) == (
                self.count,
                session.identity.data_world_size,
            )
            self.cursor.go_to(self.saved, "the Trainer's data", None if is_same else self.count)
        self.cursor.open()
        return self.cursor


def _from_version_1(old: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A place and a position."""
    before_fetch = old["batches"] - old["last_fetch"]
    position = Position(
        session.identity.data_world_size,
        items=before_fetch if old["is_mid_step"] else old["batches"],
        start=encode([old["random_at_start"], old["generators_at_start"], old["epoch"] > 0]),
        draws={before_fetch: encode(old["random_at_fetch"])} if before_fetch else {},
    )
    return vars(Place(old["epoch"], is_over=old["is_over"])), vars(position)


class Progress:
    """A Trainer's counters, logs and callbacks, and its place."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.place = Place()
        self.batches = Batches(())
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
            "position": self.batches.cursor and vars(self.batches.cursor.position()),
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
        place, position = (
            (saved["place"], saved["position"]) if "position" in saved else _from_version_1(saved["place"])
        )
        self.place = Place(**place)
        old, new = saved["batch_size"], trainer._train_batch_size * trainer.args.world_size
        self.place.skipped = -(-self.place.skipped * old // new)
        # Once the epoch has begun again, its cursor is there already.
        if position and not self.batches.cursor:
            self.batches = Batches((), Position(**position), -(-position["items"] * old // new))
        if old != new and hasattr(trainer, "_buffered_inputs"):
            # TRL's completions were shared out among other ranks. Without them it generates new ones.
            trainer._buffered_inputs = None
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
