"""Caches the state of sequences that drop rows, and starts others from it."""

import math
from collections.abc import Collection

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import Floats
from kvtide.kv.blocks import BlockManager, Match
from kvtide.kv.groups.compacted.rows import CompactedRows
from kvtide.kv.groups.compacted.snapshots import Search, Snapshots
from kvtide.kv.keys import inexact
from kvtide.kv.offload.transfers.cost_model import Wait

_MAX_STAGES_SEARCHED = 64  # in the tiers, back from a prompt's last
_MAX_SEEN = 2**16


class Resumer:
    """A snapshot takes a budget's worth of blocks, so few stages get one: a prompt's last, a reply's last, and the last
    that a prompt has in common with an earlier one, where the next is likely to branch off too.
    """

    def __init__(self, blocks: BlockManager, num_heads: int) -> None:
        self.deadline = math.inf  # when a sequence that waits for a tier will stop waiting
        self._blocks = blocks
        self._snapshots = Snapshots(blocks, num_heads)
        self._ahead: dict[bytes, CompactedRows] = {}  # stages that a running sequence is on its way to
        self._seen: dict[bytes, None] = {}  # the stages of recent prompts, oldest first

    def seek(self, rows: CompactedRows, limit: int) -> bool:
        """Give a queued sequence the table of the furthest stage that it can start in, unless it had better wait."""
        snapshot = None
        last = rows.schedule.compactions_before(limit) if self._blocks.prefix_caching else 0
        for stage in range(last, 0, -1):
            names = self._names(rows, stage)
            if snapshot := self._snapshots.in_pool(names, exact=rows.whole.options.exact):
                break
            if other := self._ahead.get(names[0]):
                other.stages_to_cache.add(stage)
                return False
        if self._blocks.tiers:
            reached = snapshot.packing.num_dropped // rows.schedule.interval if snapshot else 0
            search = rows.search = rows.search or self._search(rows, range(last, reached, -1))
            if self._waits(search.patience()):
                return False
            most = last * rows.schedule.interval  # it may have been begun for a longer prefix
            found = [one for one in (snapshot, *search.found()) if one and one.packing.num_dropped <= most]
            snapshot = max(found, key=lambda other: other.packing.num_dropped, default=None)
        if snapshot is not rows.snapshot:
            previous = rows.table
            rows.begin(snapshot)
            self._blocks.release(previous)
        return True

    def admit(self, rows: CompactedRows, match: Match) -> None:
        gates = self._known_gates(rows, match)  # before any of its blocks can be evicted for room
        self._blocks.admit(rows.table, match)
        rows.num_rated = _num_packed(rows) * BLOCK_TOKENS
        for known in gates:
            rows.write_gates(rows.num_rated, known)
            rows.num_rated += BLOCK_TOKENS
        if rows.snapshot:
            rows.load_wait = Wait(self._blocks.clock(), self._seconds_for(rows, rows.stage))
            self.poll(rows)

    def look_ahead(self, rows: CompactedRows) -> None:
        """Choose which of an admitted sequence's stages to cache, and let others wait for them."""
        if not self._blocks.prefix_caching:
            return
        stages = _stages_ahead(rows)
        rows.stages_to_cache.add(rows.schedule.compactions_before(rows.prompt_len - 1))
        if rows.table.is_first_run:
            rows.stages_to_cache.add(next((stage for stage in stages[::-1] if rows.key(stage) in self._seen), 0))
        for stage in stages:
            self._ahead.setdefault(rows.key(stage), rows)
            self._seen[rows.key(stage)] = None
        if len(self._seen) > _MAX_SEEN:
            self._seen = dict.fromkeys(list(self._seen)[-_MAX_SEEN // 2 :])

    def poll(self, rows: CompactedRows) -> bool:
        """Follow the load of a snapshot's blocks. False once it has failed: packed rows cannot be computed."""
        table, tiers = rows.table, self._blocks.tiers
        assert rows.load_wait and rows.snapshot
        if table.num_computed >= rows.schedule.num_packed * BLOCK_TOKENS:
            rows.load_wait = rows.search = None
            self._snapshots.keep(rows.snapshot, table)
            if table.is_first_run and table.num_loaded:
                table.num_loaded[max(table.num_loaded)] += table.num_dropped
            return True
        if tiers and tiers.brings_next_block(table) and self._waits(tiers.patience(rows.load_wait)):
            return True
        assert rows.search
        rows.search.answers.clear()
        self.deadline = -math.inf
        return False

    def enter_stage(self, rows: CompactedRows) -> None:
        """A compaction has just led to a new stage."""
        if self._ahead and self._ahead.get(rows.key(rows.stage)) is rows:
            del self._ahead[rows.key(rows.stage)]
        if rows.stage in rows.stages_to_cache:
            self.publish(rows)

    def publish(self, rows: CompactedRows) -> None:
        table = rows.table
        if table.is_private and self._blocks.prefix_caching and table not in self._blocks.failures:
            snapshot = rows.take_snapshot()
            self._blocks.publish(table, snapshot.block_keys)
            self._snapshots.keep(snapshot, table)
            self.note_gates(rows, 0)

    def note_gates(self, rows: CompactedRows, first_row: int) -> None:
        """Leave the gates of the blocks that it has published since `first_row` for whoever finds those."""
        table = rows.table
        if rows.wants_gates and self._blocks.prefix_caching and not table.is_private:
            for index in range(max(first_row // BLOCK_TOKENS, _num_packed(rows)), table.num_computed // BLOCK_TOKENS):
                if index * BLOCK_TOKENS >= table.reused_until or rows.num_rated >= table.reused_until:
                    self._blocks.keep_gates(table.blocks[index], rows.read_gates(index * BLOCK_TOKENS, BLOCK_TOKENS))

    def leave(self, rows: CompactedRows) -> None:
        """The sequence stops running."""
        if rows.load_wait and rows.table.is_first_run:  # a part of a snapshot is of no use
            rows.table.num_reused, rows.table.num_loaded = 0, {}
        rows.load_wait = None
        for stage in _stages_ahead(rows) if self._ahead else ():
            if self._ahead.get(rows.key(stage)) is rows:
                del self._ahead[rows.key(stage)]

    def check(self, running: Collection[CompactedRows]) -> None:
        promised = {(rows.key(stage), rows) for rows in running for stage in _stages_ahead(rows)}
        assert promised >= self._ahead.items(), "others wait for a stage that nobody will reach"

    def match(self, rows: CompactedRows, limit: int) -> Match:
        table = rows.table
        limit = min(limit - table.num_dropped, rows.schedule.budget - max(1, rows.schedule.num_observers))
        match = self._blocks.match(table, limit)
        if not rows.wants_gates:
            return match
        num_rated = (_num_packed(rows) + len(self._known_gates(rows, match))) * BLOCK_TOKENS
        # A first stage may never end, so rows without gates will do for now.
        if not (rows.stage or rows.passes_boundary) or (match.is_growing and num_rated >= match.num_tokens):
            return match
        return self._blocks.match(table, min(limit, num_rated))

    def _known_gates(self, rows: CompactedRows, match: Match) -> list[Floats]:
        """Of the matched blocks that follow the packed ones, up to the first that has none."""
        known = []
        for block in match.blocks[_num_packed(rows) :] if rows.wants_gates else ():
            if (gates := self._blocks.gates_of(block)) is None:
                break
            known.append(gates)
        return known

    def _names(self, rows: CompactedRows, stage: int) -> list[bytes]:
        tiers, key = self._blocks.tiers, rows.key(stage)
        return [key, inexact(key)] if tiers and tiers.is_lossy and not rows.whole.options.exact else [key]

    def _search(self, rows: CompactedRows, stages: range) -> Search:
        names = [name for stage in stages[:_MAX_STAGES_SEARCHED] for name in self._names(rows, stage)]
        stake = self._seconds_for(rows, stages.start) - self._seconds_for(rows, stages.stop)
        return self._snapshots.search(rows.table, names, rows.schedule, stake)

    def _seconds_for(self, rows: CompactedRows, stage: int) -> float:
        """To compute all before a stage."""
        num_blocks = rows.schedule.num_packed + stage * rows.schedule.interval // BLOCK_TOKENS if stage else 0
        return num_blocks * self._blocks.tiers.compute_per_block.seconds if self._blocks.tiers else 0

    def _waits(self, patience: float) -> bool:
        if patience > 0:
            self.deadline = min(self.deadline, self._blocks.clock() + patience)
        return patience > 0


def _num_packed(rows: CompactedRows) -> int:
    return rows.schedule.num_packed if rows.stage else 0


def _stages_ahead(rows: CompactedRows) -> range:
    return range(rows.stage + 1, rows.schedule.compactions_before(len(rows.tokens) - 1) + 1)
