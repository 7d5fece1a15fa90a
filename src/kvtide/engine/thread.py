"""Runs an engine on a thread of its own, the only one that touches its state."""

import logging
import math
import queue
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from kvtide.engine.core import Engine
from kvtide.engine.request import Delta, Request
from kvtide.engine.shares import Account
from kvtide.support.errors import EngineDeadError, OverloadedError
from kvtide.support.executor import resolve

T = TypeVar("T")
logger = logging.getLogger(__name__)


class EngineThread:
    """`deliver` gets each step's deltas, and `on_death` the error that ended the loop, both on the engine's thread."""

    def __init__(
        self, engine: Engine, deliver: Callable[[list[Delta]], None], on_death: Callable[[EngineDeadError], None]
    ) -> None:
        self.engine = engine
        self._deliver = deliver
        self._on_death = on_death
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._posted: Counter[Account] = Counter()  # samples still in the inbox
        self._calls: set[Future[Any]] = set()  # not answered yet
        self._alive = True
        if engine.cache.blocks.tiers:
            engine.cache.blocks.tiers.wake = partial(self._inbox.put, lambda: None)
        self._thread = threading.Thread(target=self._run, name="kvtide-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue all of one account's requests, or raise and queue none.

        A lone account may fill the queue. Another is still sure of an equal share of the limit, on top of that.
        """
        for request in requests:
            self.engine.prepare(request)
        account, count = Account.of(requests[0]), sum(request.params.n for request in requests)
        limit = self.engine.config.max_waiting_requests
        with self._lock:
            self._require_alive()
            lengths = self.engine.scheduler.shares.queue_lengths()
            lengths.update(self._posted)
            lengths[account] += count if requests[1:] else min(count, limit)  # a prompt's samples cannot be split
            rivals = [length for other, length in lengths.items() if other.is_warming == account.is_warming]
            if sum(rivals) > limit and lengths[account] > max(1, limit // len(rivals)):
                raise OverloadedError(f"the queue is full ({limit:,} waiting samples, --max-waiting-requests)")
            self._inbox.put(lambda: self._add(requests, Counter({account: count})))
            self._posted[account] += count

    def set_paused(self, call: object, is_paused: bool) -> None:
        self._inbox.put(lambda: self.engine.scheduler.set_paused(call, is_paused))

    def abort(self, request: Request) -> None:
        """Stop a request before the next step. Harmless if it has finished."""
        self._inbox.put(lambda: self.engine.abort(request))

    def call(self, function: Callable[[Engine], T]) -> Future[T]:
        """Run `function` between two steps."""
        future: Future[T] = Future()

        def run() -> None:
            self._calls.discard(future)
            resolve(future, partial(function, self.engine))

        with self._lock:
            self._require_alive()
            self._calls.add(future)
            self._inbox.put(run)
        return future

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _require_alive(self) -> None:
        if not self._alive:
            raise EngineDeadError("the engine has stopped")

    def _add(self, requests: Sequence[Request], samples: Counter[Account]) -> None:
        for request in requests:
            self.engine.add(request)
        with self._lock:
            self._posted -= samples

    def _run(self) -> None:
        try:
            while self._obey():
                if deltas := self.engine.step():
                    self._deliver(deltas)
        except Exception as error:
            logger.exception("the engine failed")
            death = EngineDeadError(f"the engine failed: {error}")
            self._refuse_commands(death)
            self._on_death(death)
        else:
            self._refuse_commands(EngineDeadError("the engine has stopped"))

    def _refuse_commands(self, error: EngineDeadError) -> None:
        """From here on a command fails at once, so whoever is told of the end knows of all that went unanswered."""
        with self._lock:
            self._alive = False
            unanswered = list(self._calls)
        for future in unanswered:
            if future.set_running_or_notify_cancel():
                future.set_exception(error)

    def _obey(self) -> bool:
        """Sleep until a step is due or a command comes, and carry out all commands. False means stop."""
        pause = self.engine.pause
        while pause or not self._inbox.empty():
            try:
                command = self._inbox.get(timeout=None if pause == math.inf else pause)
            except queue.Empty:
                break
            if command is None:
                return False
            command()
            pause = 0
        return True
