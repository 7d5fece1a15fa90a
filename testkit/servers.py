"""Real storage servers on loopback, and a proxy that makes them slow."""

import contextlib
import http.client
import itertools
import json
import os
import queue
import random
import socket
import subprocess
import threading
import time
import uuid
from pathlib import Path
from urllib.parse import urlencode

HOST = "127.0.0.1"


# Below the ports that the kernel hands out, and apart for each xdist worker, so that nobody takes one meanwhile.
_FIRST_PORT = 20_000 + 1_000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw11")[2:]) % 12)
_PORTS = itertools.cycle(random.sample(range(_FIRST_PORT, _FIRST_PORT + 1_000), 1_000))


def free_ports(count):
    def is_free(port):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            return True
        return False

    return list(itertools.islice(filter(is_free, _PORTS), count))


class Service:
    """A context manager. `stop` kills it, and `start` brings it back on the same port."""

    program: str
    package: str

    def __init__(self, folder):
        self.folder = folder
        (self.port,) = free_ports(1)
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        if self._process:
            return
        log = self.folder / "log"
        with log.open("wb") as output:
            command = [self.program, *self._arguments()]
            self._process = subprocess.Popen(command, cwd=self.folder, stdout=output, stderr=output)
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if self._is_ready():
                    return
            time.sleep(0.05)
        self.stop()
        raise RuntimeError(f"{self.program} did not start:\n{log.read_text()[-2000:]}")

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None


class RedisServer(Service):
    """It saves nothing, so it restarts empty."""

    program = "redis-server"
    package = "Debian's redis-server"

    def __init__(self, folder, *options):
        super().__init__(folder)
        self._options = options

    def url(self, port=None, **options):
        """`port` is a proxy's."""
        return f"redis://{HOST}:{port or self.port}/0?{urlencode(options)}"

    def _arguments(self):
        return ["--bind", HOST, "--port", str(self.port), "--save", "", *self._options]

    def _is_ready(self):
        socket.create_connection((HOST, self.port), timeout=5).close()
        return True


class S3Server(Service):
    """SeaweedFS, with one bucket. It keeps its objects over a restart."""

    program = "weed"
    package = "conda-forge's seaweedfs"
    bucket, key, secret = "blocks", "test-key", "test-secret"

    def __init__(self, folder):
        super().__init__(folder)
        names = ("s3.port", "master.port", "volume.port", "filer.port")
        self._ports = dict(zip((*names, *(f"{name}.grpc" for name in names)), free_ports(8), strict=True))
        self.port = self._ports["s3.port"]

    def url(self, port=None, prefix=None, **options):
        """A new, empty tier, unless `prefix` names an earlier one. `port` is a proxy's."""
        query = urlencode({"endpoint": f"http://{HOST}:{port or self.port}", **options})
        return f"s3://{self.key}:{self.secret}@{self.bucket}/{prefix or uuid.uuid4().hex}?{query}"

    def stop(self):
        super().stop()
        for port in self._ports.values():  # no flag moves these
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink()

    def _arguments(self):
        credentials = [{"accessKey": self.key, "secretKey": self.secret}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        (self.folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")
        return [
            *("server", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false"),
            *("-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=32", "-volume.minFreeSpace=0"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"),
            *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
            *(f"-{name}={port}" for name, port in self._ports.items()),
        ]

    def _is_ready(self):
        # The first assignment makes a volume; a master that has one then refuses others until it is 15 s old.
        assign = "master.port", "GET", f"/dir/assign?collection={self.bucket}"
        return (
            self._status("s3.port", "GET", "/") < 500
            and self._status(*assign) == self._status(*assign) == 200
            and self._status("filer.port", "PUT", f"/buckets/{self.bucket}/ready", b"made the bucket") == 201
        )

    def _status(self, port, *request):
        with contextlib.closing(http.client.HTTPConnection(HOST, self._ports[port], timeout=30)) as connection:
            connection.request(*request)
            return connection.getresponse().status


class Proxy:
    """Forwards TCP from its own `port` to another, as a context manager. Set its attributes at any time.

    delay: seconds added to each round trip.
    rate: bytes a second from the server, over all connections.
    allowance: how many more bytes from the server pass before it stalls. 0 stalls it now, and None lets it flow.
    """

    def __init__(self, target_port, delay=0.0, rate=None):
        self.delay, self.rate, self.allowance = delay, rate, None
        self._target = HOST, target_port
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = set()
        self._link = threading.Lock()
        self._closed = threading.Event()

    def __enter__(self):
        _spawn(self._accept)
        return self

    def __exit__(self, *_):
        self._closed.set()
        _hang_up(self._listener)
        self._listener.close()
        self.cut()

    def cut(self):
        """Drop every connection. New ones are still accepted."""
        _hang_up(*self._sockets.copy())

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                _spawn(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as server:
            self._sockets |= {client, server}
            requests, replies = queue.SimpleQueue(), queue.SimpleQueue()
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threads = [_spawn(_receive, client, requests), _spawn(_receive, server, replies)]
            threads.append(_spawn(self._deliver, requests, server, server.sendall))
            self._deliver(replies, client, lambda data: self._send_reply(client, data))
            _hang_up(server)
            for thread in threads:
                thread.join()
            self._sockets -= {client, server}

    def _deliver(self, chunks, target, send):
        # Each chunk waits from its own arrival, so that a delay does not also limit the rate.
        with contextlib.suppress(OSError):
            for arrival, data in iter(chunks.get, None):
                if (remaining := arrival + self.delay / 2 - time.monotonic()) > 0:
                    time.sleep(remaining)
                send(data)
        _hang_up(target)

    def _send_reply(self, client, data):
        while data and not self._closed.is_set():
            with self._link:
                allowance, rate = self.allowance, self.rate
                size = min(len(data), len(data) if allowance is None else allowance, 2**16 if rate else len(data))
                if allowance and size:
                    self.allowance = allowance - size
                if rate:
                    time.sleep(size / rate)
            if size:
                client.sendall(data[:size])
                data = data[size:]
            else:
                self._closed.wait(0.01)


def _spawn(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def _receive(source, chunks):
    with contextlib.suppress(OSError):
        while data := source.recv(2**20):
            chunks.put((time.monotonic(), memoryview(data)))
    chunks.put(None)


def _hang_up(*sockets):
    for end in sockets:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
