"""Load or recompute: measures both, and splits a prompt's missing blocks between them.

blocks  |-- had --|-- computed from the front -->      <-- loaded from the back --|
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

STALL_SECONDS = 5.0  # without an answer; the tier is then passed over
_GAMBLE = 0.04  # of the time to recompute: what a request may lose by waiting for a tier in vain
_MIN_PATIENCE = 0.05  # a healthy tier's thread can be kept off a core for this long
_INSTANT = 0.005
_BATCH_SECONDS = 0.15
_MOST_REFUSALS = 64
_WEIGHT = 0.3  # of an observation
_FULL_WEIGHT_SECONDS = 0.01
# Loading needs the cores too, so computing beside a load that takes less than this share of the time only slows it.
_WORTH_A_RACE = 1 / 3


class Estimate:
    """A running geometric mean, which one stall does not throw far."""

    def __init__(self, guess: float = 0.0) -> None:
        self._guess = guess
        self.measured: float | None = None
        self._latest = math.inf
        self.fixed: float | None = None  # in place of both
        self.factor = 1.0  # how many seconds each of these costs

    @property
    def seconds(self) -> float:
        return self.fixed or self.factor * (self.measured or self._guess)

    @property
    def at_best(self) -> float:
        return min(self.seconds, self._latest)

    def observe(self, seconds: float, weight: float = 1) -> None:
        seconds = self._latest = max(seconds, 1e-7)
        self.measured = (self.measured or seconds) ** (1 - _WEIGHT * weight) * seconds ** (_WEIGHT * weight)


class LoadCost:
    """How fast a tier answers. One that has not been measured counts as instant, for as long as patience lasts."""

    def __init__(self, clock: Callable[[], float], num_readers: int) -> None:
        self.clock = clock
        self.latency = Estimate()
        self.per_block = Estimate()  # with all readers at work
        self._in_a_fetch = Estimate()  # for a block of one reader's batch, without the latency
        self._num_readers = num_readers
        self._largest_batch = self._num_fetches = 0
        # A clock that is as many times slower as there are fetches under way, and when it was read.
        self._shared_seconds = self._shared_at = 0.0
        self._lock = threading.Lock()
        self._num_jobs = 0
        self._quiet_since = 0.0
        self._num_refusals = 0

    @property
    def is_stalled(self) -> bool:
        return self.silence > STALL_SECONDS

    @property
    def silence(self) -> float:
        """For how long it has had work and finished none."""
        with self._lock:
            return self.clock() - self._quiet_since if self._num_jobs else 0.0

    def seconds_for(self, num_blocks: int) -> float:
        """No number of readers brings a batch sooner than one does."""
        alone = min(num_blocks, self._largest_batch) * self._in_a_fetch.seconds
        return self.latency.seconds + max(num_blocks * self.per_block.seconds, alone)

    def beats(self, num_blocks: int, compute_seconds: float) -> bool:
        """For blocks that are of use only all together, so that computing cannot race them."""
        alone = min(num_blocks, self._largest_batch) * self._in_a_fetch.at_best
        return self.latency.at_best + max(num_blocks * self.per_block.at_best, alone) <= max(compute_seconds, _INSTANT)

    def count_verdict(self, was_quicker: bool) -> None:
        """Of `beats`, once a request has acted on it."""
        self._num_refusals = 0 if was_quicker else self._num_refusals + 1

    @property
    def is_due_a_retry(self) -> bool:
        """A tier that is passed over is not measured. So it is tried again, ever more rarely."""
        count = self._num_refusals + 1
        return count > 1 and (count.bit_count() == 1 or count % _MOST_REFUSALS == 0)

    def batch_size(self, most: int) -> int:
        """Nothing of a batch lands before all of it has, so a slow tier gets smaller ones."""
        if self._in_a_fetch.measured is None:
            return most
        seconds = max(_BATCH_SECONDS, 4 * self.latency.seconds)
        return min(max(1, int(seconds / self._in_a_fetch.measured)), most)

    def begin_job(self) -> None:
        with self._lock:
            if not self._num_jobs:
                self._quiet_since = self.clock()
            self._num_jobs += 1

    def end_job(self) -> None:
        with self._lock:
            self._num_jobs -= 1
            self._quiet_since = self.clock()

    @contextmanager
    def fetch(self) -> Iterator[list[int]]:
        """Time a fetch. The caller lists the blocks that came.

        Fetches that overlap share the time, so their costs add up to what they took together, whether the disk, the
        cores or the bus is the limit.
        """
        blocks: list[int] = []
        start, shared_start = self._count_fetches(1)
        try:
            yield blocks
        finally:
            end, shared_end = self._count_fetches(-1)
        if blocks:
            with self._lock:
                self._observe(len(blocks), end - start, shared_end - shared_start)

    def _count_fetches(self, change: int) -> tuple[float, float]:
        """Returns the time by both clocks."""
        with self._lock:
            now = self.clock()
            if self._num_fetches:
                self._shared_seconds += (now - self._shared_at) / self._num_fetches
            self._num_fetches += change
            self._shared_at = now
            return now, self._shared_seconds

    def _observe(self, num_blocks: int, seconds: float, share: float) -> None:
        # Short fetches that ran side by side met the same luck, and together count as one.
        weight = min(1, max(share / seconds, share / _FULL_WEIGHT_SECONDS)) if seconds else 1
        self._largest_batch = max(self._largest_batch, num_blocks)
        self._in_a_fetch.observe(max(seconds - self.latency.seconds, seconds / 4) / num_blocks, weight)
        # Beside idle readers, a fetch only sets bounds: they might have added nothing, or as much each.
        least, most = seconds / self._num_readers / num_blocks, share / num_blocks
        self.per_block.observe(min(max(self.per_block.measured or most, least), most), weight)


def blocks_to_compute(tier: LoadCost, num_blocks: int, is_confirmed: bool, compute_per_block: float) -> int:
    """How many of the blocks that a tier is asked for should be computed now. 0 means wait for it."""
    compute = num_blocks * compute_per_block
    if not is_confirmed and tier.latency.seconds > max(_GAMBLE * compute, _INSTANT):
        return num_blocks
    load = tier.seconds_for(num_blocks)
    if load <= max(_WORTH_A_RACE * compute, compute_per_block, _INSTANT):
        return 0
    return max(1, math.floor(num_blocks * load / (load + compute)))


class Wait(NamedTuple):
    """A request's wait for a tier."""

    since: float
    stake: float  # the seconds that recomputing would have taken then

    def patience(self, tier: LoadCost, is_confirmed: bool, in_flight: int) -> float:
        """For how much longer it may go on, if the tier fetches `in_flight` blocks at once."""
        gamble, waited = max(_MIN_PATIENCE, _GAMBLE * self.stake), tier.clock() - self.since
        if not is_confirmed:
            return gamble - max(waited, tier.silence - 2 * tier.seconds_for(in_flight))
        return min(gamble + 2 * tier.seconds_for(in_flight) - tier.silence, _MIN_PATIENCE + self.stake - waited)
