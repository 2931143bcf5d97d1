"""The addresses, files and process helpers that the cluster's layers agree on."""

import os
import subprocess
import sys
from pathlib import Path

from ..shell import ROOT

# These networks exist only inside the cluster's namespaces, so they cannot clash with the machine's.
API_ADDRESS = "10.80.0.1"
SERVICES = "10.82.0.0/24"
# Node: its address, and its pods' network.
NODES = {"node-1": ("10.80.0.11", "10.81.1.0/24"), "node-2": ("10.80.0.12", "10.81.2.0/24")}
PAUSE_IMAGE = "localhost/pause:1"
# While this file is in the cluster's folder, the API server runs without that feature gate.
NO_RESTART_RULES = "no-restart-rules"


def containerd_socket(state: Path, node: str) -> Path:
    return state / node / "containerd.sock"


def start(state: Path, log: str, *command: object, **options) -> subprocess.Popen:
    """Starts a long-lived program, which may be one of the cluster's tools."""
    environment = os.environ | {
        "PATH": f"{state / 'tools/bin'}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT / "scripts"),
        "NO_PROXY": "*",
    }
    with open(state / "logs" / f"{log}.log", "ab") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.Popen([str(word) for word in command], env=environment, **streams, **options)


def start_layer(module: str, state: Path, argument: str, network: str = "", **options) -> subprocess.Popen:
    """Starts a module of this package as process 1 of new namespaces, in a new or a named network."""
    unshare = ["nsenter", f"--net=/run/netns/{network}", "unshare"] if network else ["unshare", "--net"]
    namespaces = ["--mount", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]
    python = [sys.executable, "-m", f"{__package__}.{module}", state, argument]
    return start(state, network or module, *unshare, *namespaces, *python, **options)


def flags(**values: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]


def require_own_namespaces() -> None:
    """Outside them, what a layer does would rewrite the machine's mounts, firewall and settings."""
    if os.getpid() != 1:
        sys.exit("this module is started by scripts/cluster, inside namespaces of its own")
