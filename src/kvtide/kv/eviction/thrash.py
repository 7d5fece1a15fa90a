"""Notices when the pool evicts blocks only to have them computed again soon after."""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable

SOON_SECONDS = 60.0
_THRESHOLD = 0.25  # of the blocks computed lately

logger = logging.getLogger(__name__)


class ThrashGuard:
    def __init__(self, num_blocks: int, clock: Callable[[], float]) -> None:
        self._num_blocks = num_blocks
        self._clock = clock
        self._evicted_at: OrderedDict[bytes, float] = OrderedDict()  # for two turnovers of the pool
        self._share = 0.0  # over about one turnover
        self._last_seen = self._last_logged = -math.inf
        self.num_recomputed = 0

    @property
    def is_thrashing(self) -> bool:
        return self._share > _THRESHOLD and self._clock() - self._last_seen < SOON_SECONDS

    def evicted(self, key: bytes) -> None:
        self._evicted_at[key] = self._clock()
        if len(self._evicted_at) > 2 * self._num_blocks:
            self._evicted_at.popitem(last=False)

    def forget_evictions(self) -> None:
        self._evicted_at.clear()

    def computed(self, key: bytes) -> None:
        now = self._clock()
        is_again = now - self._evicted_at.pop(key, -math.inf) < SOON_SECONDS
        self._share += (is_again - self._share) / self._num_blocks
        if is_again:
            self.num_recomputed += 1
            self._last_seen = now
            if self.is_thrashing and now - self._last_logged >= SOON_SECONDS:
                self._last_logged = now
                logger.warning(
                    "the KV cache is thrashing: %.0f%% of the blocks computed lately had just been evicted, so "
                    "requests are admitted more slowly; raise --kv-cache-memory-bytes or add a --kv-tier",
                    100 * self._share,
                )
