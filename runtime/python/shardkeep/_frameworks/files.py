"""Lets a framework write and read its own files, with little memory and with no harm from a restart."""

import contextlib
import ctypes
import functools
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._resume import replay, samples
from .._runtime.job import say
from .._session import session


@contextlib.contextmanager
def copies_on_disk(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Has `state_dict()` give mapped files in `folder`, so that only one tensor is in memory at a time."""
    # With a fixed name, the next save removes what a crash has left.
    scratch, numbers = Path(folder, f".shardkeep-copies-{session.identity.rank}"), itertools.count()

    def put_aside(value: torch.Tensor) -> torch.Tensor:
        if value.nbytes <= samples.SMALL_BYTES:
            return value
        # The small objects that stay would otherwise keep glibc from using the freed copies again.
        ctypes.CDLL(None).malloc_trim(0)
        scratch.mkdir(parents=True, exist_ok=True)
        path = scratch / str(next(numbers))
        path.write_bytes(value.as_strided((value.numel(),), (1,)).view(torch.uint8).numpy().data)
        mapped = torch.from_file(str(path), shared=False, size=value.numel(), dtype=value.dtype, device="cpu")
        return mapped.as_strided(value.shape, value.stride())

    if session.put_aside or "://" in os.fspath(folder):
        yield
        return
    session.put_aside = put_aside
    try:
        yield
    finally:
        session.put_aside = None
        shutil.rmtree(scratch, ignore_errors=True)


def mute_save_pretrained(model: nn.Module) -> None:
    """After a restart, the method does nothing until the loop has caught up, as `shardkeep.save` does."""
    owner = next((kind for kind in type(model).__mro__ if "save_pretrained" in vars(kind)), None)
    if owner and session.is_replaying:
        _mute(owner)


@functools.cache
def _mute(owner: Any) -> None:
    save = owner.save_pretrained

    @functools.wraps(save)
    def save_pretrained(*args: Any, **kwargs: Any) -> Any:
        return None if replay.strays() else save(*args, **kwargs)

    owner.save_pretrained = save_pretrained


@contextlib.contextmanager
def loading(path: object) -> Iterator[None]:
    """A restart gets its state from the sidecars, so the file may be half written, or rotated away."""
    try:
        yield
    except Exception as error:  # Each format has errors of its own.
        if not session.is_replaying:
            raise
        say(f"the job goes on from its own state, without {path}, which cannot be loaded again: {error}")
