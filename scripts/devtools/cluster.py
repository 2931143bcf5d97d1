"""A throw-away cluster with two nodes for pods, whichever way it is made."""

import contextlib
import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from . import tools
from .shell import ROOT, Failure, run


class Cluster(ABC):
    """`up` replaces any cluster of the same name and checkout, and `down` is safe to repeat."""

    def __init__(self, name: str) -> None:
        if not re.fullmatch("[a-z][a-z0-9]{0,15}", name):
            raise Failure(f"{name!r} cannot name a cluster: use up to 16 lower-case letters and digits")
        self.name = f"shardkeep-{name}-{hashlib.sha256(bytes(ROOT)).hexdigest()[:6]}"
        # Not in the checkout, whose path may be too long for a socket.
        self.state = Path("/var/tmp") / self.name
        self.kubeconfig = self.state / "kubeconfig"

    @abstractmethod
    def up(self, shared: list[Path]) -> None:
        """Starts the cluster. Its nodes see the `shared` folders, each at its `node_path`."""

    @abstractmethod
    def down(self) -> None:
        """Stops the cluster and removes its state."""

    @abstractmethod
    def load(self, archive: Path) -> None:
        """Puts an image on every node."""

    @abstractmethod
    def node_path(self, path: Path) -> str:
        """What a hostPath volume must say to get this path of a shared folder."""

    @abstractmethod
    def ctr(self, node: str, *arguments: object) -> str:
        """Runs containerd's client against a node."""

    @abstractmethod
    def power(self, node: str, is_on: bool) -> None:
        """Freezes every process of a node, or lets them go on. To its peers that is a power cut."""

    @abstractmethod
    def iptables(self, node: str, *arguments: str) -> None:
        """Changes a node's firewall."""

    def workers(self) -> list[str]:
        selector = "--selector=!node-role.kubernetes.io/control-plane"
        return self.kubectl("get", "nodes", selector, "--output=jsonpath={.items[*].metadata.name}").split()

    @contextlib.contextmanager
    def kubelets_cut_off(self) -> Iterator[None]:
        """Keeps the nodes' own programs from the API server. Their pods still reach it, and each other."""
        rule = ["OUTPUT", "-p", "tcp", "--dport", "6443", "-j", "REJECT", "--reject-with", "tcp-reset"]
        with contextlib.ExitStack() as undo:
            for node in self.workers():
                self.iptables(node, "--wait", "--insert", *rule)
                undo.callback(self.iptables, node, "--wait", "--delete", *rule)
            yield

    @property
    def environment(self) -> dict[str, str]:
        return os.environ | {"KUBECONFIG": str(self.kubeconfig)}

    def kubectl(self, *arguments: object, **options) -> str:
        return run(tools.client("kubectl"), *arguments, env=self.environment, **options)

    def helm(self, *arguments: object) -> str:
        return run(tools.client("helm"), *arguments, env=self.environment)

    def install_operator(self) -> None:
        """Packages and installs the chart, with the image that scripts/image built."""
        image = ROOT / "target/image.tar"
        if not image.exists():
            raise Failure(f"{image} is missing: run make image")
        self.load(image)
        self.helm("package", ROOT / "charts/shardkeep", "--destination", self.state)
        release = ["shardkeep", *self.state.glob("*.tgz"), "--namespace=shardkeep", "--create-namespace"]
        self.helm("install", *release, "--wait", "--timeout=2m")
