"""A real S3 server on loopback, and a relay in front of it that can go away."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time

import boto3
import botocore.config

from tests.support.ports import reserved_port

BUCKET = "runs"


def client_for(port):
    settings = botocore.config.Config(retries={"total_max_attempts": 1}, read_timeout=10)
    return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", config=settings)


@contextlib.contextmanager
def s3_server(folder):
    """SeaweedFS if it is installed, else moto. Yields the port, once the bucket takes objects."""
    port = reserved_port()
    moto = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(
            _seaweed(folder, port) if shutil.which("weed") else moto, stdout=log, stderr=log, cwd=folder
        )
    try:
        _make_bucket(client_for(port), server, folder / "server.log")
        yield port
    finally:
        server.kill()
        server.wait()


def _seaweed(folder, port):
    keys = {"accessKey": os.environ["AWS_ACCESS_KEY_ID"], "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    others = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    return [
        *["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"],
        *["-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=64", "-volume.minFreeSpace=10MiB"],
        *["-s3", f"-s3.port={port}", f"-s3.config={folder / 's3.json'}", "-s3.port.iceberg=0"],
        *(f"-{name}={reserved_port()}" for name in [*others, "s3.port.grpc"]),
    ]


def _make_bucket(client, server, log):
    deadline = time.monotonic() + 120
    while True:
        try:
            if BUCKET not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
                client.create_bucket(Bucket=BUCKET)
            return client.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 10_000)
        except Exception:
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.3)


class Relay:
    """Passes connections on to the server. When `trigger` goes by, it drops them all and refuses more for a while."""

    def __init__(self, server_port, trigger, seconds):
        self.port, self.outages = reserved_port(), 0
        self._server_port, self._trigger, self._seconds = server_port, trigger, seconds
        self._sockets = []
        self._listen()

    def close(self):
        for connection in list(self._sockets):
            with contextlib.suppress(OSError), connection:
                connection.shutdown(socket.SHUT_RDWR)

    def _listen(self):
        self._sockets.append(listener := socket.create_server(("127.0.0.1", self.port)))
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                ends = [listener.accept()[0], socket.create_connection(("127.0.0.1", self._server_port))]
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, target):
        is_armed = False
        with contextlib.suppress(OSError):
            while data := source.recv(8192):
                target.sendall(data)
                # One piece later, so that the server has part of the upload.
                if is_armed and not self.outages:
                    self.outages += 1
                    self.close()
                    time.sleep(self._seconds)
                    return self._listen()
                is_armed |= self._trigger in data
            target.shutdown(socket.SHUT_WR)
