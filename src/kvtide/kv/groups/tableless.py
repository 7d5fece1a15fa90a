"""Sequences of a model whose layers all have a window. Their table only counts, and holds no block."""

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import Floats
from kvtide.kv.blocks import Match
from kvtide.kv.groups.base import Allocation
from kvtide.kv.groups.full import FullGroup


class TablelessGroup(FullGroup):
    """It accepts any prefix, and tells the history of reuse what the pool would have, had it kept the rows."""

    def match(self, allocation: Allocation, limit: int, sibling: Allocation | None) -> Match:
        return Match([], limit)

    def blocks_needed(self, allocation: Allocation, match: Match) -> int:
        return 0

    def admit(self, allocation: Allocation, match: Match) -> None:
        self._blocks.count_use(allocation.table, match)
        self._blocks.reuse(allocation.table, match.num_tokens, is_lossy=False)
        if self._blocks.tiers:
            self._blocks.tiers.settle(allocation.table)

    def grow(self, allocation: Allocation) -> bool:
        return True

    def reserve(self, allocation: Allocation, num_tokens: int) -> bool:
        return True

    def advance(self, allocation: Allocation, num_computed: int, gates: Floats | None) -> None:
        allocation.table.num_computed = num_computed

    def release(self, allocation: Allocation, *, for_good: bool) -> None:
        table = allocation.table
        if self._blocks.prefix_caching and (keys := table.keys()[: table.num_computed // BLOCK_TOKENS]):
            self._blocks.policy.history.record_release(keys, range(len(keys)), self._blocks.clock())
        table.restart()
