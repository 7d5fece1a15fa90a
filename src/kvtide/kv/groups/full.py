"""Sequences that keep every row."""

from collections.abc import Collection

from kvtide.contract.layout import blocks_for
from kvtide.contract.step import Floats
from kvtide.kv.blocks import BlockManager, Match
from kvtide.kv.groups.base import Allocation


class FullGroup:
    def __init__(self, blocks: BlockManager) -> None:
        self._blocks = blocks

    def seek(self, allocation: Allocation, limit: int) -> bool:
        return True

    def match(self, allocation: Allocation, limit: int, sibling: Allocation | None) -> Match:
        if sibling:  # its last block serves too, though that is not full
            return Match(sibling.table.blocks[: blocks_for(limit)], limit)
        return self._blocks.match(allocation.table, limit)

    def blocks_needed(self, allocation: Allocation, match: Match) -> int:
        return self._blocks.blocks_needed(allocation.table, match)

    def headroom(self, allocation: Allocation, match: Match) -> int:
        return 0

    def admit(self, allocation: Allocation, match: Match) -> None:
        self._blocks.admit(allocation.table, match)

    def grow(self, allocation: Allocation) -> bool:
        return self._blocks.grow(allocation.table, len(allocation.tokens))

    def computable(self, allocation: Allocation) -> int:
        return self._blocks.computable(allocation.table)

    def reserve(self, allocation: Allocation, num_tokens: int) -> bool:
        return self._blocks.reserve(allocation.table, num_tokens)

    def advance(self, allocation: Allocation, num_computed: int, gates: Floats | None) -> None:
        self._blocks.advance(allocation.table, num_computed)

    def release(self, allocation: Allocation, *, for_good: bool) -> None:
        if for_good:
            self._blocks.withdraw_own(allocation.table)
        self._blocks.release(allocation.table)

    def check(self, running: Collection[Allocation], waiting: Collection[Allocation]) -> None:
        assert all(one.table.tokens is one.tokens for one in (*running, *waiting)), "a table lacks tokens"
