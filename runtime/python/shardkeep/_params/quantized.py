"""Frozen weights that a library has quantized: the subclasses of torchao, and bitsandbytes' parameters."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from .. import _torch
from .views import View
from .weight import Weight

V = TypeVar("V", bound=View)


def is_wrapper(tensor: Any) -> bool:
    """Whether it consists of other tensors, which are sharded in its place."""
    is_ours = isinstance(tensor, View) or _torch.is_dtensor(tensor)
    return _torch.is_traceable_wrapper_subclass(tensor) and not is_ours


def leaves(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors inside a frozen wrapper, or else the tensor itself."""
    if is_wrapper(tensor) and not tensor.requires_grad:
        for attribute, inner in _torch.inner_tensors(tensor).items():
            yield from leaves(f"{name}.{attribute}", inner.requires_grad_(False))
    else:
        yield name, tensor


def with_leaves(tensor: Any, kind: type[V], replace: Callable[[V], torch.Tensor]) -> Any:
    if not is_wrapper(tensor):
        return replace(tensor) if isinstance(tensor, kind) else tensor
    return with_inner(tensor, lambda inner: with_leaves(inner, kind, replace))


def with_inner(tensor: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Another like it whose inner tensors are replaced, if it has any."""
    if not _torch.is_traceable_wrapper_subclass(tensor):
        return tensor
    parts = {name: replace(inner) for name, inner in _torch.inner_tensors(tensor).items()}
    return _torch.with_inner_tensors(tensor, parts)


def weights_in(value: Any) -> list[Weight]:
    """The value if it is one, or else those inside a wrapper or a DTensor."""
    if isinstance(value, Weight):
        return [value]
    parts = _torch.inner_tensors(value).values() if _torch.is_traceable_wrapper_subclass(value) else ()
    return [weight for part in parts for weight in weights_in(part)]


def release_copies(module: nn.Module) -> None:
    """Keeps a layer of bitsandbytes from holding its whole weight, or from rewriting it."""
    weight = _torch.own_parameters(module).get("weight")
    if not (isinstance(weight, Weight) and weight.dtype in (torch.int8, torch.uint8)):
        return
    for holder in (weight, vars(module).get("state")):
        if type(getattr(holder, "CB", None)) is torch.Tensor:
            vars(holder)["CB"] = weight.data
    # On such a processor, evaluation would pack the weight anew.
    if vars(module).get("support_avx512bf16_for_cpu"):
        vars(module)["support_avx512bf16_for_cpu"] = False
