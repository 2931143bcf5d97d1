"""A drop-in for `transformers.Trainer`, and for any subclass of it.

Transformers' own loop runs. `_accelerator` sends its gradients to the sidecars, `_progress` keeps its place
there, and `_arguments` refuses what cannot work. `_trainer` hooks the three in around a subclass's methods,
and `_files` goes beneath them.
"""

import functools
from typing import Any, TypeVar, cast

import transformers

from .._native import Error
from ._files import Files
from ._trainer import Loop

__all__ = ["Trainer", "adapt"]

T = TypeVar("T", bound=transformers.Trainer)


class Trainer(Loop, Files):
    """`transformers.Trainer`, with the state in the sidecars. After a restart, `train()` resumes."""


def adapt(cls: type[T]) -> type[T]:
    """A subclass of `cls` that has its state in the sidecars, as in `adapt(trl.SFTTrainer)`."""
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise Error(
            f"adapt() takes a subclass of transformers.Trainer, not {cls!r}; give it the class itself"
        )
    return cast(type[T], _adapted(cast(Any, cls)))


@functools.cache
def _adapted(cls: type) -> type:
    if issubclass(cls, Loop):
        return cls
    if cls is transformers.Trainer:
        return Trainer
    return type(cls.__name__, (Loop, cls, Files), {"__module__": __name__, "__doc__": cls.__doc__})
