"""Tells a script's own uses of a weight from the model's, where the two need different answers."""

import dis
import sys
import traceback
from types import FrameType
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
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    narrowed = [t for t in tensors if isinstance(t, View) and t._stored.is_narrowed]
    if not narrowed or any(t._stored.is_dtensor for t in narrowed):
        return False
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
    """Whether the result of the frame's current call goes into `==` or `!=`, with no operator before that."""
    later = (i for i in dis.get_instructions(frame.f_code) if i.offset > frame.f_lasti)
    use = next((i for i in later if not i.opname.startswith(("LOAD_", "PRECALL", "CALL", "EXTENDED"))), None)
    return use is not None and use.opname == "COMPARE_OP" and use.argval in ("==", "!=")
