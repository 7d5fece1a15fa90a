"""The server's life: its socket, its start, and its end by a signal or by the engine's death."""

import asyncio
import errno
import gc
import ipaddress
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable, Collection, Coroutine, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Self

import uvicorn
import uvloop
from starlette.types import ASGIApp

from kvtide.runtime import Runtime
from kvtide.runtime.intake import Intake
from kvtide.server.app import create_app
from kvtide.server.bridge import Bridge
from kvtide.server.http.protocol import BoundedProtocol
from kvtide.server.http.readiness import Readiness, unavailable
from kvtide.server.http.tls import tls_context
from kvtide.server.service import Service
from kvtide.settings import ServerSettings
from kvtide.support.errors import EngineDeadError, KvtideError

DRAIN_SECONDS = 20.0  # Kubernetes kills after 30, and the runtime has yet to close
NOTICE_SECONDS = 5.0  # of those, for a load balancer to see /ready fail
_LAST_WORDS_SECONDS = 0.5  # for error replies to reach those who still read
_KEEP_ALIVE_SECONDS = 120  # longer than clients and load balancers pool a connection, so that they close it first
_STALL_SECONDS = 300
_BACKLOG = 4096
_YOUNG_OBJECTS = 10_000  # a request holds about 200, so Python's default is passed whenever four more arrive


def bind(host: str, port: int) -> socket.socket:
    """A listening socket, to be used in a `with`."""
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


@contextmanager
def listening(settings: ServerSettings, sock: socket.socket) -> Iterator["Starting"]:
    warn_if_open(sock.getsockname()[0], settings.tenant_names)
    with suppress(ValueError, OSError):  # a full queue needs more connections than the usual soft limit allows
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        starting = Starting(runner, runner.run(Listener.on(sock, settings)))
        try:
            yield starting
        finally:
            starting.run(Listener.give_up)


class Starting:
    """Lends a listener's loop a thread while the main one, which Ctrl-C can interrupt, loads the model."""

    def __init__(self, runner: asyncio.Runner, listener: "Listener") -> None:
        self._runner, self._listener, self._loop = runner, listener, runner.get_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="kvtide-starting", daemon=True)
        self._thread.start()

    def run(self, work: Callable[["Listener"], Coroutine[None, None, None]]) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        self._runner.run(work(self._listener))


def serve(runtime: Runtime, settings: ServerSettings, starting: Starting) -> None:
    """Returns after SIGINT or SIGTERM, with the engine's thread stopped. Raises if the engine died."""

    async def run(listener: Listener) -> None:
        await Server(runtime, settings, listener).run()

    calm_collector()
    starting.run(run)


def calm_collector() -> None:
    """A collection holds the GIL while it walks every live request, which stalls all streams and the next step."""
    gc.freeze()  # what is loaded stays for good
    gc.set_threshold(_YOUNG_OBJECTS)


def warn_if_open(address: str, keys: Collection[str]) -> None:
    if not keys and not ipaddress.ip_address(address).is_loopback:
        say(f"Warning: listening on {address} without --api-key; anyone who can reach this machine can use the server")


def url_of(sock: socket.socket, scheme: str = "http") -> str:
    host, port, *_ = sock.getsockname()
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def drain_seconds(settings: ServerSettings) -> float:
    return DRAIN_SECONDS if settings.shutdown_timeout is None else settings.shutdown_timeout


class Listener(uvicorn.Server):
    """Made on its event loop. Unlike uvicorn's, it sleeps while idle, and tells the clients that it cuts off why."""

    def __init__(self, sock: socket.socket, settings: ServerSettings) -> None:
        self._sock, self._settings = sock, settings
        self._loop = asyncio.get_running_loop()
        self._stopping = asyncio.Event()
        self._readiness = Readiness(settings.root_path)
        self._fail_replies: Callable[[EngineDeadError], None] = lambda _: None
        config = uvicorn.Config(
            self._readiness,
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
        self.lifespan = config.lifespan_class(config)

    @classmethod
    async def on(cls, sock: socket.socket, settings: ServerSettings) -> Self:
        listener = cls(sock, settings)
        await listener.startup([sock])
        return listener

    async def answer_with(self, app: ASGIApp, fail_replies: Callable[[EngineDeadError], None]) -> None:
        """Until a signal, or `abort`."""
        self._fail_replies = fail_replies
        with self.capture_signals():
            self._readiness.open(app)
            say(f"Ready at {url_of(self._sock, 'https' if self.config.ssl else 'http')}")
            await self._stopping.wait()
            await self.shutdown([self._sock])

    async def give_up(self) -> None:
        """If the start failed, tell those who wait for it."""
        if not self._readiness.is_open:
            self._readiness.open(unavailable("did not start"))
            self.abort(EngineDeadError())
            await self.shutdown([self._sock])

    def abort(self, error: EngineDeadError) -> None:
        self._stopping.set()
        self._fail_replies(error)
        self._loop.call_later(_LAST_WORDS_SECONDS, self._drop_connections)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The signal handler; any thread may call it. uvicorn's own would raise the signal again at the end."""
        self._loop.call_soon_threadsafe(self._on_signal, sig)

    def _on_signal(self, sig: int) -> None:
        error, seconds = EngineDeadError("the server is shutting down"), drain_seconds(self._settings)
        if self._readiness.is_draining:
            self.abort(error)
            return
        self._readiness.is_draining = True
        # A client that keeps its connection would send its next request here, whatever a balancer has decided.
        self.server_state.default_headers = [(b"connection", b"close")]
        notice = min(NOTICE_SECONDS, seconds / 2) if sig == signal.SIGTERM and self._readiness.is_watched else 0
        if notice:
            say(f"Failing /ready, and still taking requests for {notice:g} s")
        if self.server_state.tasks:
            say(f"Finishing the requests in progress, for at most {seconds:.0f} s; Ctrl-C again stops at once")
        self._loop.call_later(notice, self._stopping.set)
        self._loop.call_later(seconds, self.abort, error)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class Server:
    """An engine behind a listener, on that one's loop. The engine's death ends both."""

    def __init__(self, runtime: Runtime, settings: ServerSettings, listener: Listener) -> None:
        self._death: EngineDeadError | None = None
        self.listener = listener
        self.bridge = Bridge(runtime.engine, settings.max_request_logprobs, self._on_death)
        service = Service(runtime, settings, self.bridge, Intake(runtime))
        if notice := service.intake.dialect.notice:
            say(f"Tools: {notice}")
        self._app = create_app(service)

    async def run(self) -> None:
        try:
            await self.listener.answer_with(self._app, self.bridge.fail)
        finally:
            self.bridge.thread.stop()
        if self._death:
            raise self._death

    def _on_death(self, error: EngineDeadError) -> None:
        self._death = error
        self.listener.abort(error)


def say(line: str) -> None:
    with suppress(OSError):  # Ctrl-C also ends a `tee` that the log runs through
        print(line, file=sys.stderr, flush=True)
