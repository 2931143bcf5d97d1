"""Chooses the type of each working weight."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._runtime import memory
from .._runtime.safetensors import Loader
from .._runtime.stored import DTYPE_NAMES
from .._session import session
from .gradients import ShardedParameter

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def working_dtype() -> torch.dtype:
    return _DTYPES[session.identity.precision]


def narrowed(
    model: nn.Module, parameters: dict[str, torch.Tensor], loaders: Mapping[torch.Tensor, Loader]
) -> dict[torch.Tensor, torch.dtype]:
    """The parameters whose type must change to the job's precision. Every rank must call it."""
    precision = working_dtype()
    if precision == torch.float32:
        return {}
    # The tensors inside a quantized one are no parameters, and keep their types.
    parameters = {
        name: p for name, p in parameters.items() if isinstance(p, nn.Parameter) and p.dtype in DTYPE_NAMES
    }
    # A model that already has weights in that precision has chosen which stay wider, as LoRA does.
    if any(parameter.dtype == precision for parameter in parameters.values()):
        parameters = {}
    wide = set(_kept_wide(model, precision))
    parameters = {name: parameter for name, parameter in parameters.items() if parameter not in wide}
    # Only the first rank's values count.
    candidates = parameters.items() if session.identity.data_rank == 0 else ()
    found = [name for name, parameter in candidates if _is_packed(parameter, loaders.get(parameter))]
    packed = set(json.loads(memory.share_text(json.dumps(found))))
    return {parameter: precision for name, parameter in parameters.items() if name not in packed}


def _kept_wide(model: nn.Module, precision: torch.dtype) -> Iterator[nn.Parameter]:
    for module in model.modules():
        # PyTorch needs these in the type of their running statistics, which are buffers and stay as they are.
        if getattr(module, "running_mean", None) is not None:
            yield from module.parameters(recurse=False)
        # As `from_pretrained` reads them: the list that is not strict is against fp16's narrow range.
        globs = [*(getattr(module, "_keep_in_fp32_modules_strict", None) or ())]
        if precision == torch.float16:
            globs += getattr(module, "_keep_in_fp32_modules", None) or ()
        if globs:
            pattern = re.compile("|".join(globs).replace("*", ".*"))
            yield from (
                p for name, p in module.named_parameters(remove_duplicate=False) if pattern.search(name)
            )


def lose_bits(dtypes: Mapping[torch.Tensor, torch.dtype], loaders: Mapping[torch.Tensor, Loader]) -> bool:
    """Whether narrowing rounds any of the first rank's values. Every rank must call it."""

    def is_rounded(parameter: torch.Tensor, dtype: torch.dtype) -> bool:
        if parameter in loaders:
            return loaders[parameter]("meta").dtype != dtype
        own = _torch.local_tensor(parameter).detach()
        return own.is_meta or not torch.equal(own.to(dtype).to(own.dtype), own)

    candidates = dtypes.items() if session.identity.data_rank == 0 else ()
    return bool(memory.share_text("yes" * any(is_rounded(*each) for each in candidates)))


def _is_packed(parameter: torch.Tensor, loader: Loader | None) -> bool:
    """Whether it is a container of bits, such as 4-bit weights, which a cast would take for numbers."""
    if parameter.requires_grad or (loader and loader("meta").dtype != parameter.dtype):
        return False
    if hasattr(parameter, "quant_state") or (parameter.is_meta and not loader):
        return hasattr(parameter, "quant_state")
    # Read as floats, packed bits have NaNs and huge numbers among them, and weights have neither.
    least, most = (loader("cpu") if loader else _torch.local_tensor(parameter)).aminmax()
    return not all(abs(bound.item()) <= torch.finfo(torch.float16).max for bound in (least, most))


@functools.cache
def average_masters() -> None:
    """Has `AveragedModel`, which has no hooks and needs equal types, read masters for narrowed weights."""
    _torch.patch("average", _on_masters)


def _on_masters(update: Any) -> Any:
    @functools.wraps(update)
    def update_parameters(self: Any, model: Any) -> Any:
        if any(isinstance(p, ShardedParameter) for p in self.parameters()):
            return update(self, model)
        parameters = [p._plain() if isinstance(p, ShardedParameter) else p for p in model.parameters()]
        plain: Any = SimpleNamespace(parameters=lambda: iter(parameters), buffers=model.buffers)
        return update(self, plain)

    return update_parameters
