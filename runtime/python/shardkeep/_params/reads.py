"""Tells a script's own uses of a weight from the model's, where the two need different answers."""

import dis
import functools
import sys
import traceback
from types import CodeType, FrameType
from typing import Any

import torch

from .. import _torch
from .._torch import OpOverload, aten
from .views import View

ARITHMETIC = frozenset(
    (
        aten.clone.default,
        _torch.CONVERT,
        aten.zeros_like.default,
        aten.add.Tensor,
        aten.sub.Tensor,
        aten.mul.Tensor,
        aten.div.Tensor,
        aten.lerp.Scalar,
    )
)
"""What scripts back weights up with, and compute averages and new weights with."""


def needs_masters(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether it is arithmetic on weights outside the model, where small changes must last."""
    narrowed = [arg for arg in args if isinstance(arg, View) and arg._stored.is_narrowed]
    if not narrowed or any(t._stored.is_dtensor for t in narrowed):
        return False
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    # `reshape` makes such a clone of a transposed weight on its way to a product.
    if kwargs.get("memory_format") == torch.contiguous_format and not narrowed[0].is_contiguous():
        return False
    if any(t.ndim and t.shape != narrowed[0].shape for t in tensors):
        return False
    # A normalized weight, which is a quotient of two tensors, usually meets activations next.
    if kwargs.get("dtype") not in (None, torch.float32) or (op is aten.div.Tensor and tensors[1:]):
        return False
    if _torch.is_in_backward() or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
        return False
    return not any("forward" in frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))


def only_compares(frame: FrameType) -> bool:
    """Whether the result of the frame's current call goes straight into `==` or `!=`."""
    return _only_compares(frame.f_code, frame.f_lasti)


@functools.lru_cache(1024)
def _only_compares(code: CodeType, position: int) -> bool:
    above = 0  # How many values are on the stack above the result.
    for step in (step for step in dis.get_instructions(code) if step.offset > position):
        if step.opname == "COMPARE_OP" and above <= 1:
            return step.argval in ("==", "!=")
        above += dis.stack_effect(step.opcode, step.arg)
        if above < 1 or step.opcode in dis.hasjrel:
            break
    return False


def is_triton(frame: FrameType) -> bool:
    """Triton takes addresses anew for each launch, and keeps none."""
    return str(frame.f_globals.get("__name__")).startswith("triton.")
