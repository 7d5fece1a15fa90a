"""Lets a sequence outgrow the pool: its older blocks live in a second, slower region, and are read from there.

    blocks  |-- the pool: 0 .. num_blocks --|-- reserved overflow --|-- not reserved yet --|

Only a table that is longer than the whole pool is given overflow blocks. Once published they are like any other: a
prefix match may hand them to any table, and they stay cached until the overflow needs their room.
"""

import heapq
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.sketches import LATEST_PAGES
from kvtide.kv.blocks import BlockManager, Match
from kvtide.kv.eviction.policy import EvictionPolicy
from kvtide.kv.pool import BlockPool
from kvtide.kv.table import BlockTable
from kvtide.support.errors import DiskFullError

MAX_SPILLS = 4  # blocks that one table moves out of the pool before a step

Resize = Callable[[int], None]  # makes the overflow this many blocks long, or raises OSError


class TwoRegionPool(BlockPool):
    """The inherited counts and `allocate` concern the pool alone. Cached overflow blocks leave oldest first."""

    def __init__(
        self, num_blocks: int, policy: EvictionPolicy, on_evict: Callable[[int, bytes], None], cap: int, resize: Resize
    ) -> None:
        super().__init__(num_blocks + cap, policy, on_evict)
        self.num_blocks = num_blocks
        del self._empty[:cap]
        self.cap = cap
        self.num_reserved = 0
        self._resize = resize
        self._vacant: list[int] = []  # a heap: the lowest go first, so that the region can shrink
        self._idle: dict[int, None] = {}  # cached, in the order in which they leave

    @property
    def room(self) -> int:
        return len(self._vacant) + len(self._idle)

    def spare(self, least: int, tenant: bytes) -> list[int]:
        """The pool's empty blocks, of which evictions make at least this many if they can."""
        for _ in range(min(least, self.num_free) - self.num_empty):
            self.evict_one(tenant)
        return sorted(self._empty)

    def reserve(self, count: int) -> int:
        """Have this many overflow blocks vacant, if the cap and the disk allow it. Return the room."""
        with suppress(OSError):
            self.extend_to(self.num_reserved + count - len(self._vacant))
        return self.room

    def extend_to(self, size: int) -> None:
        if (size := min(size, self.cap)) > self.num_reserved:
            self._resize(size)
            self._vacant += range(self.num_blocks + self.num_reserved, self.num_blocks + size)
            self.num_reserved = size

    def trim(self) -> None:
        """Give back the space after the last block that is held or cached."""
        self._vacant.sort()
        size = self.num_reserved
        while self._vacant and self._vacant[-1] == self.num_blocks + size - 1:
            self._vacant.pop()
            size -= 1
        if size < self.num_reserved:
            self.num_reserved = size
            with suppress(OSError):
                self._resize(size)

    def allocate_overflow(self, count: int, tenant: bytes) -> list[int]:
        self._drop(islice(self._idle, max(0, count - len(self._vacant))))
        blocks = [heapq.heappop(self._vacant) for _ in range(count)]
        for block in blocks:
            self.references[block], self._tenants[block] = 1, tenant
        return blocks

    def spill(self, block: int) -> int:
        """Exchange a pool block that has one holder for an overflow block, which takes over its key."""
        [target] = self.allocate_overflow(1, self._tenants[block])
        if key := self._keys[block]:
            self._keys[block], self._keys[target], self._by_key[key] = None, key, target
        self.release([block], self._tenants[block])
        return target

    def ref(self, block: int) -> None:
        if block < self.num_blocks:
            super().ref(block)
        else:
            self._idle.pop(block, None)
            self.references[block] += 1

    def release(self, blocks: Sequence[int], tenant: bytes) -> None:
        outside = [block for block in blocks if block >= self.num_blocks]
        for block in outside:  # the policy must see the whole chain, and take these for blocks that others still hold
            self.references[block] += 1
        super().release(blocks, tenant)
        for block in reversed(outside):  # tail first: a block is useless without its prefix
            self.references[block] -= 1
            if self.references[block]:
                continue
            if self._keys[block]:
                self._idle[block] = None
            else:
                heapq.heappush(self._vacant, block)

    def clear(self, tenant: bytes) -> int:
        return super().clear(tenant) + self._drop(block for block in self._idle if self._tenants[block] == tenant)

    def clear_overflow(self) -> None:
        self._drop(self._idle)

    def check(self, references: Counter[int]) -> None:
        cached, empty = [*self._cached, *self._idle], [*self._empty, *self._vacant]
        assert references == Counter(dict(enumerate(self.references))), "a count is wrong"
        existing = range(self.num_blocks + self.num_reserved)
        assert sorted([*references, *cached, *empty]) == list(existing), "a block is lost, or was never reserved"
        assert self._by_key == {key: block for block, key in enumerate(self._keys) if key}, "the index is stale"
        assert all(map(self.key_of, cached)), "a cached block has no key"
        assert not any(map(self.key_of, empty)), "an empty block has a key"
        assert all(block < self.num_blocks for block in (*self._empty, *self._cached)), "the regions are mixed up"

    def _drop(self, cached: Iterable[int]) -> int:
        blocks = list(cached)
        for block in blocks:
            del self._idle[block]
            heapq.heappush(self._vacant, self._forget(block))
        return len(blocks)


class OverflowManager(BlockManager):
    """Long tables together keep their newest blocks in half of the pool, which leaves the rest to short ones.

    One that skips pages keeps them only until they are sketched. The rest of its share is left empty, and the backend
    caches its most wanted pages there, and in any other empty block until that is allocated.
    """

    pool: TwoRegionPool

    def __init__(
        self,
        num_blocks: int,
        overflow_blocks: int,
        resize: Resize | None = None,
        *,
        caches_pages: bool = False,
        **options: Any,
    ) -> None:
        """`resize` may be left out where the whole overflow exists from the start.

        `caches_pages` is whether the backend has a use for spare blocks.
        """
        super().__init__(num_blocks, **options)
        self.overflow_blocks = overflow_blocks
        self.pool = TwoRegionPool(num_blocks, self.policy, self._on_evict, overflow_blocks, resize or (lambda _: None))
        self._caches_pages = caches_pages
        self._long: dict[BlockTable, None] = {}
        self._may_spill = self._may_trim = False

    @property
    def references(self) -> memoryview:
        return super().references[: self.num_blocks]

    @property
    def overflow_held(self) -> int:
        return self.pool.num_reserved - self.pool.room

    def blocks_needed(self, table: BlockTable, match: Match) -> int:
        """Of the pool. A long table's share of the overflow is reserved here, and a full disk shows here."""
        total, pool = blocks_for(len(table.tokens)), self.pool
        if not self._is_long(len(table.tokens)):
            return super().blocks_needed(table, match)
        shared = match.blocks[: match.num_tokens // BLOCK_TOKENS]
        unheld = Counter(block >= self.num_blocks for block in shared if not pool.is_held(block))
        pool.reserve(total - len(shared))
        try:
            pool.extend_to(
                total - self._room_for(len(table.tokens))
            )  # the least that it needs, with the pool to itself
        except OSError as error:
            self.failures[table] = DiskFullError(
                f"{len(table.tokens):,} tokens outgrow the pool, and the overflow file cannot grow ({error.strerror}); "
                "free space on the disk of --kv-overflow, or shorten the context"
            )
            return sys.maxsize
        return unheld[False] + max(0, total - len(shared) - (pool.room - unheld[True]))

    def grow(self, table: BlockTable, num_tokens: int) -> bool:
        if (count := blocks_for(num_tokens) - len(table.blocks)) <= 0 or not self._is_long(num_tokens):
            return super().grow(table, num_tokens)
        if count > self.num_free and count > self.num_free + self.pool.reserve(count):
            return False
        self._extend(table, num_tokens)
        return True

    def take_copies(self) -> list[tuple[int, int]]:
        if self._may_spill:
            self._may_spill = any([self._spill(table) for table in self._long])  # noqa: C419 (each gets its turn)
        if self._may_trim and not self._copies:  # a copy's source needs no reference, and so may be vacant
            self._may_trim = False
            self.pool.trim()
        return super().take_copies()

    def spare_blocks(self) -> Sequence[int]:
        if not (tables := [table for table in self._long if self._lends(table)]):
            return ()
        # What a table shares with others cannot leave the pool, and takes up its share.
        unused = (self._share(table) - sum(block < self.num_blocks for block in table.blocks) for table in tables)
        return self.pool.spare(sum(unused), tables[0].tenant)

    def release(self, table: BlockTable) -> None:
        super().release(table)
        self._may_trim |= table in self._long or self._is_long(len(table.tokens))
        self._long.pop(table, None)

    def clear(self, tenant: str) -> int:
        self._may_trim = True
        return super().clear(tenant)

    def close(self) -> None:
        super().close()
        self.pool.clear_overflow()
        self.pool.trim()

    def _is_long(self, num_tokens: int) -> bool:
        return blocks_for(num_tokens) > self._room_for(num_tokens)

    def _room_for(self, num_tokens: int) -> int:
        """In the pool, for a table that has it to itself."""
        return self.num_blocks - self.blocks_beside(num_tokens)

    def _share(self, table: BlockTable) -> int:
        """Of the pool, for a long table."""
        return max(1, self._room_for(len(table.tokens)) // (2 * len(self._long)))

    def _lends(self, table: BlockTable) -> bool:
        return self._caches_pages and len(table.tokens) >= table.skips_from

    def _newest(self, table: BlockTable, room: int) -> int:
        """How many of its blocks a long table keeps in this much room."""
        return min(room, LATEST_PAGES + 1) if self._lends(table) else room

    def _extend(self, table: BlockTable, num_tokens: int) -> None:
        if self._is_long(num_tokens) and (count := blocks_for(num_tokens) - len(table.blocks)) > 0:
            self._long[table], self._may_spill = None, True
            room = max(0, self.num_free - self.blocks_beside(num_tokens)) // 2
            if (older := count - self._newest(table, room)) > 0:
                table.blocks += self.pool.allocate_overflow(min(older, self.pool.reserve(older)), table.tenant)
        super()._extend(table, num_tokens)

    def _spill(self, table: BlockTable) -> bool:
        """Move some of the table's oldest blocks out of the pool. Return whether more could follow."""
        in_pool = [index for index, block in enumerate(table.blocks) if block < self.num_blocks]
        excess = in_pool[: -self._newest(table, self._share(table))]
        # Other tables and the tiers' writers know a block by its number, so what they use stays where it is.
        busy = set(self.tiers.blocks_in_transfer()) if self.tiers and excess else set()
        movable = [
            index
            for index in excess
            if index < table.num_computed // BLOCK_TOKENS
            and self.pool.references[table.blocks[index]] == 1
            and table.blocks[index] not in busy
        ]
        count = min(len(movable), MAX_SPILLS)
        count = min(count, self.pool.reserve(count))
        for index in movable[:count]:
            source = table.blocks[index]
            table.blocks[index] = self.pool.spill(source)
            self._copies.append((source, table.blocks[index]))
            self._unproven.discard(source)
            if self.tiers:
                self.tiers.let_go(source)
        return count == MAX_SPILLS
