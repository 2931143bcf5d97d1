"""What the operator gives a pod, for those who start sidecars without `shardkeep run`."""

import json


def sidecar_arguments(pod, socket, replicas=1, precision="fp32"):
    """It is to run in a folder that has the file `secret`. Its first line of output has its addresses."""
    settings = {
        "replicas": replicas,
        "ranksPerPod": 1,
        "device": "cpu",
        "precision": precision,
        "chunks": {"layout": "sharded", "reduceInFp32": False},
        "offload": {"device": "none", "parameters": False, "slots": 4},
        "axes": [{"name": "data", "role": "shard", "size": replicas}],
    }
    flags = f"--pod {pod} --socket {socket} --roster roster --secret-file secret"
    ports = "--peer-listen 127.0.0.1:0 --status-listen 127.0.0.1:0"
    return ["sidecar", "--settings", json.dumps(settings), *flags.split(), *ports.split()]


def write_roster(folder, peers, master_port):
    roster = {"generation": 1, "peers": peers, "master": f"127.0.0.1:{master_port}"}
    (folder / "roster.new").write_text(json.dumps(roster))
    (folder / "roster.new").rename(folder / "roster")
