"""A real cluster from Debian and conda-forge packages, for root on a machine with no Docker.

    this machine      127.0.0.1:PORT
    ─────────────────────── │ ───────────────────────────────────────────────
    control_plane.py   API server, etcd, scheduler, controllers, DNS, a bridge
    ─────────────────────── │ ───────────────────── │ ───────────────────────
    node.py         kubelet, containerd, kube-proxy   the same

Each layer is process 1 of its own namespaces, inside those of the layer above. So the machine's
network and mounts never change, pods have no route out, and one kill ends everything.
"""

import json
import os
import re
import shutil
import signal
import socket
import tempfile
from pathlib import Path

from .. import tools
from ..archive import write_image
from ..cluster import Cluster
from ..shell import Failure, run, wait_until
from . import cgroups
from .layout import (
    API_ADDRESS,
    NO_RESTART_RULES,
    NODES,
    PAUSE_IMAGE,
    SERVICES,
    containerd_socket,
    start_layer,
)

FROM_DEBIAN = {
    "busybox": "busybox-static",
    "conntrack": "conntrack",
    "containerd": "containerd",
    "ip": "iproute2",
    "iptables": "iptables",
}
FROM_CONDA = [
    *(f"kubernetes-{part}={tools.KUBERNETES}" for part in ["server", "node", "client"]),
    *["cni-plugins", "coredns", "etcd", "runc"],
]


class PackagedCluster(Cluster):
    def up(self, shared: list[Path]) -> None:
        tools.system_packages(FROM_DEBIAN)
        prefix = tools.conda_prefix("kubernetes", FROM_CONDA)
        self.down()
        self.state.mkdir(mode=0o700)
        (self.state / "logs").mkdir()
        (self.state / "tools").symlink_to(prefix)
        (self.state / "cgroups.json").write_text(
            json.dumps({n: cgroups.plan(f"{self.name}-{n}") for n in NODES})
        )
        self._write_pause_image()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._write_credentials(listener.getsockname()[1])
            options = {"pass_fds": [listener.fileno()], "start_new_session": True}
            process = start_layer("control_plane", self.state, str(listener.fileno()), **options)
        (self.state / "pid").write_text(str(process.pid))
        try:
            nodes = [f"node/{node}" for node in NODES]
            wait_until("the nodes", lambda: self.kubectl("wait", *nodes, "--for=condition=Ready", timeout=10))
            wait_until("the default service account", lambda: self.kubectl("get", "serviceaccount/default"))
        except Failure as error:
            raise Failure(f"{error}\n{self._log_tails()}") from None

    def down(self) -> None:
        if not self.state.exists():
            return
        if pid := self._pid():
            for node in NODES:
                self.power(node, True)
            os.kill(pid, signal.SIGKILL)
        if (plans := self.state / "cgroups.json").exists():
            for folders in json.loads(plans.read_text()).values():
                cgroups.remove(folders)
        wait_until("the cluster's files to be let go", lambda: run("rm", "-rf", self.state) == "", 30)

    def load(self, archive: Path) -> None:
        for node in NODES:
            self.ctr(node, "images", "import", archive)

    def node_path(self, path: Path) -> str:
        return str(path.resolve())

    def ctr(self, node: str, *arguments: object) -> str:
        return run("ctr", "--address", containerd_socket(self.state, node), "--namespace=k8s.io", *arguments)

    def power(self, node: str, is_on: bool) -> None:
        cgroups.freeze(json.loads((self.state / "cgroups.json").read_text())[node], not is_on)

    def iptables(self, node: str, *arguments: str) -> None:
        run("nsenter", f"--net=/proc/{self._pid()}/root/run/netns/{node}", "iptables", *arguments)

    def set_restart_rules(self, is_on: bool) -> None:
        """Has the API server start again with the feature gate ContainerRestartRules on or off."""
        switch = self.state / NO_RESTART_RULES
        switch.unlink(missing_ok=True) if is_on else switch.touch()

        def has_restarted() -> bool:
            metrics = self.kubectl("get", "--raw=/metrics", timeout=20)
            found = re.search(r'feature_enabled{name="ContainerRestartRules".*} (\d)', metrics)
            return bool(found and int(found[1]) == is_on and self.kubectl("get", "--raw=/readyz", timeout=20))

        wait_until("the API server", has_restarted, pause=1)

    def _pid(self) -> int | None:
        """The outermost process, unless it is gone and its number has passed to another."""
        try:
            pid = int((self.state / "pid").read_text())
            return (
                pid if bytes(self.state) in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0") else None
            )
        except (FileNotFoundError, ProcessLookupError):
            return None

    def _write_pause_image(self) -> None:
        with tempfile.TemporaryDirectory() as root:
            shutil.copy(shutil.which("busybox"), Path(root, "sleep"))
            write_image(self.state / "pause.tar", PAUSE_IMAGE, Path(root), Entrypoint=["/sleep", "3650d"])

    def _write_credentials(self, port: int) -> None:
        kubeadm = self.state / "tools/bin/kubeadm"
        version = {"apiVersion": "kubeadm.k8s.io/v1beta4"}
        this_node = {
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": API_ADDRESS},
            "nodeRegistration": {"name": "control-plane", "criSocket": "unix:///unused"},
        }
        cluster = {
            "kind": "ClusterConfiguration",
            "kubernetesVersion": run(kubeadm, "version", "--output=short").strip(),
            "certificatesDir": str(self.state / "pki"),
            "encryptionAlgorithm": "ECDSA-P256",
            "apiServer": {"certSANs": ["127.0.0.1"]},
            "networking": {"serviceSubnet": SERVICES},
        }
        config = self.state / "kubeadm.yaml"
        config.write_text("\n---\n".join(json.dumps(version | part) for part in [this_node, cluster]))
        phase = [kubeadm, "init", "phase"]
        run(*phase, "certs", "all", "--config", config)
        run(*phase, "kubeconfig", "super-admin", "--config", config, "--kubeconfig-dir", self.state)
        inside = (self.state / "super-admin.conf").read_text()
        self.kubeconfig.touch(mode=0o600)
        self.kubeconfig.write_text(inside.replace(f"{API_ADDRESS}:6443", f"127.0.0.1:{port}"))

    def _log_tails(self) -> str:
        return run("tail", "--lines=4", *sorted((self.state / "logs").iterdir()))
