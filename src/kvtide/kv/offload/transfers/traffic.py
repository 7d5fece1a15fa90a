import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvtide.support.histogram import Histogram


class Traffic:
    """The records that have moved one way between the pool and a tier, and how long each call took."""

    def __init__(self) -> None:
        self.num_blocks = 0
        self.num_bytes = 0  # as stored, headers included
        self.latencies = Histogram()
        self.on_call: Callable[..., None] | None = None  # given its start, its end, and what it moved
        self._lock = threading.Lock()

    @contextmanager
    def call(self) -> Iterator[list[int]]:
        """Time a call to the tier, whether or not it fails. The caller lists the size of each record that moved."""
        sizes: list[int] = []
        start = time.monotonic()
        try:
            yield sizes
        finally:
            end = time.monotonic()
            with self._lock:
                self.num_blocks += len(sizes)
                self.num_bytes += sum(sizes)
                self.latencies.observe(end - start)
            if self.on_call:
                self.on_call(start, end, blocks=len(sizes), bytes=sum(sizes))
