import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from kvtide.support.histogram import Histogram
from kvtide.telemetry.timeline import Timeline


class Traffic:
    """The records that have moved one way between the pool and a tier, and how long each call took."""

    def __init__(self, activity: str, tier_name: str) -> None:
        self.num_blocks = 0
        self.num_bytes = 0  # as stored, headers included
        self.latencies = Histogram()
        self.timeline: Timeline | None = None
        self._activity = activity
        self._tier_name = tier_name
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
            if timeline := self.timeline:
                details = {"tier": self._tier_name, "blocks": len(sizes), "bytes": sum(sizes)}
                timeline.add(timeline.span(self._activity, start, end, **details))
