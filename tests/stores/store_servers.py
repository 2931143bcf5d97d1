"""Real object stores on loopback. Each gives the variables that lead a client to it, and nowhere else."""

import base64
import contextlib
import email.utils
import hmac
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))

from devtools import shell, tools

KEY, SECRET = "test-key", "test-secret"
CURL = ["curl", "--fail", "--silent", "--noproxy", "*"]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@contextlib.contextmanager
def running(command, folder, **variables):
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=os.environ | variables, stdout=log, stderr=log) as server,
    ):
        try:
            yield
        finally:
            server.kill()


class SeaweedFs:
    """It has the bucket `bucket`."""

    def __init__(self, port, is_open):
        self.is_open = is_open
        self.address, self.url = ("127.0.0.1", port), f"http://127.0.0.1:{port}"

    def s3(self, endpoint=None):
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_REGION": "us-east-1"}
        return keys | {
            "AWS_ENDPOINT_URL": endpoint or self.url,
            "AWS_SKIP_SIGNATURE": json.dumps(self.is_open),
        }

    def gcs(self):
        """For an open one. Google's XML API is a dialect of S3's, and no package has a server for it."""
        account = {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
        return {"GOOGLE_BASE_URL": self.url, "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account)}

    def ask(self, path, *options):
        signed = ["--user", f"{KEY}:{SECRET}", "--aws-sigv4", "aws:amz:us-east-1:s3"]
        return shell.run(*CURL, *([] if self.is_open else signed), *options, f"{self.url}/{path}")


@contextlib.contextmanager
def seaweedfs(folder, is_open=False):
    """An open one asks for no keys."""
    weed = tools.conda_prefix("seaweedfs", ["seaweedfs"]) / "bin/weed"
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ["master", "volume", "filer", "s3"] for kind in ["", ".grpc"]]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = ports | {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": folder,
        "s3": "true",
        "s3.config": "" if is_open else folder / "users.json",
        "s3.iam": "false",
        "s3.port.iceberg": 0,
        "master.volumeSizeLimitMB": 64,
        "master.peers": "none",
        "master.telemetry": "false",
        "volume.max": 100,
    }
    with running([weed, "server", *(f"-{name}={value}" for name, value in flags.items())], folder):
        server = SeaweedFs(ports["s3.port"], is_open)
        shell.wait_until("the S3 server", lambda: server.ask("bucket", "-XPUT") is not None)
        yield server


@contextlib.contextmanager
def azurite(folder):
    """It has the container `bucket`."""
    program, [port] = tools.npm_prefix("azurite", "3.35.0") / "node_modules/.bin/azurite-blob", free_ports(1)
    key, url = base64.b64encode(SECRET.encode()).decode(), f"http://127.0.0.1:{port}/test"
    flags = ["--blobHost=127.0.0.1", f"--blobPort={port}", "--skipApiVersionCheck", "--disableTelemetry"]

    def make_container():
        headers = [f"x-ms-date:{email.utils.formatdate(usegmt=True)}", "x-ms-version:2021-08-06"]
        text = "\n".join(["PUT", *[""] * 11, *headers, "/test/test/bucket", "restype:container"])
        signature = base64.b64encode(hmac.digest(SECRET.encode(), text.encode(), "sha256")).decode()
        headers.append(f"Authorization: SharedKey test:{signature}")
        options = [f"-H{header}" for header in headers]
        return shell.run(*CURL, "-XPUT", *options, f"{url}/bucket?restype=container") is not None

    with running([program, *flags], folder, AZURITE_ACCOUNTS=f"test:{key}"):
        shell.wait_until("Azurite", make_container)
        yield {
            "AZURE_STORAGE_ACCOUNT_NAME": "test",
            "AZURE_STORAGE_ACCOUNT_KEY": key,
            "AZURE_STORAGE_ENDPOINT": url,
        }


def certify(folder, name):
    """A private CA's certificate, and the certificate and key that it has given to `name`, as in DNS:host."""
    new = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    shell.run(*new, "-subj", "/CN=ca", "-keyout", "ca.key", "-out", "ca.crt", cwd=folder)
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    signed += ["-addext", f"subjectAltName={name}", "-keyout", "store.key", "-out", "store.crt"]
    shell.run(*new, "-subj", "/CN=store", *signed, cwd=folder)
    return folder / "ca.crt", (folder / "store.crt", folder / "store.key")
