"""`breakpoint()` under `shardkeep run`, which lends pdb its terminal. See `run/debugger.rs`."""

import contextlib
import functools
import io
import json
import os
import socket
import sys
import threading
from pathlib import Path
from typing import IO, Any, NoReturn, cast

_VARIABLE = "SHARDKEEP_DEBUGGER"


class _Terminal(io.StringIO):
    """pdb's stdin and stdout. The job's timeouts wait for as long as it is connected."""

    _socket: socket.socket | None = None

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        text = self.getvalue().replace("\0", "")
        self.truncate(self.seek(0))
        with self._send(text).makefile(encoding="utf-8", errors="replace") as lines:
            return lines.readline()

    def end_job(self) -> NoReturn:
        self._send("\x04")
        # An exit would count as a crash, or as the end of the rank's work.
        while True:
            threading.Event().wait()

    def hang_up(self) -> None:
        if self._socket:
            # A loader's workers may have copies of it.
            self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
            self._socket = None

    def _send(self, text: str) -> socket.socket:
        if not self._socket:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.connect(os.environ[_VARIABLE])
            self._socket.sendall(f"{os.environ['RANK']}\n".encode())
        self._socket.sendall(text.encode(errors="backslashreplace") + b"\0")
        return self._socket


@functools.cache
def _terminal(pid: int) -> _Terminal:
    return _Terminal()


def set_trace(*, header: str | None = None) -> None:
    import pdb

    terminal = _terminal(os.getpid())

    class Debugger(pdb.Pdb):
        def set_continue(self) -> None:
            terminal.hang_up()
            super().set_continue()

        def do_quit(self, arg: str) -> Any:
            """Stops the job, as Ctrl-C does."""
            terminal.end_job()

        def do_interact(self, arg: str) -> None:
            stdin, sys.stdin = sys.stdin, terminal
            try:
                with contextlib.redirect_stdout(terminal), contextlib.suppress(SystemExit):
                    super().do_interact(arg)
            finally:
                sys.stdin = stdin

        do_q = do_exit = do_EOF = do_quit

    debugger = Debugger(stdin=cast(IO[str], terminal), stdout=terminal, nosigint=True)
    if header is not None:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1))


def replace_pdbs() -> None:
    """pdb's own `set_trace` would find no stdin."""
    if os.environ.get("PYTHONBREAKPOINT") == f"{__name__}.set_trace":
        import pdb

        pdb.set_trace = set_trace


def is_job_paused() -> bool:
    """Whether any rank is in the debugger."""
    with contextlib.suppress(KeyError, OSError):
        roster = Path(os.environ[_VARIABLE]).with_name("roster")
        return bool(json.loads(roster.read_bytes())["policy"]["isPaused"])
    return False
