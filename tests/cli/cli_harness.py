"""Starts the installed `shardkeep` command, and finds what it leaves behind."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
SHARDKEEP = Path(sys.executable).with_name("shardkeep")
TIMEOUT_S = 120

# A trainer that says when it is up, and then stays until the test creates the file `go`.
PARKED = """
import os, pathlib, time
pathlib.Path("up" + os.environ["RANK"]).touch()
while not os.path.exists("go"):
    time.sleep(0.01)
"""


def python(source: str) -> list[str]:
    """The end of a command line whose trainer is `source`."""
    return ["--", sys.executable, "-c", textwrap.dedent(source)]


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)


class Command:
    """One `shardkeep` process, whose output goes to files."""

    def __init__(self, argv: list, logs: Path, **options) -> None:
        self._out, self._err = logs.with_suffix(".out"), logs.with_suffix(".err")
        with self._out.open("wb") as stdout, self._err.open("wb") as stderr:
            options = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr} | options
            self.process = subprocess.Popen(argv, start_new_session=True, **options)

    @property
    def raw_stdout(self) -> bytes:
        return self._out.read_bytes()

    @property
    def stdout(self) -> str:
        return self.raw_stdout.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self._err.read_bytes().decode(errors="replace")

    def exits(self, code: int) -> "Command":
        assert self.process.wait(TIMEOUT_S) == code, self.stderr
        return self

    def child(self, subcommand: str, pod: int) -> psutil.Process:
        """The sidecar or launcher of a pod of this `shardkeep run`."""
        children = psutil.Process(self.process.pid).children()
        [child] = [c for c in children if subcommand in c.cmdline() and socket_of(c).endswith(f"/{pod}.sock")]
        return child


def socket_of(process: psutil.Process) -> str:
    words = process.cmdline()
    return words[words.index("--socket") + 1]


class Sandbox:
    """A working folder and a TMPDIR that only one test uses."""

    def __init__(self, base: Path) -> None:
        self.folder, self.tmp, self._logs = base / "work", base / "tmp", base / "logs"
        for folder in (self.folder, self.tmp, self._logs):
            folder.mkdir()
        self.commands: list[Command] = []

    def start(self, *args, env: dict | None = None, under: tuple = (), **options) -> Command:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name not in ("GLIBC_TUNABLES", "OMP_NUM_THREADS", "TORCHINDUCTOR_CACHE_DIR")
        }
        options |= {"cwd": self.folder, "env": inherited | {"TMPDIR": str(self.tmp)} | (env or {})}
        logs = self._logs / str(len(self.commands))
        self.commands.append(Command([*under, SHARDKEEP, *args], logs, **options))
        return self.commands[-1]

    def wait_for_ranks(self, count: int) -> None:
        """Until that many `PARKED` trainers are up."""

        def are_up() -> bool:
            assert self.commands[-1].process.poll() is None, self.commands[-1].stderr
            return len(list(self.folder.glob("up*"))) == count

        wait_until(are_up, "the trainers are up")

    def release(self) -> None:
        (self.folder / "go").touch()

    def processes(self) -> list[psutil.Process]:
        """All that this test started, daemons included: they are the ones in its working folder."""
        everyone = psutil.process_iter(["cwd"])
        return [p for p in everyone if Path(p.info["cwd"] or "/").is_relative_to(self.folder)]

    def assert_clean(self) -> None:
        assert self.processes() == []
        assert list(self.tmp.iterdir()) == []


class Terminal:
    """A `shardkeep` process whose three streams are a terminal."""

    def __init__(self, sandbox: Sandbox, *args, env: dict | None = None) -> None:
        self._master, slave = pty.openpty()
        streams = {"stdin": slave, "stdout": slave, "stderr": slave}
        self.process = sandbox.start(*args, env={"TERM": "xterm"} | (env or {}), **streams).process
        os.close(slave)
        self._bytes = bytearray()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self) -> "Terminal":
        return self

    def __exit__(self, *_) -> None:
        print(*self.lines, sep="\n")
        self.process.kill()
        self._reader.join(TIMEOUT_S)
        os.close(self._master)

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            while chunk := os.read(self._master, 1 << 16):
                self._bytes += chunk

    @property
    def output(self) -> str:
        return self._bytes.decode(errors="replace")

    @property
    def lines(self) -> list[str]:
        """What is left on the screen, and above it."""
        rows, row = [""], 0
        for piece in re.split(r"(\r\n|\r(?:\x1b\[A)*\x1b\[J)", re.sub(r"\x1b\[\?7[lh]", "", self.output)):
            if piece == "\r\n":
                rows, row = [*rows, ""], row + 1
            elif piece.endswith("\x1b[J"):
                row -= piece.count("A")
                rows[row:] = [""]
            else:
                rows[row] += piece
        return rows if rows[-1] else rows[:-1]

    def type(self, line: str) -> None:
        os.write(self._master, f"{line}\n".encode())

    def exits(self, code: int) -> "Terminal":
        assert self.process.wait(TIMEOUT_S) == code
        self._reader.join(TIMEOUT_S)
        return self
