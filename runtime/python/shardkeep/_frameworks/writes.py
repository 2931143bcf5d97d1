"""Keeps the script's own files as they are while a restart runs the code of earlier steps again.

That code has run to its end before, and now sees newer weights, so all that it could write is wrong.
"""

import builtins
import contextlib
import functools
import io
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import IO, Any

import torch

from .._resume import replay, script
from .files import is_behind

# These write only where they are told to. Other libraries have caches and locks, which must go on working.
_WRITERS = {"PIL", "codecs", "gzip", "matplotlib", "numpy", "os", "pandas", "pathlib", "shutil", "zipfile"}

_diverted: weakref.WeakKeyDictionary[IO[Any], str] = weakref.WeakKeyDictionary()
"""The files that write to nowhere, with the paths that they stand for."""
_early: weakref.WeakKeyDictionary[IO[Any], tuple[Path, bytes]] = weakref.WeakKeyDictionary()
"""Those that were opened before the loop, with what they held then."""
_LARGEST_LOG = 64 << 20


def guard(is_old: Callable[[], bool] = is_behind) -> None:
    """While the code that runs `is_old`, the script neither changes nor deletes a file that exists."""
    if not (resumed := replay.current()):
        return
    stand_ins: list[tuple[Any, str, Callable[..., Any]]] = [
        (builtins, "open", _open),
        (io, "open", _open),
        (torch, "save", _save),
        (os, "mkdir", _mkdir),
        *((os, name, _move) for name in ("rename", "replace", "symlink")),
        *((os, name, _remove) for name in ("remove", "unlink", "rmdir")),
    ]
    for owner, name, stand_in in stand_ins:
        stock = getattr(owner, name)
        setattr(owner, name, _while_old(stock, stand_in, is_old))
        resumed.at_catch_up.append(functools.partial(setattr, owner, name, stock))
    resumed.at_first_pass.append(_divert_early)
    resumed.at_catch_up.append(_reconnect)


def _while_old(
    stock: Callable[..., Any], stand_in: Callable[..., Any], is_old: Callable[[], bool]
) -> Callable[..., Any]:
    # A loader's worker that is forked now never catches up.
    trainer = os.getpid()

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        if os.getpid() == trainer and _is_for_script(sys._getframe().f_back):
            if is_old():
                return stand_in(stock, *args, **kwargs)
            if stand_in is _open and (resumed := replay.current()) and not resumed.has_looped:
                return _open_early(stock, *args, **kwargs)
        return stock(*args, **kwargs)

    return call


def _is_for_script(frame: FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _WRITERS:
        frame = frame.f_back
    return frame is not None and script.is_script(frame.f_globals.get("__name__", ""))


def _is_file(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and os.path.isfile(path)


def _open(stock: Callable[..., Any], /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if not ({*mode} & {*"wax"} and _is_file(file)):
        return stock(file, mode, *args, **kwargs)
    with tempfile.TemporaryFile() as nowhere:
        opened = stock(file, mode, *args, **kwargs | {"opener": lambda *_: os.dup(nowhere.fileno())})
    _diverted[opened] = os.path.abspath(file)
    return opened


def _open_early(stock: Callable[..., Any], /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    """The script may read what it writes here, so nothing is undone until the file turns out to be a log."""
    held = b""
    if {*mode} & {*"wa"} and "+" not in mode and _is_file(file) and os.path.getsize(file) <= _LARGEST_LOG:
        with contextlib.suppress(PermissionError):
            held = Path(file).read_bytes()
    opened = stock(file, mode, *args, **kwargs)
    if held:
        _early[opened] = Path(file).absolute(), held
    return opened


def _divert_early() -> None:
    """A file that stays open into the loop gets back what it held."""
    while _early:
        opened, (path, held) = _early.popitem()
        if not opened.closed:
            opened.flush()
            path.write_bytes(held)
            with tempfile.TemporaryFile() as nowhere:
                os.dup2(nowhere.fileno(), opened.fileno(), inheritable=False)
            _diverted[opened] = str(path)


def _reconnect() -> None:
    """A file that is still open, such as this epoch's log, goes on at the end of the real one."""
    for opened, path in list(_diverted.items()):
        if not opened.closed:
            opened.flush()
            with open(path, "ab") as real:
                os.dup2(real.fileno(), opened.fileno(), inheritable=False)


def _save(stock: Callable[..., Any], /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    if not (_is_file(f) or f in _diverted):
        stock(obj, f, *args, **kwargs)


def _mkdir(stock: Callable[..., Any], /, path: Any, *args: Any, **kwargs: Any) -> None:
    # The script may think that it has just removed it.
    if not os.path.isdir(path):
        stock(path, *args, **kwargs)


def _move(stock: Callable[..., Any], /, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    if not os.path.lexists(dst) and os.path.lexists(src):
        stock(src, dst, *args, **kwargs)


def _remove(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """The save that would take the file's place does nothing either."""
