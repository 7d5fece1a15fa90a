"""The tiers, as the cache sees them. Nothing here waits for one: threads do, and `wake` says when they have news."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice, zip_longest

from kvtide.contract.blocks import BlockStore
from kvtide.contract.layout import BLOCK_TOKENS, CacheLayout, blocks_for
from kvtide.kv.codecs.base import Codec
from kvtide.kv.offload.transfers.connector import Connector
from kvtide.kv.offload.transfers.cost_model import Estimate, Wait, blocks_to_compute
from kvtide.kv.offload.transfers.load import Load
from kvtide.kv.offload.transfers.reader import Reader
from kvtide.kv.offload.transfers.workers import Workers
from kvtide.kv.offload.transfers.writer import Writer
from kvtide.kv.table import BlockTable, Piece
from kvtide.kv.tiers.base import Tier
from kvtide.kv.tiers.labels import Label

PREFETCH_BYTES = 64 * 2**20  # of blocks fetched for requests that have no room in the pool yet
FLUSH_SECONDS = 8.0  # with the server's own drain, within the 30 s that Kubernetes allows
_MAX_PREFETCHES = 16

logger = logging.getLogger(__name__)


class Offloader:
    """Every tier is offered every block, and keeps those that it ranks highest. The first that has one serves it.

    For the engine's thread only, except that any may read `connectors` and `writers`.
    """

    def __init__(
        self,
        tiers: Sequence[Tier],
        layout: CacheLayout,
        memory: BlockStore,
        compute_guess: float,
        *,
        codecs: Sequence[Sequence[Codec]] = (),
        joint_codecs: Sequence[Sequence[Codec]] = (),
        labels: Sequence[Label | None] = (),
        spare_cores: int = 0,
        clock: Callable[[], float] = time.monotonic,
        start_workers: Callable[[str, int], Workers] = Workers,
    ) -> None:
        """`compute_guess` is the seconds that a block takes to compute, until that has been measured.

        `codecs`, `joint_codecs` and `labels` are each tier's, as in Connector. Without `codecs`, none knows the model.
        `spare_cores` are those that steps leave idle, on which blocks can be read, checked and decoded.
        """
        self.layout = layout
        self.wake: Callable[[], None] = lambda: None
        self.compute_per_block = Estimate(compute_guess)
        self.deadline = math.inf  # when a table that waits will stop waiting
        self.connectors = [
            Connector(tier, layout, clock, own, memory.savers.get(level), joint, spare_cores, label)
            for level, (tier, own, joint, label) in enumerate(zip_longest(tiers, codecs, joint_codecs, labels))
        ]
        self.is_lossy = any(connector.is_lossy for connector in self.connectors)
        self.writers = [Writer(connector, start_workers("kvtide-store", 1), memory) for connector in self.connectors]
        self.readers: list[Reader] = []
        for level, connector in reversed(list(enumerate(self.connectors))):
            workers, below = start_workers("kvtide-load", connector.num_readers), next(iter(self.readers), None)
            reader = Reader(connector, workers, memory, lambda: self.wake(), self.writers[:level], below)
            self.readers.insert(0, reader)
        self.prefetched = {"useful": 0, "wasted": 0}  # blocks fetched for queued tables, once their fate is known
        self._memory = memory
        self._clock = clock
        self._prefetch_room = max(1, PREFETCH_BYTES // layout.block_bytes)
        self._loads: dict[BlockTable, Load] = {}
        self._queued: dict[Load, None] = {}  # for tables that wait for room
        self._admitted: dict[BlockTable, int] = {}  # and the number of tokens that each may take

    def prefetch(self, table: BlockTable, indices: range) -> None:
        """Start to look for these blocks of a table that is not admitted yet."""
        load = self._loads.get(table)
        if load is None:
            load = self._loads[table] = Load(table, self._memory, indices.stop, self.prefetched)
            self._queued[load] = None
        if new := list(range(indices.start, load.first)):
            load.first = indices.start
            load.expect(new, self.connectors[0])
            self.readers[0].ask(load, new)

    def admit(self, table: BlockTable, indices: range, limit: int) -> None:
        self.prefetch(table, indices)
        self._admitted[table] = limit

    def start_round(self) -> list[tuple[BlockTable, int]]:
        """Let loads write to the blocks that their tables were given. Return those tables, with their limits."""
        self.deadline = math.inf
        for table in self._admitted:
            if self._leave_queue(self._loads[table]):
                self._loads[table].bind(table.blocks, table.num_computed // BLOCK_TOKENS)
        for load in islice(self._queued, _MAX_PREFETCHES):
            self._prefetch_room += load.allowance
            load.allow(self._prefetch_room - load.allowance)
            self._prefetch_room -= load.allowance
        return list(self._admitted.items())

    def landed(self, table: BlockTable) -> Iterator[tuple[int, Connector]]:
        """The loaded blocks that follow the table's computed tokens without a gap, and where each came from."""
        index = table.num_computed // BLOCK_TOKENS
        while connector := self._loads[table].take(index):
            connector.count("loaded")
            yield index, connector
            index += 1

    def is_loading(self, table: BlockTable) -> bool:
        return table in self._loads and not self._loads[table].is_over

    def blocks_in_transfer(self) -> list[int]:
        """The pool's blocks that are being loaded or wait to be stored. Any thread may ask."""
        loading = [block for load in list(self._loads.values()) for block in load.blocks_in_transfer()]
        return loading + [block for writer in self.writers for block in writer.blocks_in_transfer()]

    def brings_next_block(self, table: BlockTable) -> bool:
        return table in self._loads and self._loads[table].brings(table.num_computed // BLOCK_TOKENS)

    def horizon(self, table: BlockTable) -> int | None:
        """The first block that the next step should leave to the tiers."""
        if (load := self._loads.get(table)) is None:
            return None
        first_landed, expected = load.survey()
        if not expected or (first_landed is not None and first_landed < expected[0][0]):
            return first_landed
        first, source = expected[0]
        connector, per_block = source.connector, self.compute_per_block.seconds
        num_blocks = sum(other == source for _, other in expected)
        count = blocks_to_compute(connector.cost, num_blocks, source.is_confirmed, per_block)
        if count == 0 and first * BLOCK_TOKENS == table.num_computed:
            now = self._clock()
            load.wait = load.wait or Wait(now, len(expected) * per_block)
            if (seconds := load.wait.patience(connector.cost, source.is_confirmed, connector.blocks_in_flight)) > 0:
                self.deadline = min(self.deadline, now + seconds)
            else:
                count = num_blocks
        ends = [index for index, _ in expected[count : count + 1]]
        return min(ends if first_landed is None else [*ends, first_landed], default=None)

    def patience(self, wait: Wait) -> float:
        """For how much longer it pays to wait for blocks that the tiers have, and that cannot be computed."""
        return max(wait.patience(one.cost, True, one.blocks_in_flight) for one in self.connectors)

    def claim(self, table: BlockTable, stop: int) -> None:
        if load := self._loads.get(table):
            load.claim(stop)

    def settle(self, table: BlockTable) -> None:
        """The table has all that it will find. Count a use of that in every tier."""
        self.cancel(table)
        if table.is_first_run and table.reused_until:
            self.touch(table, table.keys()[: blocks_for(table.reused_until)])

    def touch(self, table: BlockTable, keys: Sequence[bytes]) -> None:
        for writer in self.writers if table.options.store else ():
            writer.touch(table.tenant, keys)

    def cancel(self, table: BlockTable) -> None:
        if load := self._loads.pop(table, None):
            load.cancel()
            self._leave_queue(load)
            self._admitted.pop(table, None)

    def store(
        self, table: BlockTable, piece: Piece, block: int, *, is_exact: bool, uses: int, source: Connector | None = None
    ) -> None:
        """Offer a published block. Only a compacted sequence's may have rows that have been through a lossy codec."""
        if piece.depth >= table.num_common_blocks:
            return
        for writer in self.writers:
            connector = writer.connector
            is_welcome = (is_exact or connector.is_lossy) and (connector.takes_compacted or not table.num_dropped)
            if connector is source:
                writer.mark_stored(block)
            elif table.options.store and is_welcome:
                writer.offer(table.tenant, piece, block, uses)

    def let_go(self, block: int) -> None:
        for writer in self.writers:
            writer.let_go(block)

    def drain(self) -> list[Future[bool]]:
        """As `Writer.drain`, for each tier that other servers can read. Any thread may ask."""
        return [writer.drain() for writer in self.writers if writer.connector.tier.is_durable]

    def erase(self, tenant: bytes) -> list[Future[int]]:
        """Delete a tenant's records from each tier, and count them."""
        return [writer.call(partial(writer.erase, tenant)) for writer in self.writers]

    def close(self, blocks: Sequence[int]) -> None:
        """Store those of the pool's `blocks` that a tier may lack, in this order, for at most FLUSH_SECONDS."""
        for table in list(self._loads):
            self.cancel(table)
        for writer in self.writers:
            if writer.connector.tier.is_durable:
                writer.flush(blocks)
        deadline = time.monotonic() + FLUSH_SECONDS
        for reader, writer in zip(self.readers, self.writers, strict=True):
            if not writer.workers.close(deadline - time.monotonic()):
                logger.warning("tier %s: stopping before all blocks are stored", writer.connector.tier.name)
            elif reader.workers.close(1):
                writer.connector.tier.close()

    def _leave_queue(self, load: Load) -> bool:
        if load not in self._queued:
            return False
        del self._queued[load]
        self._prefetch_room += load.allowance
        return True
