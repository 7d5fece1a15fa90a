"""The scheduler's one door to the KV cache."""

import math
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from kvtide.contract.backend import Backend
from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.kv.blocks import WAIT, BlockManager, Match
from kvtide.kv.groups.base import Allocation, CacheGroup
from kvtide.kv.groups.compacted.group import CompactedGroup
from kvtide.kv.groups.compacted.rows import CompactedRows
from kvtide.kv.groups.full import FullGroup
from kvtide.kv.offload.warming import Warmer
from kvtide.kv.retention import NO_POLICIES, Policies
from kvtide.kv.table import BlockTable, CacheOptions
from kvtide.kv.tiers.base import tenant_id


class KVCache:
    """Gives each sequence an allocation in its group, and does what concerns all groups: they draw on one pool."""

    def __init__(
        self, blocks: BlockManager, backend: Backend, policies: Policies = NO_POLICIES, *, warming: bool = False
    ) -> None:
        self.blocks = blocks
        self.policies = policies
        self.compacted = CompactedGroup(policies, backend, blocks)
        self._full = FullGroup(blocks)
        self._store = backend.blocks
        self._warmer = Warmer(blocks, blocks.tiers) if blocks.tiers and warming else None

    @property
    def num_held(self) -> int:
        """By sequences."""
        return self.blocks.num_blocks - self.blocks.num_free - sum(len(table.blocks) for table in self._warming())

    def limits(self, options: CacheOptions, context: int) -> tuple[int, int]:
        """The longest sequence that a model of this context allows, and that the pool does."""
        schedule, num_blocks = self.policies.schedule(options), self.blocks.num_blocks
        if schedule is None:
            return context, (num_blocks + self.blocks.overflow_blocks) * BLOCK_TOKENS
        if schedule.policy.slides:
            context = self.policies.max_sliding_len
        return context, context if schedule.num_blocks <= num_blocks else num_blocks * BLOCK_TOKENS  # no overflow

    def open(self, table: BlockTable) -> Allocation:
        """For a sequence that joins the queue."""
        if self._warmer:
            self._warmer.give_way()
        if schedule := self.policies.schedule(table.options):
            return CompactedRows(self.compacted, table, schedule, self.policies)
        return Allocation(self._full, table)

    def match(self, allocation: Allocation, limit: int, sibling: Allocation | None) -> Match:
        """Where a queued sequence can start, with at most `limit` tokens. It waits for a sibling's prompt."""
        if (sibling and sibling.num_computed < allocation.prompt_len) or not allocation.group.seek(allocation, limit):
            return WAIT
        return allocation.group.match(allocation, limit, sibling)

    def blocks_missing(self, allocation: Allocation, match: Match, num_running: int) -> int:
        """How many more must be free to admit it. Each runner keeps a spare, or it would be preempted at once."""
        spare = num_running
        if num_running:
            spare += allocation.group.headroom(allocation, match) + self.compacted.reserved_blocks()
            if self.blocks.thrash.is_thrashing:  # it must leave as many blocks cached as it evicts
                spare += blocks_for(len(allocation.table.tokens)) - len(match.blocks)
        return self.blocks.blocks_needed(allocation.table, match) + spare - self.blocks.num_free

    def reserve(self, allocation: Allocation, num_tokens: int) -> bool:
        """The next step computes this many tokens, guessed ones included. False if there is no room for those."""
        table = allocation.table
        self.blocks.claim(table, num_tokens)
        return self.blocks.grow(table, table.num_computed + num_tokens)

    def finish(self, allocation: Allocation) -> None:
        """Learn from a sequence that has run to its end, before it is released."""
        if self._warmer and not allocation.table.num_dropped:
            self._warmer.remember(allocation.table, allocation.prompt_len)

    def begin_round(self) -> Collection[Allocation]:
        """Before blocks are dealt out. Returns the runners that must queue again, having lost what they found."""
        return self.compacted.begin_round()

    def end_round(self) -> None:
        """Once blocks are dealt out: fill those that are copies, and take in what the tiers have delivered."""
        if copies := self.blocks.take_copies():
            self._store.copy_blocks(copies)
        self.blocks.receive()
        self.compacted.receive()

    def use_idle_time(self, has_sequences: bool) -> float:
        """No step is due. Returns the seconds until there is more to do, even if no transfer ends."""
        if has_sequences:
            wake_at = min(self.blocks.tiers.deadline, self.compacted.deadline) if self.blocks.tiers else 0
        else:
            wake_at = self._warmer.step() if self._warmer else math.inf
        return max(0, wake_at - self.blocks.clock())

    def reset(self, tenant: str, *, tiers: bool) -> tuple[int, list[Future[int]]]:
        """Drop a tenant's cached blocks. Return how many left the pool, and how many leave each tier if those too."""
        if self._warmer:
            self._warmer.forget(tenant_id(tenant), for_good=tiers)
        num_dropped = self.blocks.clear(tenant)
        return num_dropped, self.blocks.tiers.erase(tenant_id(tenant)) if tiers and self.blocks.tiers else []

    def close(self) -> None:
        if self._warmer:
            self._warmer.close()
        self.blocks.close()

    def check(self, running: Collection[Allocation], waiting: Collection[Allocation]) -> None:
        """Prove that every block is accounted for, given all sequences."""
        self.blocks.check([*(allocation.table for allocation in running), *self._warming()])
        groups: list[CacheGroup[Any]] = [self._full, self.compacted]
        for group in groups:
            group.check(*([one for one in some if one.group is group] for some in (running, waiting)))

    def _warming(self) -> list[BlockTable]:
        return [self._warmer.table] if self._warmer and self._warmer.table else []
