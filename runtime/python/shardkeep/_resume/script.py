"""Tells the script's own code and objects from those of libraries, whose insides a restart leaves alone."""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from .._session import session
from . import frames

T = TypeVar("T")


@dataclass
class Script:
    packages: set[str] = field(default_factory=lambda: {"__main__"})
    """Those that run a loop. They count as the script even if they are installed."""
    neighbours: list[str] = field(default_factory=list)
    """The modules in the main script's folder."""
    modules_seen: int = 0
    transient: dict[int, Callable[[], Any]] = field(default_factory=dict)


def transient(value: T) -> T:
    """Returns `value`, which a restart will neither put back nor check. Use it for caches and live data."""
    known = session[Script].transient
    for key in [key for key, get in known.items() if get() is None]:
        del known[key]
    known[id(value)] = holder(value)
    return value


def is_transient(value: Any) -> bool:
    get = session[Script].transient.get(id(value))
    return get is not None and get() is value


class Strong:
    """Is called like a weak reference."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self) -> Any:
        return self.value


def holder(value: Any) -> Callable[[], Any]:
    # `shard` cannot swap a parameter that has a weak reference.
    if type(value).__weakrefoffset__ and not issubclass(type(value), torch.nn.Parameter):
        return weakref.ref(value)
    return Strong(value)


def add_package(module: str) -> None:
    session[Script].packages.add(module.partition(".")[0])


def is_script(module: str) -> bool:
    return module.partition(".")[0] in session[Script].packages or not _is_installed(module)


@functools.lru_cache(4096)
def _is_installed(module: str) -> bool:
    if module.partition(".")[0] in (*sys.stdlib_module_names, "shardkeep", "torch"):
        return True
    path = _path(module)
    return not path or "site-packages" in path or "dist-packages" in path


def _path(module: str) -> str:
    return str(getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or "")


def scopes() -> list[frames.Scope]:
    """The variables of the script's running frames, and of its modules."""
    script, running = session[Script], frames.scopes(is_script)
    if script.modules_seen != len(sys.modules) and (main := _path("__main__")):
        folder = os.path.join(os.path.dirname(os.path.abspath(main)), "")
        nearby = [name for name in list(sys.modules) if _path(name).startswith(folder)]
        script.neighbours = sorted(name for name in nearby if name != "__mp_main__" and is_script(name))
        script.modules_seen = len(sys.modules)
    others = [name for name in script.neighbours if all(name != scope.name for scope in running)]
    return running + [
        frames.Scope(name, vars(sys.modules[name]), None) for name in others if name in sys.modules
    ]
