"""Makes a loop over a framework's prepared loader resume, with no call of `resumable`."""

import functools
from collections.abc import Iterator
from typing import Any, TypeVar

from .._resume import trials

T = TypeVar("T")

_ROOTS = "_shardkeep_roots"


def make_resume(loader: T, **roots: Any) -> T:
    """Changes the loader's class, since libraries test for theirs. The loop also changes `roots`."""
    if _ROOTS not in vars(loader):
        # Accelerate's loaders hide `__class__` behind a property.
        kind: type = type(loader)
        vars(object)["__class__"].__set__(loader, _resuming(kind))
        vars(loader)[_ROOTS] = roots
    return loader


@functools.cache
def _resuming(kind: Any) -> type:
    def iterate(loader: Any) -> Iterator[Any]:
        roots = {"loader": loader, **vars(loader)[_ROOTS]}
        return trials.prepared(loader, functools.partial(kind.__iter__, loader), roots)

    def reduce(loader: Any, protocol: int) -> Any:
        """A copy is of the framework's own class."""
        return object.__new__, (kind,), {name: part for name, part in vars(loader).items() if name != _ROOTS}

    methods = {"__iter__": iterate, "__reduce_ex__": reduce}
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, **methods})
