"""Runs an operator on whole copies of values that are in the sidecars, and says which of them it changed."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import _torch
from .._native import Error
from .._runtime.bits import have_same_bits
from .._runtime.regions import Region
from .._runtime.stored import Stored
from .._torch import OpOverload, aten

# Their results share memory with their input, although their schemas do not say so.
_UNDECLARED_VIEWS = (_torch.UNSAFE_VIEW, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)


class View(_torch.Wrapper):
    """Some or all of the elements of a sharded parameter, or of its gradient."""

    _stored: Stored
    _layout: torch.Tensor
    """A meta tensor that says which elements these are."""
    _region: Region
    """Only a weight has one."""
    _scope: Any = None
    """The `Scope` that has given it memory, if any."""

    def _copy(self) -> torch.Tensor:
        return self.detach().clone()

    def _plain(self) -> torch.Tensor:
        """What it would be without `shard`."""
        return self._copy()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._copy().numpy(force=force)
        # It is a copy, so a write to it would be lost.
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._copy().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        memo[id(self)] = plain = self._plain()
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)


V = TypeVar("V", bound=View)


def plain_copy(view: torch.Tensor) -> torch.Tensor:
    """In the view's own type, where `clone()` may give the masters."""
    return torch.empty_like(view).copy_(view)


def is_view(op: OpOverload) -> bool:
    return op in _UNDECLARED_VIEWS or op.is_view


def among(values: Any, kind: type[V]) -> list[V]:
    found = []
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += among(value, kind)
    return found


def written(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the operator writes to."""
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(_torch.schema(op).arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


def is_collective(op: OpOverload) -> bool:
    return op.namespace in ("c10d", "_c10d_functional")


def run_collective(op: OpOverload, args: Any, kwargs: Any, kind: type[V]) -> Any:
    """A collective goes on after its operator has returned, so it reads a copy, and cannot write."""
    # Those of c10d write to their first argument, and do not say so.
    is_undeclared = op.namespace == "c10d" and op.name() != "c10d::send"
    for view in among(args[:1] if is_undeclared else written(op, args, kwargs), kind):
        raise Error(
            f"{op} would write to {view._stored.name} or its gradient, which shardkeep already keeps equal "
            "on all data ranks; leave the call out, or give it a clone()"
        )
    args, kwargs = _torch.tree_map_only(kind, plain_copy, (args, kwargs))
    return op(*args, **kwargs)


def changes_layout(op: OpOverload) -> bool:
    return torch.Tag.inplace_view in op.tags


def run_on_copies(
    op: OpOverload, args: Any, kwargs: Any, kind: type[V], fetch: Callable[[V], torch.Tensor]
) -> tuple[Any, list[tuple[V, torch.Tensor]]]:
    """The result, and the new whole value behind each view that has changed. `fetch` gives the old one."""
    wholes: dict[Stored, torch.Tensor] = {}
    originals: dict[int, V] = {}

    def real(view: V) -> torch.Tensor:
        if view._stored not in wholes:
            wholes[view._stored] = fetch(view)
        layout = view._layout
        tensor = wholes[view._stored].as_strided(layout.shape, layout.stride(), layout.storage_offset())
        originals[id(tensor)] = view
        return tensor

    real_args, real_kwargs = _torch.tree_map_only(kind, real, (args, kwargs))
    targets = {view._stored: view for view in among(written(op, args, kwargs), kind)}
    before = {stored: wholes[stored].clone() for stored in targets}
    result = op(*real_args, **real_kwargs)
    for tensor in _torch.tree_leaves((real_args, real_kwargs)):
        if (view := originals.get(id(tensor))) is not None and tensor.shape != view.shape:
            raise Error(f"{op} would change the shape of {view._stored.name}, which is sharded")
    changed = [(view, wholes[s]) for s, view in targets.items() if not have_same_bits(wholes[s], before[s])]
    return _torch.tree_map_only(torch.Tensor, lambda x: originals.get(id(x), x), result), changed
