"""What becomes of the files that a restarted script writes while it runs earlier code again.

That code has run to its end before, so a file from before the restart stays as it is. A missing file is
written, since the script may read it back. Unless the write was exact, the file is removed once the script
has caught up. A write is exact if the script had seen only what it saw the first time.

Code before the first pass overwrites files too, since a script that never loops may be evaluating a
checkpoint. Such a write, unless it was exact, is undone when the first pass begins. So is one that left only
the first lines of the file, such as the header of a table that the loop has appended to.
"""

import contextlib
import fcntl
import functools
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from time import sleep

from .._runtime.job import say

# The time of a file that is to be removed, by which the next restart knows it after a crash.
_STAMP = 111_111_111


class Disk:
    """All paths are absolute."""

    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._numbers = itertools.count()
        self._written: set[str] = set()
        self._were_empty: set[str] = set()
        self._wrong: dict[str, float | None] = {}
        """With the time that each has, until something else writes it."""
        self._undo: dict[str, Callable[[], object]] = {}
        self._originals: dict[str, str] = {}
        """Copies of the files that exact writes have replaced before the first pass."""
        self.drafts: dict[str, str] = {}
        """Exact writes to files from before the restart. They take effect if the script reads them back."""

    def scratch(self) -> str:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="shardkeep-")
        return os.path.join(self._folder.name, str(next(self._numbers)))

    def is_free(self, path: str) -> bool:
        """Whether it holds nothing from before the restart."""
        return path in self._written or not _stat(path)[0] or self.is_wrong(path)

    def is_wrong(self, path: str) -> bool:
        return _stat(path)[1] == (self._wrong.get(path) or _STAMP)

    def before_read(self, path: str) -> None:
        # It is an input, such as this epoch's data.
        if (draft := self.drafts.pop(path, None)) and not _is_head(draft, path):
            shutil.copyfile(draft, path)
            self._written.add(path)

    def before_write(self, path: str, appends: bool = False) -> Callable[[], None]:
        """Notes how to undo it. The result is to be called if the write turns out to be exact."""
        if path in self._undo or (appends and self.is_wrong(path)):
            self._undo.setdefault(path, functools.partial(self.condemn, path))
            return lambda: None
        (size, time), copy = _stat(path), None
        if appends and size:
            self._undo[path] = functools.partial(_shorten, path, size)
        elif not size or path in self._written or self.is_wrong(path):
            self._were_empty.update([path] if time and not size and not self.is_wrong(path) else [])
            self._undo[path] = functools.partial(self._condemn_unless_restored, path, time)
        elif os.access(path, os.R_OK):
            copy = _copy(path, self.scratch())
            self._undo[path] = functools.partial(_restore, copy, path)
        is_all_new = not appends or self.is_free(path)

        def keep() -> None:
            self._undo.pop(path, None)
            self._written.update([path] if is_all_new else [])
            if copy:
                self._originals[path] = copy

        return keep

    def undo(self, *paths: str) -> None:
        """The writes to those paths, or else to all."""
        for path in paths or list(self._undo):
            # The script may have moved or removed the file.
            if (undo := self._undo.pop(path, None)) and os.path.exists(path):
                with alone(path):
                    undo()
        while self._originals and not paths:
            path, copy = self._originals.popitem()
            with alone(path):
                if _is_head(path, copy):
                    _restore(copy, path)
                    self._written.discard(path)
            os.remove(copy)

    def _condemn_unless_restored(self, path: str, time: float | None) -> None:
        if not _is_restored(path, time):
            self.condemn(path)

    def condemn(self, path: str) -> None:
        if path in self._were_empty and not _stat(path)[0]:
            return
        # A mounted bucket may refuse.
        with contextlib.suppress(OSError):
            os.utime(path, (_STAMP, _STAMP))
        self._wrong[path] = _stat(path)[1]

    def end(self) -> None:
        if self._folder:
            self._folder.cleanup()
        wrong = set(filter(self.is_wrong, self._wrong))
        for path in wrong & self._were_empty:
            with alone(path):
                if self.is_wrong(path):
                    os.truncate(path, 0)
        removed = sorted(wrong - self._were_empty)
        for path in removed:
            Path(path).unlink(missing_ok=True)
        if removed:
            more = f" and {len(removed) - 1} more" if removed[1:] else ""
            say(
                f"the restart cannot write {removed[0]}{more} again as in earlier steps, and leaves no such "
                "file; keep results on a volume, and write inputs before the model is used, at the start of "
                "an iteration of shardkeep.resumable(range(epochs))"
            )


@contextlib.contextmanager
def alone(path: str) -> Iterator[None]:
    """Ranks open and undo a file at the same moment. Waits 10 s at most, and a mounted bucket may refuse."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            # The script may hold a lock on the file itself.
            folder = os.open(os.path.dirname(path), os.O_RDONLY)
            stack.callback(os.close, folder)
            for _ in range(1000):
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                sleep(0.01)
        yield


def _is_head(part: str, whole: str) -> bool:
    """Whether it has the first lines of the other file, and not all of them."""
    if not (os.path.isfile(part) and _stat(part)[0] < _stat(whole)[0]):
        return False
    with open(part, "rb") as lines, open(whole, "rb") as others:
        return all(line == others.readline() for line in lines)


def _shorten(path: str, size: int) -> None:
    # Another rank may have cut off more, and `truncate` would fill the gap with zeros.
    if size < _stat(path)[0]:
        os.truncate(path, size)


def _copy(source: str, target: str) -> str:
    """Keeps the time, by which ranks that write the same file agree on the oldest copy."""
    shutil.copyfile(source, target)
    with contextlib.suppress(OSError):
        found = os.stat(source)
        os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))
    return target


def _restore(copy: str, path: str) -> None:
    if not _is_restored(path, _stat(copy)[1]):
        _copy(copy, path)


def _is_restored(path: str, time: float | None) -> bool:
    """Whether another rank has put back a copy from before that time."""
    return _STAMP < (_stat(path)[1] or 0) < (time or 0)


def _stat(path: str) -> tuple[int, float | None]:
    """Its size and its time. Another rank may remove it at any moment."""
    with contextlib.suppress(OSError):
        found = os.stat(path)
        return found.st_size, found.st_mtime
    return 0, None
