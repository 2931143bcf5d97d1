"""Keeps the gradient of an embedding to the rows that were looked up.

Autograd would fill a whole table with zeros, and for a tied weight add that into a second one. In a language
model those are the largest tensors of a step. A lookup that is not caught here takes that way, to the same
result. So does any on a GPU, where filling is quick and finding the rows would stall the stream.
"""

import collections
import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch
from .._session import session


class _Latest(collections.deque[tuple[Any, ...]]):
    """The lookup whose node has yet to be hooked, if any."""

    def __init__(self) -> None:
        super().__init__(maxlen=1)


def note(
    output: torch.Tensor,
    weight: torch.Tensor,
    indices: torch.Tensor,
    padding: int = -1,
    by_frequency: bool = False,
    _sparse: bool = False,
) -> None:
    """Takes the result and the arguments of `aten.embedding`."""
    is_plain = type(indices) is torch.Tensor and indices.is_cpu
    if is_plain and torch.is_grad_enabled() and weight.requires_grad and indices.numel() < len(weight):
        # A copy, since under hooks on saved tensors the script may reuse its own.
        session[_Latest].append((weakref.ref(output), indices.clone(), padding, by_frequency))


def follow() -> None:
    """For the next operator to call, since autograd makes the lookup's node only after it has returned."""
    if not session[_Latest]:
        return
    # Another thread may have been quicker.
    with contextlib.suppress(IndexError):
        output, *arguments = session[_Latest].pop()
        if (node := getattr(output(), "grad_fn", None)) and node.name() == "EmbeddingBackward0":
            node.register_prehook(functools.partial(_divert, *arguments))


@_torch.outside_graphs
def _divert(
    indices: torch.Tensor, padding: int, by_frequency: bool, gradients: tuple[Any, ...]
) -> tuple[None] | None:
    """Takes the rows, and leaves the node nothing to do."""
    node = _torch.current_node()
    accumulator = node.next_functions[0][0]
    if gradients[0] is None or not _is_only_summed(node, accumulator):
        return None
    ids, places = indices.unique(return_inverse=True)
    rows = torch.ops.aten.embedding_dense_backward(gradients[0], places, len(ids), -1, by_frequency)
    accumulator.variable._add_rows(accumulator, ids, rows.masked_fill_((ids == padding)[:, None], 0))
    return (None,)


def _is_only_summed(node: Any, accumulator: Any) -> bool:
    """Whether the gradient goes straight to a sharded parameter, and nobody else will see it."""
    if accumulator.name() != "torch::autograd::AccumulateGrad":
        return False
    weight = accumulator.variable
    # Not so under `autograd.grad`, `inputs=` or `create_graph`.
    is_plain_backward = _torch.accumulates_everywhere() and not torch.is_grad_enabled()
    if not (is_plain_backward and hasattr(weight, "_add_rows") and weight.requires_grad):
        return False
    tables = [*filter(None, _torch.gradient_hooks(weight)), *_hook_tables(node), *_hook_tables(accumulator)]
    return all(_is_ours(hook) for table in tables for hook in table.values())


def _hook_tables(node: Any) -> Iterator[dict[int, Any]]:
    """Only a handle leads to them."""
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:
            table = handle.hooks_dict_ref()
        yield table


def _is_ours(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("shardkeep.")
