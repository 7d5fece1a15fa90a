"""Finds out what a tier holds, on a thread that neither loads nor stores wait for."""

import threading
import time
from concurrent.futures import Future
from contextlib import suppress

from kvtide.kv.tiers.base import Tier, TierError, Usage


class UsagePoller:
    def __init__(self, tier: Tier) -> None:
        self.latest: Usage | None = None  # None until the tier has answered, and after it has failed to
        self._tier = tier
        self._lock = threading.Lock()
        self._poll: tuple[Future[None], float] | None = None

    def refresh(self) -> tuple[Future[None], float]:
        """Ask the tier, or join the call that is under way. Returns its end, and when it began."""
        with self._lock:
            if self._poll is None or self._poll[0].done():
                done = Future[None]()
                done.set_running_or_notify_cancel()  # so that a caller who gives up cannot cancel it for the others
                self._poll = done, time.monotonic()
                threading.Thread(target=self._ask, args=(done,), name="kvtide-usage", daemon=True).start()
            return self._poll

    def _ask(self, done: Future[None]) -> None:
        usage = None
        try:
            with suppress(TierError):
                usage = self._tier.usage()
        finally:
            self.latest = usage
            done.set_result(None)
