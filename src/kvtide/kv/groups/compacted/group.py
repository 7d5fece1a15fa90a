"""Runs the sequences that drop rows: packs each at its boundaries, and swaps it out when it is preempted."""

import logging
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtide.backends.base import Backend
from kvtide.contract.layout import FIRST_ROWS, blocks_for
from kvtide.contract.step import DRAW, EDIT, Floats, PageLists, Step
from kvtide.engine.sequence import Sequence
from kvtide.kv.cache import KVCache, Match
from kvtide.kv.groups.compacted.resume import Resumer
from kvtide.kv.groups.compacted.rows import KeptRows
from kvtide.kv.retention import Policies
from kvtide.support.errors import KVRangeError
from kvtide.telemetry.stats import Stats

logger = logging.getLogger(__name__)


class _Swapped(NamedTuple):
    num_rows: int
    blocks: list[NDArray[np.float16]]


class Compactor:
    """The scheduler calls it for those sequences only. Unlike the cache, it has the backend do what it decides."""

    def __init__(self, policies: Policies, backend: Backend, cache: KVCache, stats: Stats) -> None:
        self.policies = policies
        self.running: dict[Sequence, KeptRows] = {}
        self._backend = backend
        self._cache = cache
        self._stats = stats
        self._resumer = Resumer(cache, policies.layout.num_layers * policies.layout.num_kv_heads)
        self._swapped: dict[Sequence, _Swapped] = {}
        if policies.budget and cache.tiers and all(connector.is_lossy for connector in cache.tiers.connectors):
            logger.warning("no tier will hold compacted state, which needs one with codec=raw")

    @property
    def deadline(self) -> float:
        """When there will be more to do, even if no transfer ends."""
        return self._resumer.deadline

    def begin_round(self) -> list[Sequence]:
        """Return the running sequences that cannot go on from what they found in the cache."""
        self._resumer.deadline = math.inf
        return [sequence for sequence, kept in self.running.items() if self._is_stuck(sequence, kept)]

    def receive(self) -> None:
        """The cache has taken in what the tiers delivered."""
        for sequence, kept in self.running.items():
            if kept.load_wait:
                self._resumer.poll(sequence, kept)

    def match(self, sequence: Sequence, kept: KeptRows, limit: int) -> Match:
        """Find where a queued sequence can start. It may get another table."""
        return Match([], 0) if sequence in self._swapped else self._resumer.match(sequence, kept, limit)

    def spare_blocks(self, newcomer: Sequence, match: Match) -> int:
        """How many blocks must stay free, beyond one for each runner, if `newcomer` is admitted.

        A compacted sequence needs again what it has just freed, and never more than that. One that is sure to compact
        needs blocks of its own for those that it shares.
        """
        spare = 0
        for sequence, kept in self.running.items():
            if kept.passes_boundary:
                spare += kept.plan.num_blocks - sum(map(self._cache.is_own, sequence.table.blocks)) - 1
            elif kept.stage:
                spare += kept.plan.num_blocks - len(sequence.table.blocks) - 1
        if (own := newcomer.kept) and own.passes_boundary:
            spare += own.plan.num_blocks - self._cache.blocks_needed(newcomer.table, match)
        elif own and own.stage:
            spare += own.plan.num_blocks - blocks_for(len(newcomer.table.tokens))
        return spare

    def admit(self, sequence: Sequence, kept: KeptRows) -> None:
        """The cache has given the sequence its blocks."""
        self.running[sequence] = kept
        if swapped := self._swapped.pop(sequence, None):
            self._perform_copies()  # one of the new blocks may still be a copy's source
            for block, contents in zip(sequence.table.blocks, swapped.blocks, strict=False):
                self._backend.write_block(block, contents)
            self._cache.advance(sequence.table, swapped.num_rows)
            self._stats.swapped_in_blocks += len(swapped.blocks)
            self.compact(sequence, kept)  # its blocks are its own, so there is room
        else:
            self._resumer.admit(sequence, kept)
        self._resumer.look_ahead(sequence, kept)

    def advance(self, sequence: Sequence, kept: KeptRows, num_computed: int, gates: Floats | None) -> None:
        """Record a step. `gates` are the step's, from this sequence's first token on."""
        table = sequence.table
        first, stop = table.num_computed, num_computed - table.num_dropped
        if gates is not None and kept.plan.policy.evidence == "gate":
            kept.write_gates(first, gates[: stop - first].reshape(stop - first, -1))
        kept.refill(table)
        self._cache.advance(table, stop)
        self._resumer.note_gates(table, kept, first)

    def compact(self, sequence: Sequence, kept: KeptRows) -> bool:
        """Pack the sequence if it stands at a boundary. False if the pool lacks room for copies of shared blocks."""
        old, plan = sequence.table, kept.plan
        if old.num_computed < plan.budget:
            return True
        if (blocks := self._cache.make_writable(old, plan.num_packed)) is None:
            return False
        self._perform_copies()
        packing, moves = kept.packing.compact(kept.evidence, blocks + old.blocks[plan.num_packed :])
        self._backend.move_rows(*moves)
        kept.is_inexact |= bool(old.lossy_until)
        table = sequence.table = kept.enter(old, packing)
        self._cache.succeed(old, table, blocks)
        if plan.policy.slides and kept.stage % plan.stages_within(self.policies.trained_length) == 0:
            self._move_first_rows(sequence, kept)
        self._resumer.enter_stage(table, kept)
        self._cache.grow(table, len(table.tokens))
        self._stats.compactions += 1
        self._stats.reclaimed["compacted"] += plan.num_blocks - plan.num_packed
        return True

    def swap_out(self, sequence: Sequence, kept: KeptRows) -> None:
        """Save a compacted sequence that is about to lose its blocks. Without room, it must compute its rows again."""
        table = sequence.table
        blocks = table.blocks[: blocks_for(table.num_computed)]
        num_swapped = sum(len(other.blocks) for other in self._swapped.values())
        if kept.stage and not kept.load_wait and num_swapped + len(blocks) <= self.policies.swap_blocks:
            self._perform_copies()
            contents = [self._backend.read_block(block).copy() for block in blocks]
            self._swapped[sequence] = _Swapped(table.num_computed, contents)
            self._stats.swapped_out_blocks += len(blocks)

    def leave(self, sequence: Sequence, kept: KeptRows, *, for_good: bool) -> None:
        """The sequence is about to lose its blocks, if it has any."""
        if self.running.pop(sequence, None):
            if for_good:
                self._resumer.publish(sequence.table, kept)
            self._resumer.leave(sequence.table, kept)
        if for_good:
            self._swapped.pop(sequence, None)

    def restart(self, sequence: Sequence, kept: KeptRows) -> None:
        """Prepare a sequence that has lost its blocks for the queue."""
        if sequence in self._swapped:
            sequence.table.is_private = True
        else:
            sequence.table = kept.begin(sequence.table, None)

    def check(self, running: list[Sequence], waiting: list[Sequence]) -> None:
        assert set(self.running) == {sequence for sequence in running if sequence.kept}, "a runner is not followed"
        assert set(self._swapped) <= set(waiting), "swapped blocks have outlived their sequence"
        for sequence, kept in self.running.items():
            assert len(sequence.table.blocks) <= kept.plan.num_blocks, "a sequence is over its budget"
        self._resumer.check(self.running.values())

    def _is_stuck(self, sequence: Sequence, kept: KeptRows) -> bool:
        table = sequence.table
        if kept.load_wait:
            return not self._resumer.poll(sequence, kept)
        is_due = table.num_computed == kept.plan.budget
        return is_due and kept.plan.policy.evidence == "gate" and kept.num_rated < table.reused_until

    def _perform_copies(self) -> None:
        if copies := self._cache.take_copies():
            self._backend.copy_blocks(copies)

    def _move_first_rows(self, sequence: Sequence, kept: KeptRows) -> None:
        """Put the first rows right before the others: they are about to be further back than any row in training.

        They attend only to each other, so computing them anew there turns their keys, in any format and without drift.
        """
        table, layout = sequence.table, self.policies.layout
        heads = layout.num_layers, layout.num_kv_heads
        pages = kept.packing.locate(kept.packing.grid[:, :1], table.blocks).astype(np.int32).reshape(*heads, 1)
        step = Step(
            tokens=np.array(sequence.tokens[:FIRST_ROWS], np.int32),
            positions=np.arange(FIRST_ROWS, dtype=np.int32) + table.num_dropped,
            slots=np.zeros(FIRST_ROWS, np.int32),
            token_counts=np.array([FIRST_ROWS], np.int32),
            row_counts=np.zeros(1, np.int32),
            block_tables=np.empty(0, np.int32),
            draws=np.empty(0, DRAW),
            edits=np.empty(0, EDIT),
            page_lists=[PageLists(0, pages, np.full(heads, FIRST_ROWS, np.int32))],
        )
        if self._backend.run(step).out_of_range:
            self._cache.failures[table] = KVRangeError()
