"""An interpreter that has done a trainer's slow imports, and forks a new trainer for each restart.

The first trainer is an ordinary process, and lists what it has imported. The launcher then starts `serve`.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import socket
import sys
import threading
from pathlib import Path

from .._native import IMPORTS_VARIABLE

# Importing these has no effect but on the process. That cannot be known of the user's own modules.
_PACKAGES = {"accelerate", "datasets", "numpy", "peft", "shardkeep", "torch", "torchvision", "transformers"}

_CUDA_NOT_INITIALIZED = 3


def list_imports() -> None:
    """Tells the launcher how to start a standby, if it wants to know."""
    path = os.environ.pop(IMPORTS_VARIABLE, None)
    arguments = sys.orig_argv[1:]
    if not path or (start := _program_start(arguments)) is None:
        return
    with contextlib.suppress(OSError):
        serve = f"__import__({__name__!r}, fromlist=['']).serve()"
        inherited = set(Path("/proc/self/environ").read_bytes().split(b"\0"))
        imports = {
            "arguments": arguments,
            "standby": [sys.executable, *arguments[:start], "-c", serve, path, *arguments[start:]],
            "modules": [name for name in list(sys.modules) if _is_harmless(name)],
            "path": sys.path,
            # Libraries read variables as they are imported, and scripts set some before that.
            "variables": {k: v for k, v in os.environ.items() if os.fsencode(f"{k}={v}") not in inherited},
        }
        with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            json.dump(imports, file)


def _is_harmless(module: str) -> bool:
    # Lightning reads the rank as it is imported.
    return module.partition(".")[0] in _PACKAGES and not module.startswith("shardkeep.lightning")


def _program_start(arguments: list[str]) -> int | None:
    """Where the interpreter's own options end, if what follows is a file, `-c` or `-m`."""
    at = 0
    while at < len(arguments) and arguments[at].startswith("-") and arguments[at] not in ("-c", "-m"):
        if arguments[at][1:2] not in "WX" and not set(arguments[at][1:]) <= set("bBEOqsu"):
            return None
        at += 2 if arguments[at] in ("-W", "-X") else 1
    is_known = at < len(arguments) and (arguments[at] in ("-c", "-m") or os.path.isfile(arguments[at]))
    return at if is_known else None


def serve() -> None:
    """Takes requests on stdin: a trainer's variables, with its stdout and stderr. Answers with its id."""
    imports, program = json.loads(Path(sys.argv[1]).read_bytes()), sys.argv[2:]
    _import(imports["modules"], imports["path"], imports["variables"])
    if threading.active_count() > 1 or _has_touched_cuda():
        return
    # Collections would write to every object's page, and so have each trainer copy it.
    gc.freeze()
    # Libraries would otherwise report leaks at exit, after the trainer's own last words.
    atexit.register(gc.unfreeze)
    launcher = socket.socket(fileno=os.dup(0))
    while True:
        request, output, *_ = socket.recv_fds(launcher, 1 << 16, 2)
        if not request:
            return
        if _fork_orphan(launcher):
            break
        for fd in output:
            os.close(fd)
    launcher.close()
    for number, fd in enumerate([os.open(os.devnull, os.O_RDONLY), *output]):
        os.dup2(fd, number)
        os.close(fd)
    os.environ.update(json.loads(request))
    _run(program)


def _import(modules: list[str], path: list[str], variables: dict[str, str]) -> None:
    own_path, own_variables = sys.path[:], dict(os.environ)
    # Asked in any other way whether there is a GPU, the driver would not work in a fork.
    variables = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", **variables}
    sys.path[:] = path
    os.environ.update(variables)
    for name in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    sys.path[:] = own_path
    for name in variables:
        os.environ.pop(name, None)
    os.environ.update(own_variables)


def _has_touched_cuda() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)


def _fork_orphan(launcher: socket.socket) -> bool:
    """True in the new process. Its parent exits at once, so that the launcher adopts it."""
    if parent := os.fork():
        if os.waitpid(parent, 0)[1]:
            sys.exit("cannot fork a trainer")
        return False
    if trainer := os.fork():
        launcher.sendall(trainer.to_bytes(4, "little"))
        os._exit(0)
    return True


def _run(program: list[str]) -> None:
    """As the interpreter would have."""
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    main = vars(sys.modules["__main__"])
    match program:
        case ["-c", source, *arguments]:
            sys.argv = ["-c", *arguments]
            exec(compile(source, "<string>", "exec"), main)
        case ["-m", module, *arguments]:
            sys.argv = ["-m", *arguments]
            sys.path[:] = [entry or os.getcwd() for entry in sys.path]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv, main["__file__"] = program, os.path.abspath(script)
            sys.path[:] = [entry or os.path.dirname(os.path.realpath(script)) for entry in sys.path]
            exec(compile(Path(script).read_bytes(), main["__file__"], "exec"), main)
