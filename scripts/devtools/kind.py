"""A cluster from kind. KIND_NODE_IMAGE, if set, names the nodes' image."""

import json
import os
import shutil
from pathlib import Path

from . import tools
from .cluster import Cluster
from .shell import ROOT, run, wait_until


class KindCluster(Cluster):
    def up(self, shared: list[Path]) -> None:
        self.down()
        self.state.mkdir(mode=0o700)
        mounts = [{"hostPath": str(path), "containerPath": self.node_path(path)} for path in shared]
        config = (ROOT / "scripts/kind.yaml").read_text()
        config = config.replace("extraMounts: []", f"extraMounts: {json.dumps(mounts)}")
        image = ["--image", name] if (name := os.environ.get("KIND_NODE_IMAGE")) else []
        self._kind("create", "cluster", "--config=-", *image, input=config)
        self.kubectl("wait", "nodes", "--all", "--for=condition=Ready", "--timeout=3m")
        wait_until("the default service account", lambda: self.kubectl("get", "serviceaccount/default"))

    def down(self) -> None:
        if self.state.exists():
            self._kind("delete", "cluster")
            shutil.rmtree(self.state)

    def load(self, archive: Path) -> None:
        self._kind("load", "image-archive", archive)

    def node_path(self, path: Path) -> str:
        return f"/host{path.resolve()}"

    def ctr(self, node: str, *arguments: object) -> str:
        return run("docker", "exec", node, "ctr", "--namespace=k8s.io", *arguments)

    def power(self, node: str, is_on: bool) -> None:
        run("docker", "unpause" if is_on else "pause", node)

    def iptables(self, node: str, *arguments: str) -> None:
        run("docker", "exec", node, "iptables", *arguments)

    def _kind(self, *arguments: object, **options) -> None:
        run(tools.client("kind"), *arguments, "--name", self.name, env=self.environment, **options)
