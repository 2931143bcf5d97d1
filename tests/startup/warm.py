"""Forks the tests' trainers from an interpreter that has imported PyTorch, which is most of their time.

What the launcher starts stays as a stand-in, which ends as the trainer does, and the trainer with it.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading

VARIABLE = "WARM_TRAINERS"
# Neighbouring ranks come from different servers, so that they differ in hashes and addresses as real ones do.
SERVERS = 2

variables = {}
"""Those under which a job's trainers are forked, while `servers()` lasts."""


@contextlib.contextmanager
def servers(count=SERVERS, imports=()):
    with tempfile.TemporaryDirectory(prefix="warm-") as folder, contextlib.ExitStack() as stack:
        for index in range(count):
            with socket.create_server(f"{folder}/{index}", family=socket.AF_UNIX) as listener:
                argv = [sys.executable, "-c", "import warm; warm.serve()", *imports]
                env = {"OMP_NUM_THREADS": "1"}
                server = stack.enter_context(subprocess.Popen(argv, stdin=listener, env=os.environ | env))
            stack.callback(server.kill)
        stack.callback(variables.update, dict(variables))
        stack.callback(variables.clear)
        variables[VARIABLE] = folder
        yield


def stand_in():
    folder = os.environ.pop(VARIABLE)
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(f"{folder}/{int(os.environ['RANK']) % len(os.listdir(folder))}")
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([os.getcwd(), dict(os.environ), sys.orig_argv[1:]]).encode() + b"\n")
        code = int(server.recv(8) or 1)
    if code < 0:
        os.kill(os.getpid(), -code)
    os._exit(code)


def serve():
    import gc

    import peft  # noqa: F401
    import pytest  # noqa: F401
    import torch._dynamo  # noqa: F401
    from transformers import Trainer  # noqa: F401

    from shardkeep._runtime.standby import _run

    for name in sys.argv[1:]:
        __import__(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as listener:
        while (caller := listener.accept()[0]) and os.fork():
            caller.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with caller, caller.makefile() as lines:
        fds = socket.recv_fds(caller, 1, 3)[1]
        folder, environment, program = json.loads(lines.readline())
        if trainer := os.fork():
            watch(trainer, caller)
    for number, fd in enumerate(fds):
        os.dup2(fd, number)
        os.close(fd)
    sys.stdout.reconfigure(write_through=True)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    _run(program)


def watch(trainer, caller):
    def follow_the_stand_in():
        with contextlib.suppress(OSError):
            caller.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(trainer, signal.SIGKILL)

    threading.Thread(target=follow_the_stand_in).start()
    code = os.waitstatus_to_exitcode(os.waitpid(trainer, 0)[1])
    with contextlib.suppress(OSError):
        caller.sendall(b"%d" % code)
    os._exit(0)
