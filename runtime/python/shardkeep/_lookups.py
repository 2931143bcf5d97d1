"""Keeps the gradient of an embedding to the rows that were looked up.

Autograd would fill a whole table with zeros, and for a tied weight add that into a second one. In a language
model those are the largest tensors of a step. A lookup that is not caught here takes that way, to the same
result.
"""

import collections
import contextlib
import functools
from typing import Any

import torch

_latest: collections.deque[tuple[Any, ...]] = collections.deque(maxlen=1)


def note(
    output: torch.Tensor,
    weight: torch.Tensor,
    indices: torch.Tensor,
    padding: int = -1,
    by_frequency: bool = False,
    _sparse: bool = False,
) -> None:
    """Takes the result and the arguments of `aten.embedding`."""
    if torch.is_grad_enabled() and weight.requires_grad and indices.numel() < len(weight):
        _latest.append((output, indices, padding, by_frequency))


def follow() -> None:
    """For the next operator to call, since autograd makes the lookup's node only after it has returned."""
    if not _latest:
        return
    # Another thread may have been quicker.
    with contextlib.suppress(IndexError):
        output, *arguments = _latest.pop()
        if (node := output.grad_fn) and node.name() == "EmbeddingBackward0":
            node.register_prehook(functools.partial(_divert, node.next_functions[0][0], *arguments))


def _divert(
    accumulator: Any, indices: torch.Tensor, padding: int, by_frequency: bool, gradients: tuple[Any, ...]
) -> tuple[None] | None:
    """Takes the rows, and leaves the node nothing to do."""
    weight: Any = getattr(accumulator, "variable", None)
    if gradients[0] is None or not _is_only_summed(weight):
        return None
    ids, places = indices.unique(return_inverse=True)
    rows = torch.ops.aten.embedding_dense_backward(gradients[0], places, len(ids), -1, by_frequency)
    weight._add_rows(accumulator, ids, rows.masked_fill_((ids == padding)[:, None], 0))
    return (None,)


def _is_only_summed(weight: Any) -> bool:
    """False if a hook of the user's, `autograd.grad` or a second derivative may want the whole gradient."""
    return (
        hasattr(weight, "_add_rows")
        and weight.requires_grad
        and not weight._backward_hooks
        and len(weight._post_accumulate_grad_hooks) == 1
        and not torch.is_grad_enabled()
        and torch.autograd._is_checkpoint_valid()  # type: ignore[no-untyped-call]
    )
