"""Runs a custom optimizer's own code, with plain tensors in the place of its sharded parameters.

Each run is on a copy of the optimizer's attributes, so that one step can take several runs.
"""

import collections
import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _torch
from .._native import Error
from .._params.gradients import ShardedParameter
from .._resume import serialize
from .._resume.serialize import Encoded, Tag
from .blobs import State

Key = tuple[int | str, Any]
"""A group's number, "attribute" or "state"; and a name there."""

Shared = dict[Key, Any]
"""Values of an optimizer that belong to no one parameter, such as a count of steps."""

Swap = dict[int, Any]
"""By the `id` of an object, what takes its place."""


def parameters(optimizer: Optimizer) -> list[ShardedParameter]:
    return [p for group in optimizer.param_groups for p in group["params"] if isinstance(p, ShardedParameter)]


def stand_in(parameter: ShardedParameter, value: torch.Tensor) -> nn.Parameter:
    """It has the attributes that the script has given the parameter."""
    plain = nn.Parameter(value, parameter.requires_grad)
    vars(plain).update(vars(parameter))
    return plain


def copied(value: Any, swap: Swap) -> Any:
    """A copy of the containers, tensors and generators in `value`. `swap` grows to hold them."""
    if id(value) in swap:
        return swap[id(value)]
    if type(value) is int and isinstance(swap.get(value), torch.Tensor):
        return id(swap[value])
    new: Any
    if isinstance(value, dict | list):
        new = swap[id(value)] = copy.copy(value)
        new.clear()
        if isinstance(new, list):
            new.extend(copied(item, swap) for item in value)
        for key, item in value.items() if isinstance(value, dict) else ():
            new[copied(key, swap)] = copied(item, swap)
    elif type(value) in (tuple, set, frozenset):
        new = type(value)(copied(item, swap) for item in value)
    elif isinstance(value, collections.deque):
        new = collections.deque((copied(item, swap) for item in value), value.maxlen)
    elif type(value) is torch.Tensor:
        new = swap[id(value)] = value.detach().clone()
    elif isinstance(value, torch.Generator):
        new = swap[id(value)] = torch.Generator(value.device).set_state(value.get_state())
    else:
        new = value
    return new


@contextlib.contextmanager
def standing_in(optimizer: Optimizer, swap: Swap, state: State) -> Iterator[None]:
    """Gives the optimizer a copy of its attributes, with `state` as its state."""
    attributes, original = vars(optimizer), dict(vars(optimizer))
    ours = ("state", "step", "load_state_dict")
    new = {name: copied(value, swap) for name, value in original.items() if name not in ours}
    try:
        attributes.clear()
        attributes.update(new, state=collections.defaultdict(dict, state))
        yield
    finally:
        attributes.clear()
        attributes.update(original)


def shared(optimizer: Optimizer, others: State) -> Shared:
    """`others` is its state, or that part of it which is not in the sidecars."""
    ours = ("state", "step", "load_state_dict", "param_groups", *_torch.OPTIMIZER_HOOKS)
    values: Shared = {("attribute", name): v for name, v in vars(optimizer).items() if name not in ours}
    values |= {("state", name): v for name, v in others.items() if isinstance(name, str)}
    for index, group in enumerate(optimizer.param_groups):
        values |= {(index, name): value for name, value in group.items() if name != "params"}
    return values


def update(optimizer: Optimizer, others: State, values: Shared) -> None:
    places: dict[int | str, Any] = {"attribute": vars(optimizer), "state": others}
    places.update(enumerate(optimizer.param_groups))
    for (place, name), value in values.items():
        places.get(place, {})[name] = value


def _describe(value: Any) -> Tag:
    if isinstance(value, ShardedParameter):
        return Tag("parameter", value._stored.id)
    if isinstance(value, torch.Generator):
        return Tag("generator", [value.device, value.get_state()])
    return Tag("object", id(value))


def fingerprints(values: Shared) -> dict[Key, bytes]:
    return {key: serialize.encode(value, _describe).data for key, value in values.items()}


def encode(optimizer: Optimizer, values: Shared) -> bytes:
    def describe(value: Any) -> Tag:
        if (tag := _describe(value)).kind == "object":
            raise Error(
                f"the step of {type(optimizer).__name__} keeps a new {type(value).__name__}, "
                "which cannot be sent to other ranks or kept for a restart; make it in __init__"
            )
        return tag

    return serialize.encode(values, describe).data


def decode(optimizer: Optimizer, data: bytes) -> Shared:
    def revive(tag: Tag) -> Any:
        if tag.kind == "generator":
            return torch.Generator(tag.body[0]).set_state(tag.body[1])
        return next(p for p in parameters(optimizer) if p._stored.id == tag.body)

    values: Shared = serialize.decode(Encoded(data), revive)
    return values
