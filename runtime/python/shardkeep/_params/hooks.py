"""Keeps our hooks on a module out of its copies and pickles."""

import weakref
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.hooks import RemovableHandle


def leave_out_of_copies(handles: Iterable[RemovableHandle]) -> None:
    """The module keeps the dictionaries that it has, since the handles of the user's hooks refer to them."""
    for handle in handles:
        for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref):
            # `copy` and `pickle` look this up on the object, not on its class.
            vars(reference()).setdefault("__reduce_ex__", _WithoutOurs(reference)).ours.add(handle.id)


@dataclass
class _WithoutOurs:
    hooks: weakref.ref[Any]
    ours: set[int] = field(default_factory=set)

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        theirs = [(key, hook) for key, hook in (self.hooks() or {}).items() if key not in self.ours]
        return OrderedDict, (), None, None, iter(theirs)
