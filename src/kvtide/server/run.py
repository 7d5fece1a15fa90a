"""The server's life: its socket, its start, and its end by a signal or by the engine's death."""

import asyncio
import errno
import gc
import ipaddress
import resource
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType

import uvicorn
import uvloop
from starlette.types import ASGIApp

from kvtide.runtime import Runtime
from kvtide.runtime.intake import Intake
from kvtide.server.app import create_app
from kvtide.server.bridge import Bridge
from kvtide.server.http.protocol import BoundedProtocol
from kvtide.server.http.tls import tls_context
from kvtide.server.service import Service
from kvtide.settings import ServerSettings
from kvtide.support.errors import EngineDeadError, KvtideError

DRAIN_SECONDS = 20.0  # Kubernetes kills after 30, and the runtime has yet to close
_LAST_WORDS_SECONDS = 0.5  # for error replies to reach those who still read
_KEEP_ALIVE_SECONDS = 120  # longer than clients and load balancers pool a connection, so that they close it first
_STALL_SECONDS = 300
_BACKLOG = 4096
_YOUNG_OBJECTS = 10_000  # a request holds about 200, so Python's default is passed whenever four more arrive


def bind(host: str, port: int) -> socket.socket:
    """A listening socket, to be used in a `with`. Whoever connects before the model is loaded waits."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise KvtideError(f"--host {host!r} is not an address or a known name; try 127.0.0.1 or 0.0.0.0") from error
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)  # `localhost` has both kinds
    try:
        everywhere = address[0] == "::" and socket.has_dualstack_ipv6()
        sock = socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=everywhere)
    except OSError as error:
        reasons = {
            errno.EADDRINUSE: "the port is in use; stop what holds it, or choose another with --port",
            errno.EACCES: "the port needs privileges; choose one above 1023 with --port",
            errno.EADDRNOTAVAIL: "this machine has no such address; try --host 127.0.0.1 or 0.0.0.0",
        }
        reason = reasons.get(error.errno or 0, f"{error.strerror}; check --host and --port")
        raise KvtideError(f"cannot listen on {host} port {port}: {reason}") from error
    # Connections inherit this: the kernel drops a client that has taken no byte for so long, which frees its reply.
    with suppress(AttributeError, OSError):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALL_SECONDS * 1000)
    return sock


def serve(runtime: Runtime, settings: ServerSettings, sock: socket.socket) -> None:
    """Returns after SIGINT or SIGTERM, with the engine's thread stopped. Raises if the engine died."""
    listen(lambda: Server(runtime, settings), settings, sock)


def listen(make_listener: Callable[[], "Listener"], settings: ServerSettings, sock: socket.socket) -> None:
    warn_if_open(sock.getsockname()[0], settings.api_key)
    with suppress(ValueError, OSError):  # a full queue needs more connections than the usual soft limit allows
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    calm_collector()

    async def run() -> None:
        await make_listener().run_on(sock)

    uvloop.run(run())


def calm_collector() -> None:
    """A collection holds the GIL while it walks every live request, which stalls all streams and the next step."""
    gc.freeze()  # what is loaded stays for good
    gc.set_threshold(_YOUNG_OBJECTS)


def warn_if_open(address: str, keys: Sequence[str]) -> None:
    if not keys and not ipaddress.ip_address(address).is_loopback:
        say(f"Warning: listening on {address} without --api-key; anyone who can reach this machine can use the server")


def url_of(sock: socket.socket, scheme: str = "http") -> str:
    host, port, *_ = sock.getsockname()
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def drain_seconds(settings: ServerSettings) -> float:
    return DRAIN_SECONDS if settings.shutdown_timeout is None else settings.shutdown_timeout


class Listener(uvicorn.Server):
    """Made on its event loop. Unlike uvicorn's, it sleeps while idle, and tells the clients that it cuts off why."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, fail_replies: Callable[[EngineDeadError], None]) -> None:
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._stopping = asyncio.Event()
        self._fail_replies = fail_replies
        config = uvicorn.Config(
            app,
            http=BoundedProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        config.load()
        config.ssl = tls_context(settings)
        super().__init__(config)

    async def run_on(self, sock: socket.socket) -> None:
        await self.serve([sock])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for sock in sockets or ():
            say(f"Ready at {url_of(sock, 'https' if self.config.ssl else 'http')}")

    async def main_loop(self) -> None:
        await self._stopping.wait()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The signal handler; any thread may call it. uvicorn's own would raise the signal again at the end."""
        self._loop.call_soon_threadsafe(self._on_signal)

    def _on_signal(self) -> None:
        error = EngineDeadError("the server is shutting down")
        if self._stopping.is_set():
            self._cut_off(error)
            return
        seconds = drain_seconds(self._settings)
        if self.server_state.tasks:
            say(f"Finishing the requests in progress, for at most {seconds:.0f} s; Ctrl-C again stops at once")
        self._stopping.set()
        self._loop.call_later(seconds, self._cut_off, error)

    def _cut_off(self, error: EngineDeadError) -> None:
        self._fail_replies(error)
        self._loop.call_later(_LAST_WORDS_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class Server(Listener):
    """A listener with an engine of its own, whose death ends it."""

    def __init__(self, runtime: Runtime, settings: ServerSettings) -> None:
        self._death: EngineDeadError | None = None
        self.bridge = Bridge(runtime.engine, settings.max_request_logprobs, self._on_death)
        service = Service(runtime, settings, self.bridge, Intake(runtime))
        if notice := service.intake.dialect.notice:
            say(f"Tools: {notice}")
        super().__init__(create_app(service), settings, self.bridge.fail)

    async def run_on(self, sock: socket.socket) -> None:
        try:
            await super().run_on(sock)
        finally:
            self.bridge.thread.stop()
        if self._death:
            raise self._death

    def _on_death(self, error: EngineDeadError) -> None:
        self._death = error
        self._stopping.set()
        self._cut_off(error)


def say(line: str) -> None:
    with suppress(OSError):  # Ctrl-C also ends a `tee` that the log runs through
        print(line, file=sys.stderr, flush=True)
