"""Where the tokens lie that a prompt would not have to compute. Nothing is loaded, touched or counted."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.kv.cache import KVCache
from kvtide.kv.groups.base import Allocation
from kvtide.kv.groups.full import FullGroup
from kvtide.kv.offload.transfers.connector import Connector
from kvtide.kv.resuming.search import Finder
from kvtide.kv.table import BlockTable
from kvtide.kv.tiers.base import TierError

POOL, MISSING = "pool", "missing"
TIER_SECONDS = 5.0

T = TypeVar("T")


class Locator:
    """For one prompt."""

    def __init__(self, cache: KVCache, table: BlockTable) -> None:
        self._cache, self._table = cache, table
        connectors = cache.blocks.tiers.connectors if cache.blocks.tiers else ()
        self.tiers = {f"tier{level}": connector for level, connector in enumerate(connectors)}
        self._usable = {name: one for name, one in self.tiers.items() if not (table.options.exact and one.is_lossy)}
        self.unreachable: list[str] = []
        self.num_rows = 0  # the blocks for which there are rows, whether or not a snapshot lets it skip them

    async def locate(self) -> list[str]:
        """The place of each full block."""
        num_pooled = len(self._cache.blocks.match(self._table, len(self._table.tokens) - 1).blocks)
        places = await (self._find_snapshot if self._cache.snapshots else self._find_rows)(num_pooled)
        return places + [MISSING] * (len(self._table.keys()) - len(places))

    async def _find_rows(self, num_pooled: int) -> list[str]:
        places = [POOL] * num_pooled + [MISSING] * (len(self._table.keys()) - num_pooled)
        for name, connector in self._usable.items():
            if wanted := [self._table.piece(index) for index, place in enumerate(places) if place == MISSING]:
                answers = await self._ask(name, connector, partial(connector.contains, self._table.tenant, wanted))
                for piece, is_there in zip(wanted, answers or (), strict=False):
                    if is_there:
                        places[piece.depth] = name
        return places

    async def _find_snapshot(self, num_pooled: int) -> list[str]:
        """As in the request log, a tier gets the credit for all that lies beyond the pool's furthest snapshot."""
        layout, blocks = self._cache.snapshots, self._cache.blocks
        assert layout
        finder = Finder(layout, blocks, Allocation(FullGroup(blocks), self._table))
        most = (len(self._table.tokens) - 1) // BLOCK_TOKENS
        in_pool = await asyncio.to_thread(finder.in_pool, min(num_pooled, most) if layout.has_table else most)
        self.num_rows = num_pooled = min(num_pooled, most) if layout.has_table else in_pool
        furthest, place = in_pool, POOL
        for name, connector in self._usable.items():
            search = partial(finder.in_tier, connector, in_pool, num_pooled, most)
            if furthest < most and (stored := await self._ask(name, connector, search)):
                self.num_rows = max(self.num_rows, stored.num_rows)
                if stored.boundary > furthest:
                    furthest, place = stored.boundary, name
        return [POOL] * in_pool + [place] * (furthest - in_pool)

    async def _ask(self, name: str, connector: Connector, question: Callable[[], T]) -> T | None:
        if not connector.cost.is_stalled and connector.reads.allows_calls:
            with suppress(TimeoutError, TierError):
                async with asyncio.timeout(TIER_SECONDS):
                    return await asyncio.to_thread(question)
        self.unreachable.append(name)
        return None
