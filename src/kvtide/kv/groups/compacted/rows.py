"""One sequence's state under a retention policy."""

from typing import Self

import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.pages import Halves
from kvtide.contract.step import Floats, Ints, Longs, PageLists
from kvtide.kv.groups.base import Allocation, CacheGroup
from kvtide.kv.groups.compacted.snapshots import Search, Snapshot
from kvtide.kv.keys import block_key, derived_key, inexact, is_inexact
from kvtide.kv.offload.transfers.cost_model import Wait
from kvtide.kv.retention import Policies
from kvtide.kv.retention import packing as packing_format
from kvtide.kv.retention.base import Schedule
from kvtide.kv.retention.packing import Packing
from kvtide.kv.table import BlockTable


class CompactedRows(Allocation):
    """The sequence runs in stages, from one boundary to the next, and each stage has a table of its own.

    To the cache, that is the table of a short sequence: stand-ins for the packed rows, then the stage's own tokens.

    tokens  |-------- before the boundary --------|-- this stage --|-- later --|
    table              num_dropped |--- packed ---|-- this stage --| budget
    """

    is_dense = False

    def __init__(self, group: "CacheGroup[Self]", table: BlockTable, schedule: Schedule, policies: Policies) -> None:
        """`table` is the one that the sequence would have without a policy."""
        super().__init__(group, table)
        self.schedule = schedule
        self.wants_gates = schedule.policy.evidence == "gate"
        self.reach = schedule.budget if schedule.policy.slides else None
        self.swapped: list[Halves] = []  # while it is preempted: its blocks' contents,
        self.num_swapped_rows = 0  # and their rows
        self.stages_to_cache: set[int] = set()
        self.was_inexact = False  # in an earlier stage
        self.snapshot: Snapshot | None = None  # of this stage, if it is cached
        self.search: Search | None = None
        self.load_wait: Wait | None = None  # while the packed blocks come from a tier
        self.num_rated = 0  # of the rows that it found in the cache, those whose gates it knows
        self._block_pages = (policies.block or policies.layout).num_layers * policies.layout.num_kv_heads
        self._heads = policies.layout.num_layers, policies.layout.num_kv_heads
        namespace = f"{packing_format.VERSION} {schedule.policy.identity} {schedule.budget} {policies.trained_length}"
        self._keys = [derived_key(table.root, namespace.encode())]
        self._dense = self.packing = Packing.dense(schedule, self._heads[0] * self._heads[1])
        self._evidence: Floats | None = None
        self._located: tuple[list[int], Ints] | None = None  # the table's blocks, and the page lists for those
        self.begin(None)

    @property
    def stage(self) -> int:
        return self.packing.num_dropped // self.schedule.interval

    @property
    def mean_rows(self) -> float:
        return self.table.num_computed + float(self.packing.surplus.mean())

    @property
    def has_whole_prompt(self) -> bool:
        return self.prompt_len <= self.schedule.budget

    @property
    def max_draft(self) -> int:
        """A guess may neither cross a boundary nor be observed."""
        return self.schedule.budget - self.schedule.num_observers - len(self.table.tokens)

    @property
    def is_at_boundary(self) -> bool:
        return self.table.num_computed + self.num_ahead >= self.schedule.budget

    @property
    def passes_boundary(self) -> bool:
        """Whether it knows tokens beyond this stage."""
        return len(self.tokens) > self.packing.num_dropped + self.schedule.budget

    @property
    def evidence(self) -> Floats:
        """[heads, rows]. A queued sequence has none yet."""
        if self._evidence is None:
            self._evidence = self.packing.new_evidence()
        return self._evidence

    @property
    def is_inexact(self) -> bool:
        return self.was_inexact or super().is_inexact

    def key_at(self, index: int) -> bytes:
        key = super().key_at(index)
        return key if index < self.schedule.num_blocks else derived_key(key, self._keys[0])

    def last_row_key(self, boundary: int) -> bytes | None:
        table, count = self.table, boundary - self.table.num_dropped // BLOCK_TOKENS
        is_here = self.schedule.num_packed * bool(self.stage) <= count <= len(table.tokens) // BLOCK_TOKENS
        return table.key_at(count - 1) if is_here and not table.is_private else None

    @property
    def last_whole(self) -> int:
        return self.schedule.num_blocks - 1

    def keep_rows(self, boundary: int) -> None:
        self.stages_to_cache.add(self.schedule.compactions_before(boundary * BLOCK_TOKENS))

    def first_pages(self, blocks: list[int]) -> Longs:
        return np.array(blocks, np.int64) * self._block_pages

    def key(self, stage: int) -> bytes:
        """Names the policy, and the tokens before a stage."""
        keys, schedule = self._keys, self.schedule
        while len(keys) <= stage:
            end = schedule.budget + (len(keys) - 1) * schedule.interval
            keys.append(block_key(keys[-1], self.tokens[end - schedule.interval if len(keys) > 1 else 0 : end]))
        return keys[stage]

    def take_snapshot(self) -> Snapshot:
        key = self.key(self.stage)
        self.snapshot = Snapshot.of(inexact(key) if self.was_inexact else key, self.packing)
        return self.snapshot

    def begin(self, snapshot: Snapshot | None) -> None:
        """Start from a snapshot, or else from the first token, with a table that has no blocks yet."""
        self.was_inexact = bool(snapshot and is_inexact(snapshot.key))
        is_first_run = self.table.is_first_run
        table = self.enter(snapshot.packing if snapshot else self._dense)
        table.is_first_run, self.snapshot = is_first_run, snapshot
        if table.is_first_run:
            table.num_reused, table.num_loaded = table.num_dropped, {}
        if snapshot:
            table.name_packed_blocks(snapshot.block_keys)

    def enter(self, packing: Packing) -> BlockTable:
        """Take the table of another stage."""
        self.packing, self.snapshot, self._evidence, self._located = packing, None, None, None
        whole, previous, is_packed = self.whole, self.table, packing.num_dropped > 0
        self.table = BlockTable(
            [0] * (self.schedule.num_packed * BLOCK_TOKENS * is_packed),
            whole.root,
            whole.tenant,
            whole.options,
            salt=whole.salt,
            may_announce=whole.may_announce,
            is_warming=previous.is_warming,
            is_first_run=False,
            is_private=is_packed,
            num_dropped=packing.num_dropped,
            num_reused=previous.num_reused,
            num_loaded=previous.num_loaded,
        )
        self.refill()
        return self.table

    def refill(self) -> None:
        """Let the table know the stage's newest tokens."""
        table = self.table
        table.tokens += self.tokens[table.num_dropped + len(table.tokens) : table.num_dropped + self.schedule.budget]

    def page_lists(self, index: int, rows: range) -> PageLists | None:
        schedule, packing, blocks = self.schedule, self.packing, self.table.blocks
        num_observers = min(len(rows), max(0, rows.stop - schedule.budget + schedule.num_observers))
        if packing.is_dense and not num_observers:
            return None
        if self._located is None or self._located[0] != blocks:
            pages = packing.locate(packing.grid, self.first_pages(blocks)).astype(np.int32)
            self._located = blocks.copy(), pages.reshape(*self._heads, -1)
        attention = self.evidence.reshape(*self._heads, -1) if num_observers else None
        row_counts = (packing.surplus + rows.stop).reshape(self._heads)
        return PageLists(index, self._located[1], row_counts, num_observers, attention)

    def write_gates(self, first_row: int, gates: Floats) -> None:
        """`gates` is [rows, heads], for rows that every head has: those after the packed ones."""
        self.evidence.put(self._cells(first_row, len(gates)), gates)

    def read_gates(self, first_row: int, count: int) -> Floats:
        return self.evidence.take(self._cells(first_row, count))

    def _cells(self, first_row: int, count: int) -> Longs:
        return np.arange(first_row, first_row + count)[:, None] + self.packing.origins
