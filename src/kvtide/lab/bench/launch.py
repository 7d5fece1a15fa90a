"""Run `kvtide serve` for the length of a benchmark."""

import asyncio
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kvtide.support.errors import KvtideError

_SHUTDOWN_S = 60  # Time for a server to write its cache to its tiers.


def describe_server(arguments: str) -> str:
    """The command, fit to be shared: a tier's URL may hold a password."""
    return "kvtide serve " + re.sub(r"://\S*@", "://", arguments)


@contextmanager
def launch_server(arguments: str) -> Iterator[str]:
    """Yield the URL of a healthy server on a free loopback port, and stop it whatever happens."""
    command = [sys.executable, "-m", "kvtide", "serve", "--host", "127.0.0.1", "--port", "0", *_split(arguments)]
    with ExitStack() as stack:
        # By default SIGTERM ends Python without unwinding, which would leave the server behind.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, interrupt))
        # A file, not a pipe: nobody reads during the run, and a full pipe would stall the server.
        log = stack.enter_context(tempfile.NamedTemporaryFile(prefix="kvtide-serve-", suffix=".log"))
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT)
        stack.callback(_stop, server)
        while not (ready := re.search(rb"Ready at (\S+)\s", Path(log.name).read_bytes())):
            _check_alive(server, Path(log.name), "did not start")
            time.sleep(0.1)
        try:
            yield ready[1].decode()
        except KvtideError:
            _check_alive(server, Path(log.name), "stopped during the benchmark")
            raise
        _check_alive(server, Path(log.name), "stopped during the benchmark")


def interrupt(number: int, _: object) -> None:
    """Act as Ctrl-C does. An event loop gets the interrupt between its callbacks, since inside one it can be lost."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        raise KeyboardInterrupt from None
    loop.call_soon_threadsafe(signal.default_int_handler, number, None)


def _split(arguments: str) -> list[str]:
    try:
        words = shlex.split(arguments)
    except ValueError as error:
        raise KvtideError(f"cannot read --serve ({error}); quote it as you would in a shell") from error
    for flag in (word.partition("=")[0].replace("_", "-") for word in words):
        if flag in ("--host", "--port", "--api-key"):
            raise KvtideError(f"the server of --serve is private; leave out {flag}, or start one and give --url")
    # No shell has seen the inside of the quotes.
    return [os.path.expanduser(word) for word in words]  # noqa: PTH111 (Path would turn a URL's // into /)


def _check_alive(server: subprocess.Popen[bytes], log: Path, fault: str) -> None:
    if server.poll() is not None:
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("kvtide: ")
        raise KvtideError(f"the server {fault} (exit status {server.returncode}); its last line was: {last_line}")


def _stop(server: subprocess.Popen[bytes]) -> None:
    server.terminate()
    try:
        server.wait(_SHUTDOWN_S)
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        server.kill()
        server.wait()
