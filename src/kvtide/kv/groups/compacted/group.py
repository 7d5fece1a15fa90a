"""Sequences that drop rows: each is packed at its boundaries, and swapped out when it is preempted."""

import logging
import math
from collections import Counter
from collections.abc import Collection

import numpy as np

from kvtide.contract.backend import Backend
from kvtide.contract.layout import FIRST_ROWS, blocks_for
from kvtide.contract.step import DRAW, EDIT, Floats, PageLists, Step
from kvtide.kv.blocks import BlockManager, Match
from kvtide.kv.groups.compacted.resume import Resumer
from kvtide.kv.groups.compacted.rows import CompactedRows
from kvtide.kv.retention import Policies
from kvtide.support.errors import KVRangeError, StepMemoryError

logger = logging.getLogger(__name__)


class CompactedGroup:
    """Unlike the block manager, it has the backend do what it decides."""

    def __init__(self, policies: Policies, backend: Backend, blocks: BlockManager) -> None:
        self.counts: Counter[str] = Counter()  # compactions, and blocks: freed, swapped_out and swapped_in
        self._policies = policies
        self._backend = backend
        self._blocks = blocks
        self._resumer = Resumer(blocks, policies.layout.num_layers * policies.layout.num_kv_heads)
        self._running: dict[CompactedRows, None] = {}
        self._swapped: set[CompactedRows] = set()
        self._stuck: list[CompactedRows] = []
        if policies.budget and blocks.tiers and not any(one.takes_compacted for one in blocks.tiers.connectors):
            logger.warning("no tier will hold compacted state, which a tier on the GPU does only with codec=raw")

    @property
    def deadline(self) -> float:
        """When there will be more to do, even if no transfer ends."""
        return self._resumer.deadline

    def begin_round(self) -> list[CompactedRows]:
        """Return the runners that cannot go on from what they found in the cache."""
        self._resumer.deadline = math.inf
        self._stuck = [*filter(self._is_stuck, self._running)]
        return self._stuck

    def receive(self) -> None:
        """The block manager has taken in what the tiers delivered."""
        for rows in self._running:
            if rows.load_wait:
                self._resumer.poll(rows)

    def perform_copies(self) -> None:
        if copies := self._blocks.take_copies():
            self._backend.blocks.copy_blocks(copies)

    def reserved_blocks(self) -> int:
        """How many must stay free for the runners, beyond one for each.

        A compacted sequence needs again what it has just freed, and never more than that. One that is sure to compact
        needs blocks of its own for those that it shares.
        """
        count = 0
        for rows in self._running:
            if rows.passes_boundary:
                count += rows.schedule.num_blocks - sum(map(self._blocks.is_own, rows.table.blocks)) - 1
            elif rows.stage:
                count += rows.schedule.num_blocks - len(rows.table.blocks) - 1
        return count

    def seek(self, rows: CompactedRows, limit: int) -> bool:
        return bool(rows.swapped) or self._resumer.seek(rows, limit)

    def match(self, rows: CompactedRows, limit: int, sibling: CompactedRows | None) -> Match:
        return Match([], 0) if rows.swapped else self._resumer.match(rows, limit)

    def blocks_needed(self, rows: CompactedRows, match: Match) -> int:
        return self._blocks.blocks_needed(rows.table, match)

    def headroom(self, rows: CompactedRows, match: Match) -> int:
        if rows.passes_boundary:
            return rows.schedule.num_blocks - self._blocks.blocks_needed(rows.table, match)
        return rows.schedule.num_blocks - blocks_for(len(rows.table.tokens)) if rows.stage else 0

    def admit(self, rows: CompactedRows, match: Match) -> None:
        self._running[rows] = None
        if rows.swapped:
            self._blocks.admit(rows.table, match)
            self.perform_copies()  # one of the new blocks may still be a copy's source
            for block, contents in zip(rows.table.blocks, rows.swapped, strict=False):
                self._backend.blocks.write_block(block, contents)
            self._blocks.advance(rows.table, rows.num_swapped_rows)
            self.counts["swapped_in"] += len(rows.swapped)
            self._swapped.remove(rows)
            rows.swapped = []
            self.grow(rows)  # its blocks are its own, so there is room to compact
        else:
            self._resumer.admit(rows, match)
        self._resumer.look_ahead(rows)

    def grow(self, rows: CompactedRows) -> bool:
        is_due = rows.table.num_computed >= rows.schedule.budget
        return (not is_due or self._compact(rows)) and self._blocks.grow(rows.table, len(rows.table.tokens))

    def computable(self, rows: CompactedRows) -> int:
        return 0 if rows.load_wait else self._blocks.computable(rows.table)

    def reserve(self, rows: CompactedRows, num_tokens: int) -> bool:
        return self._blocks.reserve(rows.table, num_tokens)

    def advance(self, rows: CompactedRows, num_computed: int, gates: Floats | None) -> None:
        first, stop = rows.table.num_computed, num_computed - rows.table.num_dropped
        if gates is not None and rows.wants_gates:
            rows.write_gates(first, gates[: stop - first].reshape(stop - first, -1))
        rows.refill()
        self._blocks.advance(rows.table, stop)
        self._resumer.note_gates(rows, first)

    def release(self, rows: CompactedRows, *, for_good: bool) -> None:
        if rows in self._running:
            del self._running[rows]
            if for_good or (rows.trail and not rows.load_wait):
                self._resumer.publish(rows)
            elif rows not in self._stuck:
                self._swap_out(rows)
            self._resumer.leave(rows)
        self._blocks.release(rows.table)
        if for_good:
            self._swapped.discard(rows)
        elif rows.swapped:
            rows.table.is_private = True
        else:
            rows.begin(None)

    def check(self, running: Collection[CompactedRows], waiting: Collection[CompactedRows]) -> None:
        assert set(self._running) == set(running), "a runner is not followed"
        assert self._swapped <= set(waiting), "swapped blocks have outlived their sequence"
        assert all(len(rows.table.blocks) <= rows.schedule.num_blocks for rows in running), "one is over its budget"
        self._resumer.check(running)

    def _compact(self, rows: CompactedRows) -> bool:
        """False if the pool lacks room for copies of shared blocks."""
        old, schedule = rows.table, rows.schedule
        if (blocks := self._blocks.make_writable(old, schedule.num_packed)) is None:
            return False
        self.perform_copies()
        packing, repacking = rows.packing.compact(
            rows.evidence, rows.first_pages(blocks + old.blocks[schedule.num_packed :])
        )
        self._backend.blocks.repack(repacking)
        rows.was_inexact = rows.is_inexact
        self._blocks.succeed(old, rows.enter(packing), blocks)
        # A model with windows or state never passes its trained length.
        may_pass = schedule.policy.slides and not rows.trail
        if may_pass and rows.stage % schedule.stages_within(self._policies.trained_length) == 0:
            self._move_first_rows(rows)
        self._resumer.enter_stage(rows)
        self.counts.update(compactions=1, freed=schedule.num_blocks - schedule.num_packed)
        return True

    def _swap_out(self, rows: CompactedRows) -> None:
        """Save a compacted sequence that is about to lose its blocks. Without room, it must compute its rows again."""
        blocks = rows.table.blocks[: blocks_for(rows.table.num_computed)]
        num_swapped = sum(len(other.swapped) for other in self._swapped)
        is_whole = not (rows.load_wait or rows.trail)  # windows and state resume from a snapshot
        if rows.stage and is_whole and num_swapped + len(blocks) <= self._policies.swap_blocks:
            self.perform_copies()
            rows.swapped = [self._backend.blocks.read_block(block).copy() for block in blocks]
            rows.num_swapped_rows = rows.table.num_computed
            rows.was_inexact = rows.is_inexact  # its table is about to forget that
            self._swapped.add(rows)
            self.counts["swapped_out"] += len(blocks)

    def _is_stuck(self, rows: CompactedRows) -> bool:
        if rows.load_wait:
            return not self._resumer.poll(rows)
        is_due = rows.table.num_computed == rows.schedule.budget
        return is_due and rows.wants_gates and rows.num_rated < rows.table.reused_until

    def _move_first_rows(self, rows: CompactedRows) -> None:
        """Put the first rows right before the others: they are about to be further back than any row in training.

        They attend only to each other, so computing them anew there turns their keys, in any format and without drift.
        """
        table, layout = rows.table, self._policies.layout
        heads = layout.num_layers, layout.num_kv_heads
        pages = (
            rows.packing.locate(rows.packing.grid[:, :1], rows.first_pages(table.blocks))
            .astype(np.int32)
            .reshape(*heads, 1)
        )
        step = Step(
            tokens=np.array(rows.tokens[:FIRST_ROWS], np.int32),
            positions=np.arange(FIRST_ROWS, dtype=np.int32) + table.num_dropped,
            slots=np.zeros(FIRST_ROWS, np.int32),
            token_counts=np.array([FIRST_ROWS], np.int32),
            row_counts=np.zeros(1, np.int32),
            block_tables=np.empty(0, np.int32),
            draws=np.empty(0, DRAW),
            edits=np.empty(0, EDIT),
            page_lists=[PageLists(0, pages, np.full(heads, FIRST_ROWS, np.int32))],
        )
        try:
            if self._backend.submit(step).result().out_of_range:
                self._blocks.failures[table] = KVRangeError()
        except StepMemoryError as error:
            self._blocks.failures[table] = error
