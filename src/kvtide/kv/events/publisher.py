"""Sends batches of events over ZeroMQ, and replays the latest on request, on threads of its own."""

import errno
import logging
import queue
import threading
import time
from collections import deque
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from socket import AF_UNIX, SocketType

import zmq

from kvtide.kv.events.config import Address, KVEventsConfig
from kvtide.kv.events.tracker import AllBlocksCleared, Event
from kvtide.kv.events.wire import encode
from kvtide.support.errors import KvtideError

logger = logging.getLogger(__name__)

_END_OF_REPLAY = [b"", b"\xff" * 8, b""]
_LINGER_MS = 1000  # the longest that a stop waits for a subscriber
_MAX_INCOMING_BYTES = 2**16  # peers send only subscriptions and sequence numbers


class Publisher:
    """Neither socket ever waits for a peer: ZeroMQ drops what a slow one has no room for."""

    def __init__(self, config: KVEventsConfig, rank: int) -> None:
        self.address, replay_address = config.addresses(rank)
        self._topic, self._rank = config.topic.encode(errors="replace"), rank
        self._queue: queue.SimpleQueue[tuple[float, list[Event]] | None] = queue.SimpleQueue()
        self._max_queued = config.max_queue_size
        self._has_dropped = False
        self._sent: deque[tuple[bytes, bytes]] = deque(maxlen=config.buffer_steps if replay_address else 0)
        self._sent_lock = threading.Lock()
        self._context = zmq.Context()
        with ExitStack() as on_failure:
            on_failure.callback(self._context.destroy, linger=0)
            jobs = [(self._send, self._open(zmq.PUB, self.address, config.hwm, _LINGER_MS))]
            if replay_address:  # with room for a whole replay, beside the last one, which ZeroMQ counts off late
                jobs.append((self._replay, self._open(zmq.ROUTER, replay_address, 2 * config.buffer_steps + 2, 0)))
            on_failure.pop_all()
        self._threads = [
            threading.Thread(target=job, args=[socket], name="kvtide-events", daemon=True) for job, socket in jobs
        ]
        for thread in self._threads:
            thread.start()

    def publish(self, events: list[Event]) -> bool:
        """False if the queue is full. All of it is dropped then, and subscribers are told to start afresh."""
        if self._queue.qsize() >= self._max_queued:
            with suppress(queue.Empty):
                while True:
                    self._queue.get_nowait()
            self._queue.put((time.time(), [AllBlocksCleared()]))
            if not self._has_dropped:
                logger.warning("KV events were dropped; raise max_queue_size in --kv-events-config")
            self._has_dropped = True
            return False
        self._queue.put((time.time(), events))
        return True

    def close(self) -> None:
        self._queue.put(None)
        self._threads[0].join()
        self._context.term()  # it interrupts the replays, and waits until their thread has closed its socket

    def _open(self, kind: int, address: Address, hwm: int, linger_ms: int) -> zmq.Socket[bytes]:
        fault = f"--kv-events-config cannot {'listen on' if address.binds else 'connect to'} {address.url}"
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.sndhwm, socket.linger, socket.maxmsgsize = hwm, linger_ms, _MAX_INCOMING_BYTES
        socket.ipv6 = "[" in address.url
        try:
            if address.binds and address.url.startswith("ipc://"):
                _check_is_free(Path(address.url.removeprefix("ipc://")))
            (socket.bind if address.binds else socket.connect)(address.url)
        except (zmq.ZMQError, OSError) as error:
            socket.close(0)
            cause = zmq.strerror(error.errno) if error.errno else error
            raise KvtideError(f"{fault} ({cause}); give another address") from None
        return socket

    def _send(self, socket: zmq.Socket[bytes]) -> None:
        with socket:
            for number, (timestamp, events) in enumerate(iter(self._queue.get, None)):
                message = number.to_bytes(8), encode(timestamp, events, self._rank)
                with self._sent_lock:  # first, so that whoever has seen a batch can have it replayed
                    self._sent.append(message)
                socket.send_multipart([self._topic, *message])

    def _replay(self, socket: zmq.Socket[bytes]) -> None:
        with socket, suppress(zmq.ContextTerminated):
            while True:
                peer, *request = socket.recv_multipart()
                if [*map(len, request)] != [0, 8]:
                    continue
                with self._sent_lock:
                    sent = self._sent.copy()
                for number, payload in sent:
                    if number >= request[1]:  # big-endian numbers sort as their bytes do
                        socket.send_multipart([peer, b"", self._topic, number, payload])
                socket.send_multipart([peer, b"", *_END_OF_REPLAY])


def _check_is_free(path: Path) -> None:
    """ZeroMQ deletes whatever is there, even a socket on which another server listens."""
    if path.is_socket():
        with closing(SocketType(AF_UNIX)) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
                raise FileExistsError("it is already in use")
    elif path.exists():
        raise FileExistsError("a file is there")
