"""Stands between a client and a store, to slow it down, take it away, or put TLS before it.

As a program: PORT SOCKET CERTIFICATE KEY, which serves TLS on every address and relays to a Unix socket.
"""

import contextlib
import select
import socket
import ssl
import sys
import threading
import time


class Relay:
    """An address is a host and a port, or the path of a Unix socket. `rate` is for each connection."""

    def __init__(self, target, address=("127.0.0.1", 0), rate=None, identity=None):
        self.target, self.rate, self.is_down, self.tls = target, rate, False, None
        if identity:
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.tls.load_cert_chain(*identity)
        self.listener = socket.create_server(address, family=family(address))
        self.address = self.listener.getsockname()

    def __enter__(self):
        threading.Thread(target=self.serve, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://{self.address[0]}:{self.address[1]}"

    def serve(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self.join, args=[self.listener.accept()[0]], daemon=True).start()

    def join(self, client):
        with contextlib.suppress(OSError), client, socket.socket(family(self.target)) as server:
            server.connect(self.target)
            with self.tls.wrap_socket(client, server_side=True) if self.tls else client as near:
                self.copy({near: server, server: near})

    def copy(self, others):
        buffer, due = memoryview(bytearray(1 << 20)), 0.0
        while True:
            for source in select.select(list(others), [], [])[0]:
                start = time.monotonic()
                if not (size := source.recv_into(buffer)) or self.is_down:
                    return
                if rate := self.rate:
                    # A sleep that runs over is made up for, but an idle connection saves nothing up.
                    due = max(due, start - 0.002) + size / rate
                    time.sleep(max(0, due - time.monotonic()))
                others[source].sendall(buffer[:size])


def family(address):
    return socket.AF_UNIX if isinstance(address, str) else socket.AF_INET


if __name__ == "__main__":
    port, target, *identity = sys.argv[1:]
    Relay(target, ("", int(port)), identity=identity).serve()
