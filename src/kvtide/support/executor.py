"""Threads that tenants share fairly."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def resolve(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)


class FairExecutor:
    """Runs each tenant's jobs in order, `width` at a time, and takes the tenants in turn.

    A job cannot be interrupted, so it has twice as many threads as one tenant may fill. They start on first use.
    """

    def __init__(self, name: str, width: int) -> None:
        self.num_threads = 2 * width
        self._width = width
        self._threads = ThreadPoolExecutor(self.num_threads, name)
        self._lock = threading.Lock()
        self._queues: dict[str, deque[tuple[Future[Any], Callable[[], Any]]]] = {}  # least lately served first
        self._busy: Counter[str] = Counter()

    def submit(self, tenant: str, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._queues.setdefault(tenant, deque()).append((future, function))
            self._start_next()
        return future

    def _start_next(self) -> None:
        tenant = min(self._queues, key=self._busy.__getitem__, default=None)
        if tenant is None or self._busy[tenant] == self._width or self._busy.total() == self.num_threads:
            return
        queue = self._queues.pop(tenant)
        future, function = queue.popleft()
        self._threads.submit(self._run, tenant, future, function)
        self._busy[tenant] += 1
        if queue:
            self._queues[tenant] = queue

    def _run(self, tenant: str, future: Future[T], function: Callable[[], T]) -> None:
        resolve(future, function)
        with self._lock:
            self._busy[tenant] -= 1
            self._start_next()
