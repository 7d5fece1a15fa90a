"""Stores the pool's blocks in one tier, behind the engine's back."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import TypeVar

import numpy as np

from kvtide.contract.blocks import BlockStore, SavedBlock
from kvtide.kv.codecs.base import Block
from kvtide.kv.keys import KEY_BYTES
from kvtide.kv.offload.transfers.connector import Connector
from kvtide.kv.offload.transfers.workers import Workers
from kvtide.kv.table import Piece
from kvtide.kv.tiers.base import TENANT_BYTES, Bytes, Item, Key, delete_all
from kvtide.support.executor import resolve

MAX_COPY_BYTES = 64 * 2**20  # of blocks that wait outside the pool
RECHECK_SECONDS = 10.0  # a tier may lose a block; a hit this much later looks for it again
_MAX_TOUCHES = 256
_HEALTH_KEY = Key(bytes(TENANT_BYTES), bytes(KEY_BYTES))

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Write:
    tenant: bytes
    piece: Piece
    uses: int
    block: int | None = None  # while the pool has it
    copy: Block | SavedBlock | None = None  # once it has left the pool
    payload: bytes | None = None  # if it comes encoded from another tier


class Writer:
    """A queued block stays in the pool, and holds no reference there: a slow tier never takes room from a request.

    If the pool wants the block back first, it is copied out; beyond MAX_COPY_BYTES, it is dropped.
    """

    def __init__(self, connector: Connector, workers: Workers, memory: BlockStore) -> None:
        self.connector = connector
        self.workers = workers
        self._memory = memory
        self._lock = threading.Lock()
        self._clock = connector.cost.clock
        self._pending: dict[int, Write] = {}  # by pool block, while they need it
        self._offered: dict[int, tuple[bytes, Piece, int]] = {}  # by pool block, for `flush`
        self._seen_at: dict[int, float] = {}  # when the tier last had each pool block
        self._queue: dict[Write, None] = {}
        self._touches: deque[tuple[bytes, Sequence[bytes]]] = deque(maxlen=_MAX_TOUCHES)
        self._num_in_flight = self._num_copies = 0
        self._max_copies = max(1, MAX_COPY_BYTES // connector.layout.block_bytes)
        self._record_bytes = 1  # of the last one packed: a full tier may still take a smaller one
        self._labelled_at = -math.inf
        self._is_busy = self._is_checking = False

    @property
    def num_queued(self) -> int:
        return len(self._queue) + self._num_in_flight

    def blocks_in_transfer(self) -> list[int]:
        """The pool's blocks that wait to be stored. Any thread may ask."""
        with self._lock:
            return list(self._pending)

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Run `function` between two batches. Any thread may ask."""
        future: Future[T] = Future()
        self.workers.submit(partial(resolve, future, function))
        return future

    def drain(self) -> Future[bool]:
        """Ends once all that waits now has had its turn, and says whether the tier took it. Any thread may ask."""
        future: Future[bool] = Future()
        with self._lock:
            waiting, num_dropped = list(self._queue), self.connector.counts["dropped"]

        def is_stored() -> bool:
            return self.connector.writes.is_healthy and self.connector.counts["dropped"] == num_dropped

        def look() -> None:  # between two batches
            with self._lock:
                while waiting and waiting[-1] not in self._queue:
                    waiting.pop()
            if waiting:
                self.workers.submit(look)
            else:
                resolve(future, is_stored)

        self.workers.submit(look)
        return future

    def check_health(self) -> None:
        """Try a failed tier again, since requests may not for a long time. Any thread may ask."""
        breakers = self.connector.reads, self.connector.writes
        with self._lock:
            is_due = all(one.allows_calls for one in breakers) and not all(one.is_healthy for one in breakers)
            if is_due and not self._is_checking:
                self._is_checking = True
                self.workers.submit(self._check_health)

    def offer(self, tenant: bytes, piece: Piece, block: int, uses: int) -> None:
        """Have the tier hold this published block."""
        if block not in self._pending and self._clock() - self._seen_at.get(block, -math.inf) >= RECHECK_SECONDS:
            with self._lock:
                self._offered[block] = tenant, piece, uses
                write = Write(tenant, piece, uses, block=block)
                if self._enqueue(write):
                    self._pending[block] = write

    def flush(self, blocks: Sequence[int]) -> None:
        """Before all else, store those of these that wait, or that a failure may have kept from the tier."""
        self.connector.writes.allow_one_try()
        with self._lock:
            for block in self._offered.keys() - self._pending.keys() - self._seen_at.keys():
                self._pending[block] = write = Write(*self._offered[block], block=block)
                self._queue[write] = None
            writes = (self._pending[block] for block in blocks if block in self._pending)
            self._queue = dict.fromkeys(write for write in writes if write in self._queue) | self._queue
            if self._queue:
                self._start()

    def forward(self, tenant: bytes, piece: Piece, payload: Bytes) -> None:
        with self._lock:
            write = Write(tenant, piece, uses=2)
            if self._num_copies < self._max_copies and self._enqueue(write):
                write.payload = bytes(payload)
                self._num_copies += 1

    def mark_stored(self, block: int) -> None:
        with self._lock:
            self._seen_at[block] = self._clock()

    def touch(self, tenant: bytes, keys: Sequence[bytes]) -> None:
        with self._lock:
            self._touches.append((tenant, keys))
            self._start()

    def let_go(self, block: int) -> None:
        """The pool is about to reuse this block."""
        with self._lock:
            self._offered.pop(block, None)
            self._seen_at.pop(block, None)
            if write := self._pending.pop(block, None):
                write.block = None
                if self._num_copies < self._max_copies:
                    save = self.connector.save
                    write.copy = save(block, write.piece.part) if save else self._read(block, write.piece.part).copy()
                if write.copy is not None:
                    self._num_copies += 1
                else:
                    self._queue.pop(write, None)
                    self.connector.count("dropped")

    def erase(self, tenant: bytes) -> int:
        """Delete a tenant's records, and return their number. Run it by `call`, so that no write overlaps it."""
        with self._lock:
            writes = [write for write in self._queue if write.tenant == tenant]
            for write in writes:
                del self._queue[write]
            self._finish(writes, is_stored=False)
            self._offered = {block: offer for block, offer in self._offered.items() if offer[0] != tenant}
        keys = [entry.key for entry in self.connector.tier.entries() if entry.key.tenant == tenant]
        delete_all(self.connector.tier, keys)
        return len(keys)

    def _enqueue(self, write: Write) -> bool:
        if not self.connector.writes.allows_calls:
            self.connector.count("dropped")
            return False
        self._queue[write] = None
        self._start()
        return True

    def _start(self) -> None:
        if not self._is_busy:
            self._is_busy = True
            self.workers.submit(self._work)

    def _work(self) -> None:
        connector = self.connector
        with self._lock:
            touches = [self._touches.popleft() for _ in range(len(self._touches))]
            batch = list(islice(self._queue, connector.batch_blocks))
            self._num_in_flight = len(batch)
            for write in batch:
                del self._queue[write]
        is_stored = False
        if connector.writes.allows_calls and (batch or (touches and connector.writes.is_healthy)):
            with connector.writes.guard():
                self._write_label()
                for tenant, keys in touches:
                    connector.tier.touch([coding.key(tenant, key) for coding in connector.codings for key in keys])
                self._store(batch)
                is_stored = True
        with self._lock:
            if not is_stored:
                connector.count("dropped", len(batch))
            self._finish(batch, is_stored)
            self._is_busy, self._num_in_flight = False, 0
            if self._queue or self._touches:
                self._start()

    def _check_health(self) -> None:
        connector = self.connector
        with connector.writes.guard():
            connector.tier.put([Item(_HEALTH_KEY, [bytes(self._record_bytes)])])
        with connector.reads.guard():
            connector.tier.get([_HEALTH_KEY])
        if connector.writes.is_healthy:
            with connector.writes.guard():
                connector.tier.delete([_HEALTH_KEY])
        with self._lock:
            self._is_checking = False

    def _write_label(self) -> None:
        """Again and again, since a clear, a restart of Redis or a bucket's lifecycle rule takes the note away."""
        if (label := self.connector.label) and self._clock() - self._labelled_at >= RECHECK_SECONDS:
            label.write(self.connector.tier)
            self._labelled_at = self._clock()

    def _store(self, batch: list[Write]) -> None:
        connector = self.connector
        found = connector.tier.contains([connector.key(one.tenant, one.piece.key) for one in batch]) if batch else []
        absent = [write for write, is_there in zip(batch, found, strict=True) if not is_there]
        if items := self._pack(absent):
            self._record_bytes = items[-1].size
            with connector.write_traffic.call() as sizes:
                connector.count("evicted", connector.tier.put(items))
                sizes += (item.size for item in items)
            connector.count("stored", len(items))

    def _pack(self, writes: list[Write]) -> list[Item]:
        copies = {write: self._copy_out(write, at) for at, write in enumerate(writes)}
        blocks = {write: copy for write, copy in copies.items() if isinstance(copy, np.ndarray)}
        encoded = self.connector.coding.encode(list(blocks.values()), [write.piece for write in blocks])
        connector, payloads, items = self.connector, dict(zip(blocks, encoded, strict=True)), []
        for write, copy in copies.items():
            key, part, depth, parent, _ = write.piece
            parent = parent and connector.key(write.tenant, parent).digest
            item = Item(connector.key(write.tenant, key), (), depth + (part > 0), parent, write.uses)
            if isinstance(copy, SavedBlock):
                items.append(item._replace(saved=copy))
            elif (payload := payloads.get(write, write.payload)) is not None:
                items.append(item._replace(parts=connector.pack(item.key, connector.coding.name(write.piece), payload)))
        return items

    def _copy_out(self, write: Write, at: int) -> Block | SavedBlock | None:
        copy: Block | SavedBlock | None
        with self._lock:
            if write.block is None:
                return write.copy
            if not self.connector.save:
                contents = self._read(write.block, write.piece.part)
                np.copyto(copy := self._staging[at, : contents.size].reshape(contents.shape), contents)
            elif not (copy := self.connector.save(write.block, write.piece.part)):
                self.connector.count("dropped")
            self._leave_pool(write)
            return copy

    def _read(self, block: int, part: int) -> Block:
        """What follows a part in its block is left from an earlier use, perhaps another tenant's."""
        shape = self.connector.layout.shape_of(part)
        return self._memory.read_block(block).reshape(-1)[: math.prod(shape)].reshape(shape)

    def _finish(self, writes: list[Write], is_stored: bool) -> None:
        for write in writes:
            self._num_copies -= write.copy is not None or write.payload is not None
            self._leave_pool(write)
        if not is_stored:  # forget what was thought stored, so that the next hit on a block offers it again
            self._seen_at.clear()

    def _leave_pool(self, write: Write) -> None:
        if write.block is not None:
            del self._pending[write.block]
            self._seen_at[write.block] = self._clock()
            write.block = None

    @cached_property
    def _staging(self) -> Block:
        return np.empty((self.connector.batch_blocks, self.connector.layout.block_bytes // 2), np.float16)
