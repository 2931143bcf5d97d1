"""Chooses the type of each working weight, and gives modules inputs to match."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._session import session
from .gradients import ShardedParameter

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def narrowed(model: nn.Module, parameters: list[nn.Parameter]) -> dict[torch.Tensor, torch.dtype]:
    """The parameters whose type must change to the job's precision."""
    precision = _DTYPES[session.identity.precision]
    # A model that already has weights in that precision has chosen which stay wider, as LoRA does.
    if precision == torch.float32 or any(parameter.dtype == precision for parameter in parameters):
        return {}
    # PyTorch needs these in the type of their running statistics, which are buffers and stay as they are.
    norms = (module for module in model.modules() if getattr(module, "running_mean", None) is not None)
    wide = {parameter for module in norms for parameter in module.parameters(recurse=False)}
    return {parameter: precision for parameter in parameters if parameter not in wide}


def cast_inputs(model: nn.Module, dtypes: dict[torch.Tensor, torch.dtype]) -> None:
    """Casts at the model, and again at each such module, whose input an fp32 buffer may have widened."""
    for module in model.modules() if dtypes else ():
        if module is model or any(parameter in dtypes for parameter in module.parameters(recurse=False)):
            module.register_forward_pre_hook(_Cast(), prepend=True, with_kwargs=True)


class _Cast:
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not kwargs and all(isinstance(x, torch.Tensor) and x.dtype != torch.float32 for x in args):
            return None
        dtype = _DTYPES[session.identity.precision]
        return _torch.tree_map_only(
            torch.Tensor, lambda x: x.to(dtype) if x.dtype == torch.float32 else x, (args, kwargs)
        )

    def __reduce__(self) -> Any:
        # A copy of the model has its original types again.
        return functools.partial, (_leave_inputs,)


def _leave_inputs(*_: Any) -> None:
    pass


@functools.cache
def average_masters() -> None:
    """Has `AveragedModel`, which has no hooks and needs equal types, read masters for narrowed weights."""
    _torch.patch("average", _on_masters)


def _on_masters(update: Any) -> Any:
    @functools.wraps(update)
    def update_parameters(self: Any, model: Any) -> None:
        parameters = [p._plain() if isinstance(p, ShardedParameter) else p for p in model.parameters()]
        plain: Any = SimpleNamespace(parameters=lambda: iter(parameters), buffers=model.buffers)
        update(self, plain)

    return update_parameters
