"""Chooses where to cut a graph, so that each part needs the weights of about one block of the model."""

import itertools
import re

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .. import _torch
from .._runtime.stored import Stored
from .aliases import Aliases

MOST_BYTES = 2 << 30
"""Past this, a block is cut too."""


def choose(graph: Graph, weights: dict[Node, list[Stored]]) -> dict[Node, int]:
    """The number of each operator's part. `weights` has those that are in each input.

    It adds copies to the graph, so that no part writes to a result of another.
    """
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "get_attr", "output")]
    can_start, aliases = _possible_starts(nodes), Aliases(graph, nodes)
    starts: dict[int, list[Node]] = {}
    held: set[Stored] = set()
    last, block = 0, ""
    for at, node in enumerate(nodes):
        used = [stored for argument in node.all_input_nodes for stored in weights.get(argument, ())]
        if not used:
            continue
        is_full = sum(stored.layout.nbytes for stored in held) > MOST_BYTES
        ends_block = _block_of(used[0]) != block and len({stored.chunk for stored in (*held, *used)}) > 1
        is_due = bool(held) and (is_full or ends_block)
        places = (start for start in range(last + 1, at + 1) if is_due and can_start[start])
        if gap := {start: copies for start in places if (copies := aliases.copies(start)) is not None}:
            # The start of the module, so that no kernel which could be fused is cut.
            entered = _modules(node) - _modules(nodes[last])
            start = next((start for start in gap if _modules(nodes[start]) & entered), max(gap))
            starts[start], held = gap[start], set()
        held.update(used)
        last, block = at, _block_of(used[0])
    parts = dict(zip(nodes, itertools.accumulate(int(at in starts) for at in range(len(nodes))), strict=True))
    for start, copies in reversed(starts.items()):
        for value in copies:
            _copy_before(nodes[start], value, parts)
    return parts


def _copy_before(first: Node, value: Node, parts: dict[Node, int]) -> None:
    later = [user for user in value.users if parts.get(user, parts[first]) >= parts[first]]
    with first.graph.inserting_before(first):
        copy = first.graph.call_method("clone", (value,))
    copy.meta, parts[copy] = dict(value.meta), parts[first]
    for user in later:
        user.replace_input_with(value, copy)


def _block_of(stored: Stored) -> str:
    """Its name up to the first index, as in `model.layers.3`, or else its module's."""
    indexed = re.match(r"(.*?\.)??\d+(?=\.)", stored.name)
    return indexed[0] if indexed else stored.name.rpartition(".")[0]


def _modules(node: Node) -> set[str]:
    return set(node.meta.get("nn_module_stack", ()))


def _possible_starts(nodes: list[Node]) -> list[bool]:
    """For each node, whether all that is alive before it can pass from one graph to another."""
    positions, blocked_until, possible = {node: at for at, node in enumerate(nodes)}, -1, []
    modes: list[str] = []
    for at, node in enumerate(nodes):
        possible.append(at > blocked_until and not modes)
        modes = _modes_after(modes, getattr(node.target, "__name__", ""))
        # A later part might save an inference tensor for backward.
        if not _can_pass(node) or _torch.ENTER_INFERENCE in modes:
            blocked_until = max([blocked_until, *(positions.get(user, -1) for user in node.users)])
    return possible


def _modes_after(modes: list[str], name: str) -> list[str]:
    """The calls whose effect on PyTorch's own state a later call has yet to end, as in `torch.func`."""
    if modes and name == _torch.MODE_ENDS[modes[-1]]:
        return modes[:-1]
    # Hooks are not disabled in levels: one call enables them again.
    is_repeated = name == _torch.DISABLE_HOOKS and name in modes
    return [*modes, name] if name in _torch.MODE_ENDS and not is_repeated else modes


def _can_pass(node: Node) -> bool:
    value = node.meta.get("example_value")
    if isinstance(value, torch.Tensor) and _torch.is_inside_transform(value):
        return False
    if isinstance(value, torch.Tensor | torch.SymInt):
        return not free_unbacked_symbols(value)
    return node.target is _torch.ENTER_AUTOCAST
