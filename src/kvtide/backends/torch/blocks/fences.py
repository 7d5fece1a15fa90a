"""A stream's progress as plain numbers, so that arrays can say what each block is waiting for."""

from kvtide.backends.torch.devices.base import Event, Stream


class Fence:
    """Marks count from 1, and 0 has always passed. The caller holds the pool's lock."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._events: dict[int, Event] = {}  # of the marks that may not have passed, oldest first
        self._last = 0

    def mark(self) -> int:
        while self._events and self._events[oldest := next(iter(self._events))].query():
            del self._events[oldest]
        self._last += 1
        self._events[self._last] = self.stream.record()
        return self._last

    def pending(self, mark: int) -> Event | None:
        event = self._events.get(int(mark))
        return None if event is None or event.query() else event

    def hold(self, other: "Fence", mark: int) -> None:
        """Keep the other stream's later work until this mark has passed."""
        if event := self.pending(mark):
            other.stream.wait(event)
