"""The objects that `resumable` is given to keep."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from .._native import Error
from .._params.weight import Weight
from .._runtime.job import say
from .._session import session
from . import rng
from .passes import Pass


class _Seen(dict[tuple[str, int], Callable[[], Any]]):
    """What any pass has had, by name and id."""


def check_stateful(stateful: dict[str, Any]) -> None:
    for name, value in stateful.items():
        if not rng.is_generator(value) and not (
            hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
        ):
            raise Error(
                f"resumable() needs {name}, a {type(value).__name__}, to have state_dict and load_state_dict"
            )


def _unsharded(stateful: dict[str, Any]) -> dict[str, Any]:
    """Sharded models and their optimizers are kept anyway."""

    def is_sharded(value: Any) -> bool:
        if isinstance(value, nn.Module):
            return any(isinstance(parameter, Weight) for parameter in value.parameters())
        return any(value is optimizer for optimizer in session.optimizers)

    return {name: value for name, value in stateful.items() if not is_sharded(value)}


def save_states(stateful: dict[str, Any]) -> dict[str, Any]:
    return {
        name: rng.state_of(value) if rng.is_generator(value) else value.state_dict()
        for name, value in _unsharded(stateful).items()
    }


def load_states(stateful: dict[str, Any], states: dict[str, Any]) -> None:
    for name, value in _unsharded(stateful).items():
        if name not in states:
            say(f"the job has no state for {name}, which starts afresh")
        elif rng.is_generator(value):
            rng.set_state(value, states[name])
        else:
            value.load_state_dict(states[name])


def remember(this: Pass) -> None:
    for key in [key for key, find in session[_Seen].items() if find() is None]:
        del session[_Seen][key]
    for name, value in [*_unsharded(this.stateful).items(), *(("a loader's generator", g) for g in this.own)]:
        try:
            session[_Seen][name, id(value)] = weakref.ref(value)
        except TypeError:
            session[_Seen][name, 0] = _holding(value)


def _holding(value: Any) -> Callable[[], Any]:
    return lambda: value


def left_out(passes: list[Pass]) -> list[str]:
    """The names of what other passes have had, and a restart into these would not put back."""
    kept = {id(value) for this in passes for value in (None, *this.stateful.values(), *this.own)}
    return sorted({name for (name, _), find in session[_Seen].items() if id(find()) not in kept})
