"""`shardkeep sidecar` and `shardkeep launch`, started as a pod would start them."""

import contextlib
import http.client
import json
import socket
import struct

import pytest
from bare_pods import sidecar_arguments, write_roster
from cli_harness import PARKED, TIMEOUT_S, python, socket_of, wait_until


def start_sidecar(sandbox, secret=b"s" * 16, pod=0):
    (sandbox.folder / "secret").write_bytes(secret)
    return sandbox.start(*sidecar_arguments(pod, "socket"))


def start_launcher(sandbox, trainer, *flags, **options):
    return sandbox.start(
        "launch", "--socket", "socket", "--outcome", "outcome", *flags, *python(trainer), **options
    )


def addresses(sidecar):
    wait_until(lambda: sidecar.stdout.endswith("\n"), "the sidecar listens")
    return json.loads(sidecar.stdout)


def start_pod(sandbox, trainer, *flags, **options):
    """The launcher comes first, and the roster last, so each has to wait for the next."""
    launcher, sidecar = start_launcher(sandbox, trainer, *flags, **options), start_sidecar(sandbox)
    write_roster(sandbox.folder, [addresses(sidecar)["peer"]], 29500)
    return sidecar, launcher


def outcome(sandbox):
    return json.loads((sandbox.folder / "outcome").read_bytes())


def test_a_pod_keeps_compiled_kernels_beside_its_socket(sandbox):
    _, launcher = start_pod(sandbox, "import os; print(os.environ['TORCHINDUCTOR_CACHE_DIR'])")
    assert launcher.exits(0).stdout == f"{sandbox.folder / 'socket.inductor'}\n"


def test_the_sidecar_serves_its_status_after_the_job_and_exits_0_on_sigterm(sandbox):
    trainer = "import os; print(os.environ['PYTHONPATH'])"
    sidecar, launcher = start_pod(sandbox, trainer, "--python-path", "/client", env={"PYTHONPATH": "/theirs"})
    assert launcher.exits(0).stdout == "/client:/theirs\n"
    assert outcome(sandbox)["failure"] is None

    with contextlib.closing(
        http.client.HTTPConnection(addresses(sidecar)["status"], timeout=TIMEOUT_S)
    ) as web:
        web.request("GET", "/status")
        assert json.load(web.getresponse())["step"] == 0
    sidecar.process.terminate()
    sidecar.exits(0)


def test_a_flood_of_output_still_fits_a_termination_message(sandbox):
    trainer = r"import os; os.write(2, b'\xff\"\x01' * 100_000 + b'\nthe last words\n'); exit(7)"
    _, launcher = start_pod(sandbox, trainer)
    assert "the job failed: TrainerFailed" in launcher.exits(1).stderr
    assert (sandbox.folder / "outcome").stat().st_size <= 2048
    message = outcome(sandbox)["failure"]["message"]
    assert message.startswith("rank 0 exited with code 7")
    assert message.endswith("the last words")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_stopped_sidecar_or_launcher_ends_the_trainers(sandbox, victim):
    pod = sidecar, launcher = start_pod(sandbox, PARKED)
    sandbox.wait_for_ranks(1)
    pod[victim].process.terminate()
    launcher.exits(1)
    assert outcome(sandbox)["failure"]["reason"] == "Interrupted"
    assert {process.pid for process in sandbox.processes()} <= {sidecar.process.pid}


@pytest.mark.parametrize(
    ("given", "message"), [({"secret": b"short"}, "at least 16"), ({"pod": 1}, "--pod 1")]
)
def test_a_sidecar_refuses_wrong_arguments(sandbox, given, message):
    assert message in start_sidecar(sandbox, **given).exits(2).stderr


def test_a_bad_message_closes_its_connection_and_nothing_else(sandbox):
    command = sandbox.start("run", "--set", "replicas=2", *python(PARKED))
    sandbox.wait_for_ranks(2)
    malformed, oversized = struct.pack("<I", 3) + b"\xff" * 3, struct.pack("<I", 2**32 - 1)
    for greets, message in [(False, b"not shardkeep"), (True, malformed), (True, oversized)]:
        with socket.socket(socket.AF_UNIX) as client:
            client.settimeout(30)
            client.connect(socket_of(command.child("sidecar", 0)))
            greeting = client.recv(8, socket.MSG_WAITALL)
            client.sendall(greeting + message if greets else message)
            with contextlib.suppress(ConnectionResetError):
                assert client.recv(1) == b""
    sandbox.release()
    command.exits(0)
