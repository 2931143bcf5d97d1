"""Hooks and patches that are not about one model. They catch what would bypass the sidecars."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parallel import DistributedDataParallel

from . import _torch
from ._compile import backend
from ._native import Error
from ._optim import optimizer
from ._params import kernels
from ._params.gradients import ShardedParameter, has_sharded
from ._resume import loop
from ._runtime import watchdog


@functools.cache
def install() -> None:
    watchdog.watch()
    optimizer.intercept_steps()
    backend.install()
    kernels.watch_functions()
    register_module_parameter_registration_hook(_refuse_replacement)
    register_module_module_registration_hook(_refuse_wrapper)
    _torch.patch("flatten", _unless_sharded)
    _torch.patch("swaps", lambda swaps: lambda x: swaps(x) and not isinstance(x, ShardedParameter))


def _unless_sharded(flatten: Callable[[nn.RNNBase], None]) -> Callable[[nn.RNNBase], None]:
    @functools.wraps(flatten)
    def flatten_parameters(self: nn.RNNBase) -> None:
        if not has_sharded(self):
            flatten(self)

    return flatten_parameters


@_torch.not_compiled
def _refuse_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and child is not None and has_sharded(child):
        raise Error(
            "DistributedDataParallel cannot wrap a sharded model, whose gradients shardkeep averages "
            "already; use the model as shard() returned it"
        )


@_torch.not_compiled
def _refuse_replacement(module: nn.Module, name: str, new: Any) -> None:
    old = _torch.own_parameters(module).get(name)
    if not isinstance(old, ShardedParameter) or isinstance(new, ShardedParameter):
        return
    # PEFT merges an adapter by quantizing the sum into a new parameter.
    if not (old._stored.is_raw and new is not None and not new.requires_grad and loop.is_repeatable()):
        raise Error(
            f"{old._stored.name} is sharded, and a parameter in its place would not be trained or kept; "
            "replace it before shard(), or load values with load_state_dict()"
        )
