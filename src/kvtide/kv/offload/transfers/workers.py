import itertools
import logging
import threading
import time
from collections.abc import Callable
from queue import PriorityQueue

Job = Callable[[], None]

_URGENT, _NORMAL, _LAST = range(3)

logger = logging.getLogger(__name__)


class Workers:
    """Runs jobs in order, urgent ones first. Unlike an executor's, a thread that hangs cannot hold up the exit."""

    def __init__(self, name: str, count: int) -> None:
        self._jobs: PriorityQueue[tuple[int, int, Job | None]] = PriorityQueue()
        self._order = itertools.count()
        self._threads = [threading.Thread(target=self._work, name=name, daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Job, *, urgent: bool = False) -> None:
        self._jobs.put((_URGENT if urgent else _NORMAL, next(self._order), job))

    def close(self, seconds: float) -> bool:
        """Let the jobs finish, also those that they submit. False if that takes too long."""
        deadline = time.monotonic() + seconds
        for _ in self._threads:
            self._jobs.put((_LAST, next(self._order), None))
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def _work(self) -> None:
        while job := self._jobs.get()[-1]:
            try:
                job()
            except Exception:
                logger.exception("a transfer failed")
            del job  # or it would keep its blocks' copies while this thread sleeps
