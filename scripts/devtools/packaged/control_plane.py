"""Process 1 of the cluster: the network, the control plane, and the nodes' parent."""

import asyncio
import contextlib
import socket
import sys
import threading
import time
from pathlib import Path

from ..shell import run, wait_until
from .layout import (
    API_ADDRESS,
    NO_RESTART_RULES,
    NODES,
    SERVICES,
    flags,
    require_own_namespaces,
    start,
    start_layer,
)


def make_network() -> None:
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    hub = ["link set lo up", "link add hub up type bridge", f"address add {API_ADDRESS}/24 dev hub"]
    run("ip", "-batch", "-", input="\n".join(hub))
    for node, (address, _) in NODES.items():
        run("ip", "netns", "add", node)
        run("ip", "link", "add", node, "up", "master", "hub", "type", "veth", "peer", "eth0", "netns", node)
        inside = ["link set lo up", "link set eth0 up", f"address add {address}/24 dev eth0"]
        inside.append(f"route add default via {API_ADDRESS}")
        inside += [f"route add {pods} via {other}" for other, pods in NODES.values() if other != address]
        run("ip", "-netns", node, "-batch", "-", input="\n".join(inside))
    for address, pods in NODES.values():
        run("ip", "route", "add", pods, "via", address)


def run_api_server(state: Path, arguments: list[str]) -> None:
    switch = state / NO_RESTART_RULES
    while True:
        is_off = switch.exists()
        gates = flags(feature_gates=f"ContainerRestartRules={not is_off}")
        with start(state, "api-server", "kube-apiserver", *arguments, *gates) as server:
            while switch.exists() == is_off:
                time.sleep(0.5)
            server.kill()


def start_components(state: Path) -> None:
    pki, kubeconfig = state / "pki", state / "super-admin.conf"
    start(state, "etcd", "etcd", *flags(data_dir=state / "etcd"))
    api_server = flags(
        advertise_address=API_ADDRESS,
        authorization_mode="RBAC",
        client_ca_file=pki / "ca.crt",
        enable_admission_plugins="OwnerReferencesPermissionEnforcement",
        etcd_servers="http://127.0.0.1:2379",
        kubelet_client_certificate=pki / "apiserver-kubelet-client.crt",
        kubelet_client_key=pki / "apiserver-kubelet-client.key",
        kubelet_preferred_address_types="InternalIP",
        service_account_issuer="https://kubernetes.default.svc",
        service_account_key_file=pki / "sa.pub",
        service_account_signing_key_file=pki / "sa.key",
        service_cluster_ip_range=SERVICES,
        tls_cert_file=pki / "apiserver.crt",
        tls_private_key_file=pki / "apiserver.key",
    )
    threading.Thread(target=run_api_server, args=(state, api_server), daemon=True).start()
    kubectl = [state / "tools/bin/kubectl", "--kubeconfig", kubeconfig, "--server=https://127.0.0.1:6443"]
    wait_until("the API server", lambda: run(*kubectl, "get", "--raw=/readyz"))

    alone = flags(kubeconfig=kubeconfig, leader_elect="false")
    keys = flags(root_ca_file=pki / "ca.crt", service_account_private_key_file=pki / "sa.key")
    # Tests cannot wait the usual minute for a node to be found dead.
    impatient = flags(node_monitor_grace_period="20s", node_monitor_period="2s")
    start(state, "controllers", "kube-controller-manager", *alone, *keys, *impatient)
    start(state, "scheduler", "kube-scheduler", *alone)
    context = run(*kubectl, "config", "current-context").strip()
    corefile = state / "Corefile"
    corefile.write_text(f". {{\n kubernetes cluster.local {{\n  kubeconfig {kubeconfig} {context}\n }}\n}}\n")
    start(state, "dns", "coredns", "-conf", corefile)


async def relay(listener: socket.socket) -> None:
    """Joins each connection at `listener`, which listens in the machine's network, to the API server."""

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()

    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            api_reader, api_writer = await asyncio.open_connection(API_ADDRESS, 6443)
            await asyncio.gather(copy(reader, api_writer), copy(api_reader, writer))

    await (await asyncio.start_server(join, sock=listener)).serve_forever()


def main(state: Path, listener: int) -> None:
    require_own_namespaces()
    make_network()
    start_components(state)
    for node in NODES:
        start_layer("node", state, node, network=node)
    asyncio.run(relay(socket.socket(fileno=listener)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
