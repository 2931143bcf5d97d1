"""Follows which section of the model is running, forward and backward.

Hooks on modules and on autograd's nodes only note the time. They add nothing to the graph, and so copy
no activation and change no gradient.
"""

import bisect
import contextlib
import functools
import re
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from .. import _torch
from .._native import Error
from .._session import session

M = TypeVar("M", bound=nn.Module)

_OTHER = "other"
"""The model, between its sections."""
_OUTSIDE = "outside"
"""No module and no backward pass."""

# How the names of transformers' classes end. BERT and its kin split the MLP into Intermediate and Output.
_ENDINGS = {
    "attention": re.compile(r"(Attention|Attn)(Block)?$"),
    "mlp": re.compile(
        r"((MLP|Mlp|FFN|FeedForward|Mo[Ee])(Block|Layer|Network)?|Experts?|ActDense|LayerFF"
        r"|Intermediate|(?<!Self)(?<!Attention)Output)$"
    ),
}


class _Names(weakref.WeakKeyDictionary[nn.Module, str]):
    """Those that the script has given."""


def section(module: M, name: str) -> M:
    """Has profiles file what `module` does under `name`, and its backward under `name_grad`. Returns it."""
    if not isinstance(module, nn.Module):
        raise Error(f"section() takes a torch.nn.Module first, not a {type(module).__name__}")
    if not (isinstance(name, str) and name and name.isprintable()):
        raise Error(f"a section's name must be a line of text, not {name!r}")
    if name == _OUTSIDE or name.endswith("_grad"):
        raise Error(f"profiles have a use of their own for the name {name!r}; give the section another")
    session[_Names][module] = name
    return module


block = section
"""Its name in the first release."""


def _name_of(module: nn.Module) -> str | None:
    kind: type = type(module)
    # A module that defines __eq__ may have no hash.
    return (kind.__hash__ is not None and session[_Names].get(module)) or _recognise(kind)


@functools.cache
def _recognise(kind: type) -> str | None:
    if issubclass(kind, nn.MultiheadAttention):
        return "attention"
    # That includes `transformers_modules`, where code from the Hub goes.
    classes = [base.__name__ for base in kind.__mro__ if base.__module__.startswith("transformers")]
    return next((name for name, ending in _ENDINGS.items() if any(map(ending.search, classes))), None)


@dataclass(eq=False)
class Occurrence:
    """One run of a section."""

    name: str

    @functools.cached_property
    def backward(self) -> "Occurrence":
        # The backward of a backward pass stays under the same name.
        return self if self.name.endswith("_grad") else Occurrence(f"{self.name}_grad")


class Sections:
    """Which section ran when, in the thread that made this and in backward passes."""

    def __init__(self) -> None:
        self.outside = Occurrence(_OUTSIDE)
        self._switches = [(0, self.outside)]
        self._thread = threading.get_ident()
        self._stack: list[tuple[nn.Module, Occurrence]] = []
        self._model = Occurrence(_OTHER)
        """The latest call of an outermost module. The loss's backward counts as part of it."""
        self._backward = self.outside
        self._task = -1

    def at(self, moment: int) -> Occurrence:
        return self._switches[bisect.bisect(self._switches, moment, key=lambda switch: switch[0]) - 1][1]

    def stretches(self, end: int) -> Iterator[tuple[int, int, Occurrence]]:
        """The start and end of each stretch of time in one section. An inner one interrupts an outer."""
        ends = [*(moment for moment, _ in self._switches[1:]), end]
        for (start, occurrence), stop in zip(self._switches, ends, strict=True):
            if occurrence is not self.outside:
                yield start, stop, occurrence

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        # Breaking a compiled graph at each module would change its kernels, so there these do nothing.
        def enter(module: nn.Module, *_: Any) -> None:
            if not torch.compiler.is_compiling():
                self._enter(module)

        def leave(module: nn.Module, *_: Any) -> None:
            if not torch.compiler.is_compiling():
                self._leave(module)

        # Hooks of their own would take some modules off their fast paths.
        with (
            register_module_forward_pre_hook(enter),
            register_module_forward_hook(leave, always_call=True),
            torch.autograd.graph.node_creation_hook(self._tag),
        ):
            yield

    @_torch.outside_graphs
    def _enter(self, module: nn.Module) -> None:
        if not holds_up(self._thread):
            return
        name, occurrence = _name_of(module), self._current()
        if name and name != occurrence.name:
            occurrence = Occurrence(name)
        elif occurrence is self.outside:
            occurrence = self._model = Occurrence(_OTHER)
        self._stack.append((module, occurrence))
        self._note()

    @_torch.outside_graphs
    def _leave(self, module: nn.Module) -> None:
        if self._stack and self._stack[-1][0] is module:
            self._stack.pop()
            self._note()

    @_torch.outside_graphs
    def _tag(self, node: Node) -> None:
        # A parameter's node may serve many steps. It runs right after the one that makes its gradient.
        if not hasattr(node, "variable"):
            occurrence = self._model if self._current() is self.outside else self._current()
            node.register_prehook(functools.partial(self._enter_backward, occurrence.backward))

    @_torch.outside_graphs
    def _enter_backward(self, occurrence: Occurrence, _: Any) -> None:
        if self._task != (task := _torch.backward_id()):
            self._task = task
            _torch.after_backward(self._leave_backward)
        self._backward = occurrence
        self._note()

    def _leave_backward(self) -> None:
        self._backward = self.outside
        self._note()

    def _current(self) -> Occurrence:
        if self._stack:
            return self._stack[-1][1]
        return self._backward if _torch.is_in_backward() else self.outside

    def _note(self) -> None:
        if (current := self._current()) is not self._switches[-1][1]:
            self._switches.append((time.time_ns(), current))


def holds_up(trainer_thread: int) -> bool:
    """Whether the trainer waits for this thread. A GPU's backward has a thread of its own."""
    return threading.get_ident() == trainer_thread or _torch.is_in_backward()
