"""What a trainer does for its launcher: shows its stacks when asked, and says how it exits."""

import faulthandler
import fcntl
import os
import signal
import sys
import threading
from typing import Any, NoReturn

from ._native import EXIT_VARIABLE


class Launcher:
    def __init__(self) -> None:
        self._code = 0
        # At import, since `sys.exit(main())` looks the function up before it runs the script.
        if EXIT_VARIABLE in os.environ:
            sys.exit = self._exit
            _show_stacks_when_asked()

    def register_trainer(self) -> None:
        """Behind a shell or a pipe the launcher cannot see this process exit. See `launch/exit_file.rs`."""
        from multiprocessing.util import Finalize

        if not (path := os.environ.get(EXIT_VARIABLE)):
            return
        _show_stacks_when_asked()
        self._code, file = 0, os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        fcntl.lockf(file, fcntl.LOCK_EX)
        os.ftruncate(file, 0)
        os.write(file, b"%d\n" % os.getpid())
        # Unlike atexit, it also runs if multiprocessing started this process, and never in a fork.
        Finalize(None, lambda: os.write(file, b"%d\n" % self._exit_code()), exitpriority=0)

    def _exit(self, status: Any = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            self._code = status % 256 if isinstance(status, int) else int(status is not None)
        raise SystemExit(status)

    def _exit_code(self) -> int:
        # Others than the interpreter set it too, but not with the script's outermost frame.
        traceback = getattr(sys, "last_traceback", None)
        return 1 if traceback and traceback.tb_frame.f_back is None else self._code


def _show_stacks_when_asked() -> None:
    """The launcher sends this signal to every process, and by default a process ignores it."""
    faulthandler.register(signal.SIGURG, 2, chain=True)
