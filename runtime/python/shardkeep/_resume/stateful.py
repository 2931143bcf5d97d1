"""Saves and loads objects that give their own state: those that are named, and those that are found."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .._native import Error
from .._params.gradients import has_sharded
from .._params.weight import Weight
from .._runtime.job import say
from .._session import session
from . import rng
from .nodes import same
from .serialize import Encoded, Tag, decode, encode


class _Gathers(Exception):
    """A `state_dict()` has asked for sharded values."""


def check(named: dict[str, Any]) -> None:
    for name, value in named.items():
        if not rng.is_generator(value) and not (
            hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
        ):
            raise Error(
                f"resumable() needs {name}, a {type(value).__name__}, to have state_dict and load_state_dict"
            )


def kept(named: dict[str, Any], loaders: Iterable[Any]) -> dict[str, Any]:
    """Leaves out what is kept anyway: sharded models, their optimizers, and the place of a loader."""
    others = {*map(id, loaders), *map(id, session.optimizers), *map(id, session.modules)}
    return {
        n: value
        for n, value in named.items()
        if id(value) not in others and not isinstance(value, DataLoader)
    }


def save(named: dict[str, Any]) -> dict[str, Encoded]:
    return {name: encode(_state(value), path=f"[{name!r}]") for name, value in named.items()}


def _state(value: Any) -> Any:
    if isinstance(value, nn.Module) and has_sharded(value):
        return {
            key: part
            for key, part in value.state_dict(keep_vars=True).items()
            if not isinstance(part, Weight)
        }
    return rng.state_of(value) if rng.is_generator(value) else value.state_dict()


def load(named: dict[str, Any], states: dict[str, Encoded | None]) -> None:
    """A state that was left out for its size is None."""
    for name, value in named.items():
        if name not in states:
            say(f"the job has no state for {name}, which starts afresh")
        elif encoded := states[name]:
            _load(value, decode(encoded))


def _load(value: Any, state: Any) -> None:
    if rng.is_generator(value):
        rng.set_state(value, state)
    elif isinstance(value, nn.Module) and has_sharded(value):
        value.load_state_dict(state, strict=False)
    else:
        value.load_state_dict(state)


def found_state(value: Any) -> Any:
    """The state of an object that nobody has named, or None if it will not give one at little cost."""

    def refuse() -> None:
        raise _Gathers

    if isinstance(value, Optimizer) and value in session.optimizers:
        return None
    hook, session.before_read = session.before_read, refuse
    try:
        return _state(value)
    except Exception:  # The script never asked for it, so a failure must not end the script.
        return None
    finally:
        session.before_read = hook


def load_found(value: Any, encoded: Encoded) -> None:
    unknown: list[Tag] = []
    state, now = decode(encoded, unknown.append), found_state(value)
    if unknown and isinstance(state, dict):
        # Such as a function, which the object has from its constructor.
        state = {key: now.get(key) if _has_tag(part) else part for key, part in decode(encoded).items()}
    if not same(*(encode(one, lambda _: Tag("", "")).data for one in (state, now))):
        _load(value, state)


def _has_tag(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return type(value) is Tag or any(map(_has_tag, parts))
