"""The file of --profile: events in Chrome's trace format, which Perfetto opens."""

import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import orjson

from kvtide.support.errors import KvtideError

MAX_BYTES = 512 * 2**20  # about what Perfetto loads in a browser

logger = logging.getLogger(__name__)


class Timeline:
    """Any thread may add to it, and gets a track of its own. Times are those of time.monotonic.

    The format needs no closing bracket, so the file of a server that still runs, or was killed, opens too.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser()
        try:
            self._file = self._path.open("wb", buffering=0)
        except OSError as error:
            raise KvtideError(f"cannot write --profile {self._path}: {error.strerror}") from None
        self._lock = threading.Lock()
        self._origin = time.monotonic()
        self._named: set[int] = set()
        self._size = 0
        self._write(b"[" + orjson.dumps({"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "kvtide"}}))

    def span(self, name: str, start: float, end: float, **arguments: object) -> dict[str, object]:
        begin = self._microseconds(start)
        return {"ph": "X", "name": name, "ts": begin, "dur": self._microseconds(end) - begin, "args": arguments}

    def counter(self, name: str, at: float, **values: float) -> dict[str, object]:
        return {"ph": "C", "name": name, "ts": self._microseconds(at), "args": values}

    def add_span(self, name: str, start: float, end: float, **arguments: object) -> None:
        self.add(self.span(name, start, end, **arguments))

    def add(self, *events: dict[str, object]) -> None:
        thread = threading.get_native_id()
        with self._lock:
            if thread not in self._named:
                self._named.add(thread)
                events = (
                    {"ph": "M", "name": "thread_name", "args": {"name": threading.current_thread().name}},
                    *events,
                )
            self._write(b"".join(b",\n" + orjson.dumps(event | {"pid": 1, "tid": thread}) for event in events))

    def close(self) -> None:
        with self._lock:
            self._finish()

    def _microseconds(self, at: float) -> int:
        return int((at - self._origin) * 1e6)

    def _write(self, data: bytes) -> None:
        if self._file.closed:
            return
        try:
            if self._size + len(data) > MAX_BYTES:
                raise OSError(0, "it is as large as Perfetto can open")
            if self._file.write(data) != len(data):
                raise OSError(0, "the disk is full")
            self._size += len(data)
        except OSError as error:
            logger.warning("the profile %s ends here: %s", self._path, error.strerror)
            with suppress(OSError):  # an event may be there in part
                self._file.truncate(self._file.seek(self._size))
            self._finish()

    def _finish(self) -> None:
        if not self._file.closed:
            with suppress(OSError), self._file:
                self._file.write(b"]\n")
