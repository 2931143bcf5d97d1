"""Sorts a model's tensors into those to shard and those to leave, and refuses what can be neither."""

import bisect
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim import Optimizer

from .. import _torch
from .._native import Error
from .._runtime.device import HOST, device
from .._runtime.stored import DTYPE_NAMES
from .._session import session
from . import quantized
from .views import View

_SMALL_BYTES = 64
"""An integer parameter of at most this size stays in the trainer, as it is often a counter."""


def survey(
    model: nn.Module, optimizers: list[Optimizer], may_be_empty: bool
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The tensors to shard, and those that stay in the trainer."""
    named: dict[Any, str] = {parameter: name for name, parameter in model.named_parameters()}
    for index, group in enumerate(group for optimizer in optimizers for group in optimizer.param_groups):
        for position, parameter in enumerate(group["params"]):
            named.setdefault(parameter, f"optimizer.param_groups[{index}]['params'][{position}]")

    parameters = {}
    kept = dict(model.named_buffers())
    for parameter, name in named.items():
        for path, tensor in quantized.leaves(name, parameter):
            if isinstance(tensor, View):
                continue
            _check(path, tensor)
            if _is_worth_sharding(_torch.local_tensor(tensor)):
                parameters[path] = tensor
            elif tensor is parameter:
                kept[name] = parameter
    for name, tensor in () if may_be_empty else (parameters | kept).items():
        if tensor.is_meta:
            raise Error(f"{name} is on the meta device and has no values; give shard() weights= or init=")
    for module in model.modules():
        _copy_derived_weights(module)
    _check_aliases(parameters, kept | _attributes(model))
    return parameters, kept


def _is_worth_sharding(tensor: torch.Tensor) -> bool:
    if tensor.dtype in DTYPE_NAMES:
        return tensor.numel() > 0
    return tensor.nbytes > _SMALL_BYTES and not (tensor.is_complex() or tensor.is_quantized)


def _check(name: str, parameter: torch.Tensor) -> None:
    if nn.parameter.is_lazy(parameter):
        raise Error(
            f"{name} belongs to a lazy module and has no shape yet; run the model once before shard()"
        )
    if not _is_plain(_torch.local_tensor(parameter)):
        raise Error(
            f"{name} is a {type(parameter).__name__} in {parameter.layout} layout; use a plain dense tensor, "
            "a DTensor, or a frozen one that has __tensor_flatten__"
        )
    if parameter.device not in (HOST, device()) and not parameter.is_meta:
        fix = (
            "the job's spec.device gives this rank"
            if session.has_sidecar
            else "without `shardkeep run` it must be on"
        )
        raise Error(f"{name} is on {parameter.device}, but {fix} {device()}; use .to(shardkeep.device())")
    if parameter.requires_grad and parameter.dtype not in DTYPE_NAMES:
        raise Error(f"{name} is {parameter.dtype}, which cannot be trained; use float32, bfloat16 or float16")
    if parameter.grad is not None:
        raise Error(f"{name} already has a gradient, which would be lost; call zero_grad() before shard()")


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and tensor.layout == torch.strided
    )


def _copy_derived_weights(module: nn.Module) -> None:
    """These hooks compute a weight before each forward pass. The last one still refers to the parameters."""
    for hook in _torch.forward_pre_hooks(module):
        if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
            name = _torch.pruned_name(hook) if isinstance(hook, BasePruningMethod) else hook.name
            setattr(module, name, getattr(module, name).detach().clone())


def _attributes(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) is torch.Tensor
    }


def _check_aliases(parameters: dict[str, torch.Tensor], others: dict[str, torch.Tensor]) -> None:
    """A tensor that shared a parameter's memory would not follow its updates in the sidecars."""
    trained = {name for name, parameter in parameters.items() if parameter.requires_grad}
    tensors = {**others, **parameters}
    spans = sorted(
        (t.data_ptr(), t.data_ptr() + t.nbytes, name) for name, t in tensors.items() if _is_dense(t)
    )
    for index, (_, end, name) in enumerate(spans):
        for _, _, other in spans[index + 1 : bisect.bisect_left(spans, (end,))]:
            if trained & {name, other} and tensors[name] is not tensors[other]:
                raise Error(
                    f"{name} and {other} share memory but are two tensors; assign one parameter to the other "
                    "to tie them, or take the view in forward()"
                )


def _is_dense(tensor: torch.Tensor) -> bool:
    if not _is_plain(tensor) or tensor.is_meta or not tensor.numel():
        return False
    return tensor.numel() == 1 + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
