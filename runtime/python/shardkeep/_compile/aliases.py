"""Finds the places where cutting a graph would separate tensors that share memory.

A backend compiles each part as if nothing came after it. It may give two results one buffer, save a result
for backward, or make a view again from its base, without the hook or the `Function` that was between them.
"""

import collections
import itertools
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import _torch
from .._params import views

# They change what a tensor is to autograd, and so to every use of it.
_REWIRING = frozenset({"detach_", "register_hook", "requires_grad_", "retain_grad", "set_"})


@dataclass
class _Storage:
    values: list[Node] = field(default_factory=list)
    """The nodes whose results are on it."""
    last_write: int = -1
    is_rewired: bool = False
    irregular: set[Node] = field(default_factory=set)
    """The views whose gradient does not simply go to their base."""


class Aliases:
    """A cut is given as the position, among `nodes`, of the first operator after it."""

    def __init__(self, graph: Graph, nodes: list[Node]) -> None:
        self._positions = {node: at for at, node in enumerate(nodes)}
        self._has_grad = list(itertools.accumulate(nodes, _grad_mode_after, initial=torch.is_grad_enabled()))
        storages: dict[Any, _Storage] = collections.defaultdict(_Storage)
        for node in graph.nodes:
            for key in _storages(node):
                storages[key].values.append(node)
        for at, node in enumerate(nodes):
            for key in (key for target in _written(node) for key in _storages(target)):
                storages[key].last_write = at
            for key in _storages(node.all_input_nodes[0]) if _name(node) in _REWIRING else ():
                storages[key].is_rewired = True
            results = _storages(node)
            for base in node.all_input_nodes:
                for value in (value for value in tensors(base) if _storage(value) in results):
                    irregular = storages[_storage(value)].irregular
                    if base in irregular or not self._keeps_gradient(node, value):
                        irregular.add(node)
        self._storages = [s for s in storages.values() if s.last_write >= 0 or s.is_rewired or s.irregular]

    def copies(self, cut: int) -> list[Node] | None:
        """The tensors that the later part must copy before it writes to them, or None if no cut can be."""
        # A backend makes views and edits inputs in the caller's mode, where they would lose their gradients.
        if not self._has_grad[0] and any(self._has_grad):
            return None
        copies = []
        for storage in self._storages:
            # An input is alive from its first use.
            is_given = storage.values[0] not in self._positions or storage.values[0].target is getattr
            first = min(self._uses(storage.values[0]), default=cut) if is_given else -1
            made = [value for value in storage.values if self._positions.get(value, first) < cut]
            alive = [value for value in made if cut <= max(self._uses(value), default=-1)]
            if (alive and storage.is_rewired) or storage.irregular.intersection(alive):
                return None
            if alive and cut <= storage.last_write:
                if is_given or alive[1:] or not self._can_copy(alive[0], cut):
                    return None
                copies += alive
        return copies

    def _keeps_gradient(self, view: Node, base: torch.Tensor) -> bool:
        is_handed_on = _is_checkpoint(view) and any(value is base for value in tensors(view))
        is_plain = self._has_grad[self._positions[view]] and not _is_opaque(view)
        return not base.requires_grad or is_handed_on or is_plain

    def _uses(self, value: Node) -> list[int]:
        return [self._positions.get(user, len(self._positions)) for user in value.users]

    def _can_copy(self, node: Node, cut: int) -> bool:
        """Whether `clone()` would keep its strides and its gradient."""
        value = node.meta["example_value"]
        if not isinstance(value, torch.Tensor) or (value.requires_grad and not self._has_grad[cut]):
            return False
        return value.is_contiguous() or value.is_contiguous(memory_format=torch.channels_last)


def tensors(node: Node) -> list[torch.Tensor]:
    """Its results, as fakes. They are in the state in which the whole graph has left them."""
    values = _torch.tree_leaves(node.meta.get("example_value"))
    return [value for value in values if isinstance(value, torch.Tensor) and value.layout == torch.strided]


def _storage(value: torch.Tensor) -> Any:
    return id(value) if _torch.is_inside_transform(value) else _torch.local_tensor(value).untyped_storage()


def _storages(node: Node) -> set[Any]:
    return set(map(_storage, tensors(node)))


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)) if node.all_input_nodes else ""


def _grad_mode_after(before: bool, node: Node) -> bool:
    return bool(node.args[0]) if node.target is _torch.SET_GRAD_MODE else before


def _is_opaque(node: Node) -> bool:
    """Whether it runs the script's own code, as a `Function` and a checkpoint do."""
    is_torchs = str(getattr(node.target, "__module__", "")).partition(".")[0] in ("torch", "_operator")
    return node.op != "call_method" and (not is_torchs or isinstance(node.target, _torch.HigherOrderOperator))


def _is_checkpoint(node: Node) -> bool:
    return _name(node) == "tag_activation_checkpoint"


def _written(node: Node) -> list[Node]:
    """The inputs to which it may write."""
    name, targets = _name(node), node.all_input_nodes
    if isinstance(node.target, _torch.OpOverload):
        targets = _torch.tree_leaves(views.written(node.target, node.args, node.kwargs))
    elif node.target is operator.setitem or (name.startswith("_foreach_") and name.endswith("_")):
        targets = _torch.tree_leaves(node.args[0])
    elif name in ("batch_norm", "instance_norm"):
        # The running statistics, whose writes are not counted.
        targets = [target for target in targets[1:] if not any(t.requires_grad for t in tensors(target))]
    elif node.meta.get("example_value") is not None:
        # An operator that writes returns its target. A checkpoint cannot write.
        results = set(map(id, tensors(node)))
        may_hide_writes = _is_opaque(node) and not _is_checkpoint(node)
        targets = [
            target
            for target in targets
            for value in tensors(target)
            if (value.is_inference() or _torch.version(value)) and (may_hide_writes or id(value) in results)
        ]
    return [target for target in targets if isinstance(target, Node)]
