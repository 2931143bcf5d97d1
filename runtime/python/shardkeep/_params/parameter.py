"""Turns a parameter object itself into a sharded one and back, so that references to it hold."""

import copy
import functools
import gc
import weakref
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._native import Error
from .._runtime.regions import Region
from .._runtime.stored import Stored
from . import gradients
from .gradients import ShardedParameter
from .weight import Weight


class ShardedWeight(ShardedParameter, Weight):
    """One that is no DTensor."""

    _original_class: type[torch.Tensor]
    _attributes: tuple[str, ...]
    """The names of those that it had before `shard`."""

    def _plain(self) -> torch.Tensor:
        value = self._copy() if self.dtype == self._original_dtype else self._original()
        plain = _torch.as_subclass(self._original_class, value, self.requires_grad or self._awaits_optimizer)
        for name in self._attributes:
            kept = vars(self).get(name)
            vars(plain)[name] = value if isinstance(kept, Weight) and kept._stored is self._stored else kept
        return plain

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        # Its class knows which attributes a copy has.
        memo[id(self)] = plain = copy.deepcopy(self._plain(), memo)
        return plain


@functools.cache
def _named_like(kind: type) -> type[ShardedWeight]:
    """PEFT and transformers know the parameters of bitsandbytes by the names of their classes."""
    return (
        ShardedWeight if kind in (torch.Tensor, nn.Parameter) else type(kind.__name__, (ShardedWeight,), {})
    )


def rehearse(name: str, parameter: torch.Tensor) -> None:
    """Fails now, if at all, rather than with half of the model handed over."""
    if weakref.getweakrefs(parameter):
        # The graphs that Dynamo has made for it have some, and would not run again anyway.
        torch.compiler.reset()
        gc.collect()
    try:
        torch.utils.swap_tensors(parameter, parameter)
    except RuntimeError as error:
        raise Error(
            f"cannot shard {name} while a view of it, an output computed from it or a weak reference to it "
            f"is alive, or DistributedDataParallel wraps it; delete those before shard() ({error})"
        ) from None


def replace(parameter: Any, stored: Stored) -> ShardedParameter:
    sharded: ShardedParameter
    if _torch.is_dtensor(parameter):
        from .distributed import ShardedDTensor

        sharded = ShardedDTensor.like(parameter, stored)
    else:
        kind: type = type(parameter)
        sharded = weight = _named_like(kind).wrap(Region(stored, stored.layout))
        weight._original_class, weight._attributes = kind, tuple(vars(parameter))
    vars(sharded).update(vars(parameter))
    sharded._original_dtype = parameter.dtype
    awaits_optimizer = parameter.requires_grad and not stored.is_trained
    hooks, later_hooks = _torch.gradient_hooks(parameter)
    torch.utils.swap_tensors(parameter, sharded)
    result: ShardedParameter = parameter
    # The same dictionaries, because the hooks' handles remove from those.
    _torch.set_gradient_hooks(result, (hooks, later_hooks))
    users = list(later_hooks or ())
    gradients.intercept(result)
    for key in users:  # They run after ours.
        later_hooks[key] = later_hooks.pop(key)
    result.requires_grad_(stored.is_trained)._awaits_optimizer = awaits_optimizer
    return result


def restore(parameter: ShardedParameter) -> None:
    """Makes it a plain parameter again, which the sidecars no longer know."""
    rehearse(parameter._stored.name, parameter)
    gradients.release(parameter)
    torch.utils.swap_tensors(parameter, parameter._plain())
