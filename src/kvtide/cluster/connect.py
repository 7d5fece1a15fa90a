"""Starts a private Ray or joins a cluster, and finds room on it for the replicas."""

import logging
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import NamedTuple
from urllib.parse import urlsplit

from kvtide.cluster import loopback
from kvtide.settings import ServerSettings
from kvtide.support import host
from kvtide.support.errors import KvtideError

_REACH_SECONDS = 5
_JOIN_SECONDS = 60
_OBJECT_STORE_BYTES = 512 * 2**20  # only request bodies pass through it


class Node(NamedTuple):
    cpus: float
    gpus: float


def check(settings: ServerSettings) -> None:
    """Refuse what can be refused before Ray is imported."""
    if not find_spec("ray"):
        raise KvtideError("--replicas and --ray-address need Ray; install kvtide with its `ray` extra")
    if not settings.ray_address:
        threads_for_each(settings, [Node(host.usable_threads(), 0)])
    elif settings.ray_address != "auto":
        _reach(settings.ray_address)


@contextmanager
def connected(address: str | None) -> Iterator[list[Node]]:
    """Yields what is free on each node."""
    if not address:
        os.environ.update(loopback.VARIABLES)
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # request lines differ only in their numbers
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Ray warns of its own calls
    import ray

    with ExitStack() as stack:
        folder = None if address else stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        stack.callback(ray.shutdown)
        if address:
            _join(address)
        else:
            with loopback.without_api_server():
                ray.init(
                    "local",
                    num_cpus=host.usable_threads(),
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    runtime_env={"worker_process_setup_hook": loopback.WORKER_HOOK},
                    _temp_dir=folder,
                )
        free = ray._private.state.available_resources_per_node().values()
        yield [Node(each.get("CPU", 0), each.get("GPU", 0)) for each in free]


def threads_for_each(settings: ServerSettings, nodes: list[Node]) -> int:
    """--threads if the replicas fit with it; by default, the most with which they do."""
    wanted = settings.num_engines
    choices = [settings.threads] if settings.threads else range(int(max(node.cpus for node in nodes)), 0, -1)
    for threads in choices:
        if sum(node.cpus // threads for node in nodes) >= wanted:
            return threads
    free = " + ".join(f"{node.cpus:g}" for node in nodes)
    where = "the cluster's nodes have" if settings.ray_address else "this machine has"
    raise KvtideError(
        f"{wanted} replicas need {settings.threads or 1} CPU each, but {where} {free} free; "
        "lower --replicas or --threads"
    )


def uses_gpus(settings: ServerSettings, nodes: list[Node]) -> bool:
    free = int(sum(node.gpus for node in nodes))
    may_choose = settings.device is None and settings.backend in ("auto", "torch")
    is_wanted = bool(free and find_spec("torch")) if may_choose else settings.device not in (None, "cpu")
    if is_wanted and free < settings.num_engines:
        raise KvtideError(
            f"each of {settings.num_engines} replicas needs a GPU, but Ray has {free} free; "
            "lower --replicas, or use --backend cpu"
        )
    return is_wanted


def _reach(address: str) -> None:
    """Ray itself retries for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if "://" in address or not (parts.hostname and parts.port):
            raise ValueError(address)
    except ValueError:
        raise KvtideError(
            f"--ray-address must be `auto` or the head's HOST:PORT, not {address!r}; a ray:// client cannot stream"
        ) from None
    try:
        socket.create_connection((parts.hostname, parts.port), _REACH_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise KvtideError(f"cannot reach a Ray cluster at {address}: {error}; check --ray-address") from error


def _join(address: str) -> None:
    import ray

    advice = "check --ray-address, and run this on one of the cluster's nodes"

    def give_up() -> None:  # Ray waits in native code, which no exception interrupts
        print(f"kvtide: no Ray cluster answered at {address} in {_JOIN_SECONDS} s; {advice}", file=sys.stderr)
        os._exit(1)

    watchdog = threading.Timer(_JOIN_SECONDS, give_up)
    watchdog.start()
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise KvtideError(f"cannot join the Ray cluster at {address}: {error}; {advice}") from error
    finally:
        watchdog.cancel()
