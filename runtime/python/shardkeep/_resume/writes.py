"""Stands in for the calls through which a restarted script changes its own files. See `disk`."""

import builtins
import contextlib
import functools
import importlib
import io
import os
import shutil
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import IO, Any

import torch

from .. import _torch
from .._session import session
from . import replay, script
from .disk import Disk, alone
from .lost import Lost

# These write only where they are told to. Other libraries have caches and locks, which must go on working.
_WRITERS = {"PIL", "codecs", "gzip", "matplotlib", "numpy", "os", "pandas", "pathlib", "shutil", "zipfile"}
_COMPRESSORS = {".bz2": "bz2", ".gz": "gzip", ".lzma": "lzma", ".xz": "lzma"}

_Call = Callable[..., Any]
_Settle = Callable[[IO[Any] | None], None]
"""Is given the file if that is still open."""


class _Guard:
    def __init__(self) -> None:
        self.began: float | None = None
        self.is_old: Callable[[], bool] = lambda: False
        self.diverted: weakref.WeakKeyDictionary[IO[Any], str] = weakref.WeakKeyDictionary()
        """The open files that do not write to their paths."""
        self.unsettled: dict[Any, tuple[weakref.ref[IO[Any]], _Settle]] = {}
        """By the raw file."""


def guard(is_old: Callable[[], bool] | None = None) -> None:
    """Lasts until the script has caught up. `is_old` tells of earlier code that comes before any pass."""
    state, resumed = session[_Guard], replay.current()
    if not (resumed and resumed.note.places):
        return
    state.is_old = is_old or state.is_old
    if state.began:
        return
    state.began = time.time()
    resumed.settle = _settle_all
    resumed.at_catch_up.append(_end)
    for owner, name, stand_in in _stand_ins():
        stock = getattr(owner, name)
        setattr(owner, name, _for_script(stock, stand_in))
        resumed.at_catch_up.append(functools.partial(setattr, owner, name, stock))


def _stand_ins() -> list[tuple[Any, str, _Call]]:
    rows: list[tuple[Any, str, _Call]] = [
        (builtins, "open", _open),
        (io, "open", _open),
        (torch, "save", _save),
        (torch, "load", _load),
        *((numpy, "savetxt", _savetxt) for numpy in [sys.modules.get("numpy")] if numpy),
        (os, "mkdir", _mkdir),
        (os, "rmdir", _rmdir),
        (os, "symlink", _symlink),
        *((os, name, _move) for name in ("rename", "replace")),
        *((os, name, _remove) for name in ("remove", "unlink")),
    ]
    # Python 3.10's pathlib keeps the functions that it found at its import.
    kept = getattr(Path(), "_accessor", None)
    return rows + [
        (kept, name, call) for owner, name, call in rows if owner in (io, os) and hasattr(kept, name)
    ]


def _for_script(stock: _Call, stand_in: _Call) -> _Call:
    # A loader's worker that is forked now never catches up.
    trainer = os.getpid()

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        if os.getpid() == trainer and session.is_replaying and _is_for_script(sys._getframe().f_back):
            return stand_in(stock, *args, **kwargs)
        return stock(*args, **kwargs)

    return call


def _is_for_script(frame: FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _WRITERS:
        frame = frame.f_back
    return frame is not None and script.is_script(frame.f_globals.get("__name__", ""))


def _is_old() -> bool:
    return replay.is_behind() or session[_Guard].is_old()


def _path(file: Any) -> str:
    """Empty unless it names a file, or nothing yet."""
    if not isinstance(file, str | bytes | os.PathLike):
        return ""
    path = os.path.abspath(os.fsdecode(file))
    is_special = path.startswith(("/dev/std", "/dev/fd/", "/proc/", "/sys/"))
    return "" if is_special or (os.path.exists(path) and not os.path.isfile(path)) else path


def _is_kept(path: str) -> bool:
    return bool(path) and _is_old() and not session[Disk].is_free(path)


def _begin_write(path: str, appends: bool = False) -> Callable[[bool], None]:
    """The result is to be told whether the write was exact."""
    keep = session[Disk].before_write(path, appends)

    def end(is_exact: bool) -> None:
        if is_exact:
            keep()
        if _is_old():
            session[Disk].undo(path)

    return end


def _note_read(path: str) -> None:
    session[Disk].before_read(path)
    if session[Disk].is_wrong(path):
        replay.strays()


def _open(stock: _Call, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    path, disk, diverted = _path(file), session[Disk], session[_Guard].diverted
    if not (path and {*mode} & {*"wax"}):
        _note_read(path)
        return stock(file, mode, *args, **kwargs)
    if _is_kept(path):
        return _open_draft(functools.partial(stock, file, mode, *args, **kwargs), path, "a" in mode)
    try:
        with alone(path):
            is_free, end = disk.is_free(path), _begin_write(path, "a" in mode)
            opened = stock(file, mode, *args, **kwargs)
    except OSError:
        disk.undo(path)
        raise

    def settle(still_open: IO[Any] | None) -> None:
        # A file that stays open into the loop is a log, and gets back the lines that it had.
        log = still_open if "+" not in mode else None
        end(replay.is_exact() and (is_free or not log))
        if log:
            diverted[log] = path

    return _settled_by(settle, opened)


def _open_draft(open_: _Call, path: str, appends: bool) -> IO[Any]:
    drafts = session[Disk].drafts
    begun = drafts.pop(path, None)
    draft = (appends and begun) or session[Disk].scratch()
    opened: IO[Any] = open_(opener=lambda _, flags: os.open(draft, flags, 0o600))
    session[_Guard].diverted[opened] = path

    def settle(still_open: IO[Any] | None) -> None:
        if replay.is_exact() and not still_open and (begun or not appends):
            drafts[path] = draft
        else:
            os.remove(draft)

    return _settled_by(settle, opened)


def _settled_by(settle: _Settle, opened: IO[Any]) -> IO[Any]:
    """The script may use the weights while the file is open, so that is judged at a close or a pass."""
    buffered = getattr(opened, "buffer", opened)
    raw: Any = getattr(buffered, "raw", buffered)
    unsettled, trainer = session[_Guard].unsettled, os.getpid()

    def close() -> None:
        del raw.close
        raw.close()
        if unsettled.pop(raw, None) and os.getpid() == trainer:
            settle(None)

    raw.close, unsettled[raw] = close, (weakref.ref(opened), settle)
    return opened


def _settle_all() -> None:
    state = session[_Guard]
    while state.unsettled:
        raw, (reference, settle) = state.unsettled.popitem()
        del raw.close
        if opened := reference():
            opened.flush()
        settle(opened)
        if opened and opened in state.diverted:
            with tempfile.TemporaryFile() as nowhere:
                os.dup2(nowhere.fileno(), opened.fileno(), inheritable=False)
    session[Disk].undo()


def _end() -> None:
    """A file that is still open, such as this epoch's log, goes on at the end of the real one."""
    _settle_all()
    session[Disk].end()
    for opened, path in list(session[_Guard].diverted.items()):
        if not opened.closed:
            opened.flush()
            with open(path, "ab") as real:
                os.dup2(real.fileno(), opened.fileno(), inheritable=False)


def _save(stock: _Call, /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    with _open(open, f, "wb") if _path(f) else contextlib.nullcontext(f) as file:
        # Pickling would gather the weights for nothing, or stop at those that the script was not given.
        is_unused = file in session[_Guard].diverted and not replay.is_exact()
        if not (is_unused or (_path(f) and _has_withheld_weights(obj))):
            stock(obj, file, *args, **kwargs)


def _has_withheld_weights(obj: Any) -> bool:
    return any(type(leaf) is Lost for leaf in _torch.tree_leaves(obj)) and replay.strays()


def _savetxt(stock: _Call, /, fname: Any, *args: Any, **kwargs: Any) -> None:
    """NumPy would use the `open` that it found at its import."""
    with contextlib.ExitStack() as stack:
        if path := _path(fname):
            fname = stack.enter_context(_open(open, fname, "wb"))
            if module := _COMPRESSORS.get(Path(path).suffix):
                fname = stack.enter_context(importlib.import_module(module).open(fname, "wb"))
        stock(fname, *args, **kwargs)


def _load(stock: _Call, /, f: Any, *args: Any, **kwargs: Any) -> Any:
    _note_read(_path(f))
    return stock(f, *args, **kwargs)


def _move(stock: _Call, /, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    disk, source, target = session[Disk], _path(src), os.path.abspath(os.fsdecode(dst))
    if _is_old() and (os.path.isdir(target) or not (_is_new(src) and disk.is_free(target))):
        if source and _is_new(src) and not disk.is_wrong(source) and replay.is_exact() and _path(dst):
            disk.drafts[target] = shutil.move(source, disk.scratch())
        # An earlier restart may have made the folder.
        for path in filter(disk.is_wrong, map(str, Path(target).rglob("*"))):
            disk.condemn(path)
        return
    is_exact = replay.is_exact() and not disk.is_wrong(source)
    inner = (Path(target, one.relative_to(src)) for one in Path(src).rglob("*") if one.is_file())
    written = ([Path(target)] if source else inner) if _is_new(src) else ()
    ends = [_begin_write(str(path)) for path in written]
    stock(src, dst, *args, **kwargs)
    for end in ends:
        end(is_exact)


def _is_new(path: Any) -> bool:
    """Whether it was written since the restart, be it by a library."""
    if os.path.isdir(path):
        return all(map(_is_new, Path(path).iterdir()))
    return os.path.exists(path) and (
        os.path.getmtime(path) >= (session[_Guard].began or 0) or session[Disk].is_wrong(_path(path))
    )


def _remove(stock: _Call, /, path: Any, *, dir_fd: int | None = None) -> None:
    whole = _path(path if dir_fd is None else Path(os.readlink(f"/proc/self/fd/{dir_fd}"), path))
    if not _is_old() or (_is_new(whole) and session[Disk].is_free(whole)):
        stock(path, dir_fd=dir_fd)


def _symlink(stock: _Call, /, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    if not _is_old() or (os.path.lexists(src) and not os.path.lexists(dst)):
        stock(src, dst, *args, **kwargs)


def _mkdir(stock: _Call, /, path: Any, *args: Any, **kwargs: Any) -> None:
    # The script may think that it has just removed it.
    if not (_is_old() and os.path.isdir(path)):
        stock(path, *args, **kwargs)


def _rmdir(stock: _Call, /, *args: Any, **kwargs: Any) -> None:
    if not _is_old():
        stock(*args, **kwargs)
