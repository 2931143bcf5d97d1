"""What a slow link adds to a step. Not every kernel has netem, so the sidecars talk through a relay."""

import contextlib
import json
import os
import queue
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

from bench_runs import BIN, Case, environment, free_port, measure, step_seconds, stop
from bench_tables import Target, table

sys.path += [str(Path(__file__).parents[1] / name) for name in ("cli", "stores")]

from bare_pods import sidecar_arguments, write_roster
from store_relay import Relay

DELAY_S, MIN_HIDDEN = 0.005, 0.8
FOR_CHUNKS = ["weights", "gradients"]


class SlowLink(Relay):
    """Bytes arrive late, but as fast as they were sent."""

    def __init__(self, address, delay_s):
        host, port = address.split(":")
        super().__init__((host, int(port)))
        self.delay_s = delay_s

    def copy(self, others):
        threads = []
        for source, sink in others.items():
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            in_flight = queue.SimpleQueue()
            for work, end in ((self.take, source), (self.deliver, sink)):
                threads.append(threading.Thread(target=work, args=(end, in_flight), daemon=True))
                threads[-1].start()
        for thread in threads:
            thread.join()

    def take(self, source, in_flight):
        with contextlib.suppress(OSError):
            while data := source.recv(4 << 20):
                in_flight.put((time.monotonic() + self.delay_s, data))
        in_flight.put(None)

    def deliver(self, sink, in_flight):
        with contextlib.suppress(OSError):
            for due, data in iter(in_flight.get, None):
                if (left := due - time.monotonic()) > 0:
                    time.sleep(left)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def measure_through_relay(case, delay_s, args):
    """Starts the pods as the operator would, since `shardkeep run` writes its own roster."""
    with contextlib.ExitStack() as stack:
        folder, peers = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-"))), []
        (folder / "secret").write_bytes(os.urandom(32))
        for pod in (0, 1):
            argv = [BIN / "shardkeep", *sidecar_arguments(pod, f"{pod}.sock", 2, case.precision)]
            sidecar = subprocess.Popen(
                argv, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
            )
            stack.callback(stop, sidecar)
            link = stack.enter_context(SlowLink(json.loads(sidecar.stdout.readline())["peer"], delay_s))
            peers.append(f"127.0.0.1:{link.address[1]}")
        write_roster(folder, peers, free_port())

        def launchers(trainer):
            flags = [[f"--socket={folder}/{pod}.sock", f"--outcome={folder}/{pod}.outcome"] for pod in (0, 1)]
            return [
                ([BIN / "shardkeep", "launch", *own, "--", *trainer, "--waits"], environment(case))
                for own in flags
            ]

        return measure(case, args, launchers)


def wait_seconds(rounds, kinds):
    """The rank that waits less is the late one, whose waits are the link's alone."""
    return median(
        min(sum(rank[kind][step] for kind in kinds) for rank in run.ranks)
        for run in rounds
        for step in range(len(run.seconds))
    )


def delay(args):
    case, runs = Case(args.precisions[0], "tuned", "shardkeep"), {0: [], DELAY_S: []}
    for delay_s in [*runs] * args.rounds:
        runs[delay_s].append(measure_through_relay(case, delay_s, args))
    rows = [
        [
            delay_s,
            step_seconds(rounds),
            wait_seconds(rounds, FOR_CHUNKS),
            wait_seconds(rounds, [*FOR_CHUNKS, "ranks"]),
        ]
        for delay_s, rounds in runs.items()
    ]
    # With nothing ahead of its use, each chunk's gather and reduce would wait for the link once at least.
    exposed, added = 2 * runs[0][0].ranks[0]["chunks"] * DELAY_S, rows[1][2] - rows[0][2]
    measured = f"{1 - added / exposed:.0%} of {exposed * 1e3:.0f} ms"
    header = ["Delay (ms)", "Step (ms)", "Waits for chunks (ms)", "All waits (ms)"]
    return table(header, [[f"{seconds * 1e3:.0f}" for seconds in row] for row in rows]), [
        Target("prefetch hides 80% of the chunks' delay", measured, added <= (1 - MIN_HIDDEN) * exposed)
    ]
