"""Which blocks subscribers know of, and the events that keep them up to date."""

from collections.abc import Callable
from dataclasses import dataclass

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.kv.pool import BlockPool
from kvtide.kv.table import BlockTable


@dataclass(slots=True)
class BlockStored:
    keys: list[bytes]  # a run of one chain
    parent: bytes | None
    tokens: list[int]
    salt: str  # only where the chain begins


@dataclass(slots=True)
class BlockRemoved:
    keys: list[bytes]


class AllBlocksCleared:
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared


class EventTracker:
    """A router takes a block for the exact rows of its tokens and its parent's, so no other kind is announced.

    Subscribers may know of fewer blocks than the pool has, but never of more. A block that was passed over, as one
    that warming loaded without its tokens, is announced when a request finds it.
    """

    def __init__(self, pool: BlockPool, publish: Callable[[list[Event]], bool]) -> None:
        """`publish` must not block. It returns False if it dropped events, and sent AllBlocksCleared instead."""
        self._pool = pool
        self._publish = publish
        self._announced: set[bytes] = set()
        self._events: list[Event] = []
        self.clear()  # a subscriber may remember an earlier server at this address

    def store(self, table: BlockTable, indices: range) -> None:
        """The table holds these blocks, which are published."""
        if not table.may_announce or table.num_dropped:
            return
        keys = table.keys()
        for index in range(indices.start, min(indices.stop, table.num_common_blocks)):
            key, parent = keys[index], keys[index - 1] if index else None
            if key in self._announced:
                continue
            is_exact = self._pool.key_of(table.blocks[index]) == key
            if not is_exact or (parent and parent not in self._announced):
                return
            self._announced.add(key)
            last = self._events[-1] if self._events else None
            if not (isinstance(last, BlockStored) and last.keys[-1] == parent):
                self._events.append(last := BlockStored([], parent, [], "" if parent else table.salt))
            last.keys.append(key)
            last.tokens += table.tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS]

    def remove(self, key: bytes) -> None:
        if key not in self._announced:
            return
        self._announced.remove(key)
        last = self._events[-1] if self._events else None
        if not isinstance(last, BlockRemoved):
            self._events.append(last := BlockRemoved([]))
        last.keys.append(key)

    def clear(self) -> None:
        """Take back all that was announced. Some routers ignore AllBlocksCleared, so each block is removed too."""
        for key in list(self._announced):
            self.remove(key)
        self._events.append(AllBlocksCleared())

    def note_reset(self) -> None:
        """A reset leaves the blocks of other tenants and of running sequences, which a router must not forget."""
        if not self._announced:
            self.clear()
        self.flush()

    def flush(self) -> None:
        """Publish what has happened since the last call, as one batch."""
        if self._events:
            events, self._events = self._events, []
            if not self._publish(events):
                self._announced.clear()

    def check(self) -> None:
        assert all(self._pool.find(key) is not None for key in self._announced), "an announced block has left unnoticed"
