"""A tier as the transfers see it: with its codec, its health, its speed and its counts."""

import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, get_args

from kvtide.contract.blocks import SavedBlock, Saver
from kvtide.contract.layout import CacheLayout
from kvtide.kv.codecs import make_codec
from kvtide.kv.codecs.base import Codec
from kvtide.kv.offload.transfers.coding import Coding
from kvtide.kv.offload.transfers.cost_model import LoadCost
from kvtide.kv.offload.transfers.traffic import Traffic
from kvtide.kv.offload.transfers.usage import UsagePoller
from kvtide.kv.table import Piece
from kvtide.kv.tiers import record
from kvtide.kv.tiers.base import Bytes, Key, Tier, TierError, TierRefusedError
from kvtide.kv.tiers.labels import Label
from kvtide.kv.tiers.memory import MemoryTier

BATCH_BYTES, BATCH_BLOCKS = 8 * 2**20, 16  # at most, in one call to a tier, and so in one thread's buffers
# What a Saver needs room for beyond its tier's size: a batch on its way in, one that has left the pool before its
# turn, and evicted blocks that are still to be loaded.
IN_FLIGHT_BLOCKS = 3 * BATCH_BLOCKS
# Spare cores add readers, whose batches are larger: the Python around each is the one thing that they cannot share.
MAX_READERS, SPARE_BATCH_BYTES = 16, 16 * 2**20
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.25, 8.0

# What became of a block. `missed` includes `damaged`; `late` was there, but was computed before it arrived.
Outcome = Literal["loaded", "missed", "damaged", "late", "stored", "dropped", "evicted"]

logger = logging.getLogger(__name__)


class Breaker:
    """Keeps calls away from what has just failed, for twice as long each time."""

    def __init__(self, tier_name: str, activity: str, clock: Callable[[], float]) -> None:
        self._tier_name = tier_name
        self._activity = activity
        self._clock = clock
        self._lock = threading.Lock()
        self._pause = 0.0
        self._retry_at = -math.inf
        self._fails_on_blocks = self._was_refused = False
        self.num_errors = 0

    @property
    def is_healthy(self) -> bool:
        return not self._pause

    @property
    def allows_calls(self) -> bool:
        return self._clock() >= self._retry_at

    def allow_one_try(self) -> None:
        with self._lock:
            self._retry_at = -math.inf

    @contextmanager
    def guard(self, *, is_light: bool = False) -> Iterator[None]:
        """Record how the calls within end, and swallow their error.

        A light call moves no block, so its success says nothing about a failure to move one.
        """
        try:
            yield
        except Exception as error:
            self._fail(error, is_light)
        else:
            with self._lock:
                if is_light and self._fails_on_blocks:
                    return
                self._fails_on_blocks = self._was_refused = False
                if self._pause:
                    logger.warning("tier %s: %s again", self._tier_name, self._activity)
                self._pause, self._retry_at = 0.0, -math.inf

    def _fail(self, error: Exception, is_light: bool) -> None:
        with self._lock:
            self._fails_on_blocks |= not is_light
            self.num_errors += 1
            is_refusal = isinstance(error, TierRefusedError)
            if not self._pause or (is_refusal and not self._was_refused):  # a server that was down may come up wrong
                self._was_refused = is_refusal
                # Only a TierError's words are known to hold no credential.
                reason = error if isinstance(error, TierError) else f"tier {self._tier_name}: {type(error).__name__}"
                logger.warning("%s; not %s until it recovers", reason, self._activity)
            if self.allows_calls:  # calls that fail together count once
                self._pause = min(max(2 * self._pause, FIRST_RETRY_SECONDS), MAX_RETRY_SECONDS)
                self._retry_at = self._clock() + self._pause


class Connector:
    def __init__(
        self,
        tier: Tier,
        layout: CacheLayout,
        clock: Callable[[], float],
        codecs: Sequence[Codec] | None = None,
        save: Saver | None = None,
        joint_codecs: Sequence[Codec] | None = None,
        spare_cores: int = 0,
        label: Label | None = None,
    ) -> None:
        """With `save` the backend holds the tier's blocks, and no thread here touches their bytes.

        There is a codec for each group. `joint_codecs` read the records that hold all groups of a block as one.
        """
        self.tier, self.label = tier, label
        self.layout = layout
        codecs = codecs or [make_codec(tier.codec, group.layout) for group in layout.groups]
        self.codec, self.coding = codecs[0], Coding(layout, codecs)
        self.codings = [self.coding]  # in the order in which a block is looked for
        if joint_codecs and tier.is_durable:
            self.codings.append(Coding(layout, joint_codecs, is_joint=True))
        self.save = save
        self.is_lossy = not self.codec.is_lossless
        # A backend's own lossy coding would wear out the rows that each turn of a conversation stores again.
        self.takes_compacted = not (self.is_lossy and save)
        self._min_batch = BATCH_BLOCKS if save else self.codec.min_batch
        batch_bytes = SPARE_BATCH_BYTES if spare_cores else BATCH_BYTES
        self.batch_blocks = min(max(self._min_batch, batch_bytes // layout.block_bytes), BATCH_BLOCKS)
        num_that_fit = MAX_READERS * batch_bytes // (self.batch_blocks * layout.block_bytes)
        self.num_readers = max(tier.parallelism, 0 if save else min(spare_cores, MAX_READERS, num_that_fit))
        # Apart, because a full disk can still be read.
        self.reads = Breaker(tier.name, "loading blocks", clock)
        self.writes = Breaker(tier.name, "storing blocks", clock)
        self.cost = LoadCost(clock, self.num_readers)
        self.usage = UsagePoller(tier)
        self.read_traffic, self.write_traffic = Traffic(), Traffic()
        self.counts: dict[Outcome, int] = dict.fromkeys(get_args(Outcome), 0)
        self._lock = threading.Lock()

    @property
    def is_up(self) -> bool:
        return self.reads.is_healthy and self.writes.is_healthy and not self.cost.is_stalled

    @property
    def fetch_blocks(self) -> int:
        return max(self._min_batch, self.cost.batch_size(self.batch_blocks))

    @property
    def blocks_in_flight(self) -> int:
        return self.fetch_blocks * self.num_readers

    def key(self, tenant: bytes, key: bytes) -> Key:
        return self.coding.key(tenant, key)

    def pack(self, key: Key, codec: str, payload: Bytes) -> tuple[bytes, Bytes]:
        return record.pack(key, codec, payload, self.label.id if self.label else None)

    def contains(self, tenant: bytes, pieces: Sequence[Piece]) -> list[bool]:
        found = dict.fromkeys(pieces, False)
        for coding in self.codings:
            if absent := [piece for piece, is_there in found.items() if not is_there]:
                keys = [coding.key(tenant, piece.key, piece.part) for piece in absent]
                found.update(zip(absent, self.tier.contains(keys), strict=True))
        return [found[piece] for piece in pieces]

    def get(self, keys: Sequence[Key], into: Sequence[memoryview]) -> Sequence[memoryview | SavedBlock | None]:
        tier = self.tier
        return tier.get_saved(keys) if self.save and isinstance(tier, MemoryTier) else tier.get(keys, into)

    def count(self, outcome: Outcome, num_blocks: int = 1) -> None:
        with self._lock:
            self.counts[outcome] += num_blocks
