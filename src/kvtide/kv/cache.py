"""The scheduler's one door to the KV cache."""

import math
from bisect import bisect_left
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import Any

from kvtide.contract.backend import Backend
from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.step import Floats
from kvtide.kv.blocks import WAIT, BlockManager, Match
from kvtide.kv.groups.base import Allocation, CacheGroup
from kvtide.kv.groups.compacted.group import CompactedGroup
from kvtide.kv.groups.compacted.rows import CompactedRows
from kvtide.kv.groups.full import FullGroup
from kvtide.kv.groups.tableless import TablelessGroup
from kvtide.kv.offload.warming import Warmer
from kvtide.kv.read_budget import NO_READ_BUDGET, ReadPolicy
from kvtide.kv.resuming.resumer import Resumer
from kvtide.kv.retention import NO_POLICIES, Policies
from kvtide.kv.snapshots.layout import SnapshotLayout
from kvtide.kv.snapshots.places import Place
from kvtide.kv.table import BlockTable, CacheOptions
from kvtide.kv.tiers.base import tenant_id


class KVCache:
    """Keeps each sequence's table, windows and state in step. They all draw on one pool."""

    def __init__(
        self,
        blocks: BlockManager,
        backend: Backend,
        policies: Policies = NO_POLICIES,
        *,
        reads: ReadPolicy = NO_READ_BUDGET,
        warming: bool = False,
        context: int = 2**31,
    ) -> None:
        """A window that is at least as long as `context` frees nothing."""
        self.blocks = blocks
        self.layout = backend.layout
        self.policies = policies
        self._reads = reads
        self.compacted = CompactedGroup(policies, backend, blocks)
        self.snapshots = SnapshotLayout.of(self.layout, context, blocks.num_blocks)
        self.resumer = Resumer(self.snapshots, blocks) if self.snapshots else None
        self._full = (TablelessGroup if self.snapshots and not self.snapshots.has_table else FullGroup)(blocks)
        self._warmer = Warmer(blocks, blocks.tiers, self.snapshots) if blocks.tiers and warming else None
        self._pool_tokens = self._longest_sequence(context)
        if self.snapshots:
            blocks.blocks_beside, blocks.policy.row_weight = self.snapshots.most_blocks, 0

    @property
    def needs_places(self) -> bool:
        """Whether a prefix can be resumed only where a snapshot was taken."""
        return self.snapshots is not None and self.blocks.prefix_caching

    @property
    def num_held(self) -> int:
        """By sequences."""
        return self.blocks.num_blocks - self.blocks.num_free - sum(len(table.blocks) for table in self._warming())

    def held_by(self, allocation: Allocation) -> int:
        """A runner's blocks, shared ones included."""
        return len(allocation.table.blocks) + (len(self.resumer.held_by(allocation)) if self.resumer else 0)

    def limits(self, options: CacheOptions, context: int) -> tuple[int, int]:
        """The longest sequence that a model of this context allows, and that the pool does."""
        if (schedule := self.policies.schedule(options)) is None:
            return context, self._pool_tokens
        if schedule.policy.slides and not self.snapshots:
            context = self.policies.max_sliding_len
        room = self.blocks.num_blocks - self.blocks.blocks_beside(context)  # without the overflow
        return context, context if schedule.num_blocks <= room else self._longest_sequence(context, overflows=False)

    def read_budget(self, options: CacheOptions) -> int:
        """The most rows that the average head reads for a generated token; 0 for all. It refuses what cannot be."""
        return self._reads.budget_of(options, drops_rows=self.policies.schedule(options) is not None)

    def open(self, table: BlockTable, places: Sequence[tuple[int, Place]] = ()) -> Allocation:
        """For a sequence that joins the queue. `places` are those of its prompt that deserve a snapshot."""
        if self._warmer:
            self._warmer.give_way()
        schedule = self.policies.schedule(table.options)
        allocation = Allocation(self._full, table)
        if schedule:
            allocation = CompactedRows(self.compacted, table, schedule, self.policies)
        if self.resumer:
            allocation.trail = self.resumer.open(allocation, places)
        return allocation

    def match(self, allocation: Allocation, limit: int, sibling: Allocation | None) -> Match:
        """Where a queued sequence can start, with at most `limit` tokens. It waits for a sibling's prompt."""
        if sibling and sibling.num_computed < allocation.prompt_len:
            return WAIT
        if self.resumer and allocation.trail:
            return self.resumer.match(allocation, allocation.trail, limit)
        return allocation.group.match(allocation, limit, sibling) if allocation.group.seek(allocation, limit) else WAIT

    def blocks_missing(self, allocation: Allocation, match: Match, num_running: int) -> int:
        """How many more must be free to admit it. Each runner keeps a spare, or it would be preempted at once."""
        needed = allocation.group.blocks_needed(allocation, match)
        if self.resumer and allocation.trail:
            needed += self.resumer.blocks_needed(allocation, allocation.trail)
        if num_running:
            needed += num_running * len(self.layout.groups) + self.layout.state.num_blocks
            needed += self.resumer.reserved_blocks() if self.resumer else 0
            needed += allocation.group.headroom(allocation, match) + self.compacted.reserved_blocks()
            if self.blocks.thrash.is_thrashing:  # it must leave as many blocks cached as it evicts
                needed += blocks_for(len(allocation.table.tokens)) - len(match.blocks)
        return needed - self.blocks.num_free

    def admit(self, allocation: Allocation, match: Match) -> None:
        if self.resumer and allocation.trail:
            self.resumer.admit(allocation, allocation.trail, match)
        else:
            allocation.group.admit(allocation, match)

    def grow(self, allocation: Allocation) -> bool:
        """Make room for its next token. False if the pool lacks it."""
        if allocation.is_resuming:
            return True
        if self.resumer and (trail := allocation.trail):
            table, in_windows = allocation.table, trail.blocks_to_grow()
            count = (
                in_windows + max(0, blocks_for(len(table.tokens)) - len(table.blocks)) * self.resumer.layout.has_table
            )
            if (
                count
                and len(self.resumer.running) > 1
                and count + self.resumer.reserved_blocks() > self.blocks.num_free
            ):
                return False
            if in_windows > self.blocks.num_free:
                return False
            trail.grow()
        return allocation.group.grow(allocation)

    def reserve(self, allocation: Allocation, num_known: int, num_guessed: int = 0) -> int:
        """Prepare a step of these tokens. Returns for how many there is room: all, or only known ones."""
        num_known += allocation.num_ahead
        trail, count = allocation.trail, num_known + num_guessed
        if trail and (room := trail.reserve(count, self._spare)) < count:
            num_known = count = min(num_known, room)
        if not allocation.group.reserve(allocation, count):
            count = min(num_known, len(allocation.tokens) - allocation.num_computed)
        if trail:
            trail.plan(min(num_known, count), self._spare)
        return count - allocation.num_ahead

    def advance(self, allocation: Allocation, num_known: int, num_accepted: int, gates: Floats | None) -> None:
        """Record a step, given the position after its known tokens, and how many of its guesses were right."""
        trail = allocation.trail
        num_computed = num_known if allocation.recomputes_drafts else num_known + num_accepted
        allocation.group.advance(allocation, num_computed, gates)
        if trail:
            trail.advance(num_computed)

    def finish(self, allocation: Allocation) -> None:
        """Learn from a sequence that has run to its end, before it is released."""
        if self._warmer and not allocation.table.num_dropped:
            anchor = allocation.trail.anchor if allocation.trail else None
            self._warmer.remember(allocation.table, allocation.prompt_len, anchor)

    def release(self, allocation: Allocation, *, for_good: bool) -> None:
        """Take back its blocks. Unless it is for good, it can be admitted again."""
        (self.resumer or allocation.group).release(allocation, for_good=for_good)

    def begin_round(self) -> Collection[Allocation]:
        """Before blocks are dealt out. Returns the runners that must queue again, having lost what they found."""
        return [*self.compacted.begin_round(), *(self.resumer.begin_round() if self.resumer else ())]

    def end_round(self) -> None:
        """Once blocks are dealt out: fill those that are copies, and take in what the tiers have delivered."""
        self.compacted.perform_copies()
        self.blocks.receive()
        self.compacted.receive()
        if self.resumer:
            self.resumer.receive()

    def use_idle_time(self, has_sequences: bool) -> float:
        """No step is due. Returns the seconds until there is more to do, even if no transfer ends."""
        if has_sequences:
            own = min(self.compacted.deadline, self.resumer.deadline if self.resumer else math.inf)
            wake_at = min(self.blocks.tiers.deadline, own) if self.blocks.tiers else 0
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
        tables, others = [*(allocation.table for allocation in running), *self._warming()], []
        if self.resumer:
            self.resumer.check(running, waiting)
            others = [block for allocation in running for block in self.resumer.held_by(allocation)]
        self.blocks.check(tables, others)
        groups: list[CacheGroup[Any]] = [self._full, self.compacted]
        for group in groups:
            group.check(*([one for one in some if one.group is group] for some in (running, waiting)))

    def _spare(self) -> int:
        """The blocks that a runner must leave free when it takes some that it could do without."""
        assert self.resumer
        return (len(self.resumer.running) - 1) * len(self.layout.groups) + self.resumer.reserved_blocks()

    def _longest_sequence(self, context: int, *, overflows: bool = True) -> int:
        """That fits the pool alone. Only a table can overflow."""
        snapshots, pool = self.snapshots, self.blocks.num_blocks
        total = pool + self.blocks.overflow_blocks * overflows
        if not snapshots:
            return total * BLOCK_TOKENS
        if not snapshots.has_table:
            return context

        def is_too_long(num_blocks: int) -> bool:
            beside = snapshots.most_blocks(num_blocks * BLOCK_TOKENS)
            return beside >= pool or beside + num_blocks > total

        return bisect_left(range(1, total + 1), True, key=is_too_long) * BLOCK_TOKENS

    def _warming(self) -> list[BlockTable]:
        return [self._warmer.table] if self._warmer and self._warmer.table else []
