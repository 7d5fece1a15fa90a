"""Caches the state of sequences that drop rows, and starts others from it."""

import math
from collections.abc import Collection

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import Floats
from kvtide.engine.sequence import Sequence
from kvtide.kv.cache import KVCache, Match
from kvtide.kv.groups.compacted.rows import KeptRows
from kvtide.kv.groups.compacted.snapshots import Search, Snapshots
from kvtide.kv.keys import inexact
from kvtide.kv.offload.transfers.cost_model import Wait
from kvtide.kv.table import BlockTable

WAIT = Match([], 0, is_growing=True)

_MAX_STAGES_SEARCHED = 64  # in the tiers, back from a prompt's last
_MAX_SEEN = 2**16


class Resumer:
    """A snapshot takes a budget's worth of blocks, so few stages get one: a prompt's last, a reply's last, and the last
    that a prompt has in common with an earlier one, where the next is likely to branch off too.
    """

    def __init__(self, cache: KVCache, num_heads: int) -> None:
        self.deadline = math.inf  # when a sequence that waits for a tier will stop waiting
        self._cache = cache
        self._snapshots = Snapshots(cache, num_heads)
        self._ahead: dict[bytes, KeptRows] = {}  # stages that a running sequence is on its way to
        self._seen: dict[bytes, None] = {}  # the stages of recent prompts, oldest first

    def match(self, sequence: Sequence, kept: KeptRows, limit: int) -> Match:
        """Give a queued sequence the table of the furthest stage that it can start in, with at most `limit` tokens."""
        snapshot = None
        last = kept.plan.compactions_before(limit) if self._cache.prefix_caching else 0
        for stage in range(last, 0, -1):
            names = self._names(sequence, kept, stage)
            if snapshot := next(filter(None, map(self._snapshots.in_pool, names)), None):
                break
            if other := self._ahead.get(names[0]):
                other.stages_to_cache.add(stage)
                return WAIT
        if self._cache.tiers:
            reached = snapshot.packing.num_dropped // kept.plan.interval if snapshot else 0
            search = kept.search = kept.search or self._search(sequence, kept, range(last, reached, -1))
            if self._waits(search.patience()):
                return WAIT
            found = [*filter(None, [snapshot]), *search.found()]
            snapshot = max(found, key=lambda other: other.packing.num_dropped, default=None)
        if snapshot is not kept.snapshot:
            previous, sequence.table = sequence.table, kept.begin(sequence.table, snapshot)
            self._cache.release(previous)
        return self._match_stage(sequence.table, kept, limit - sequence.table.num_dropped)

    def admit(self, sequence: Sequence, kept: KeptRows) -> None:
        """The cache has admitted the table of the last `match`."""
        kept.num_rated = _num_packed(kept) * BLOCK_TOKENS
        while kept.found_gates:
            kept.write_gates(kept.num_rated, kept.found_gates.pop(0))
            kept.num_rated += BLOCK_TOKENS
        if kept.snapshot:
            kept.load_wait = Wait(self._cache.clock(), self._seconds_for(kept, kept.stage))
            self.poll(sequence, kept)

    def look_ahead(self, sequence: Sequence, kept: KeptRows) -> None:
        """Choose which of an admitted sequence's stages to cache, and let others wait for them."""
        if not self._cache.prefix_caching:
            return
        stages = _stages_ahead(kept)
        kept.stages_to_cache.add(kept.plan.compactions_before(sequence.prompt_len - 1))
        if sequence.table.is_first_run:
            kept.stages_to_cache.add(next((stage for stage in stages[::-1] if kept.key(stage) in self._seen), 0))
        for stage in stages:
            self._ahead.setdefault(kept.key(stage), kept)
            self._seen[kept.key(stage)] = None
        if len(self._seen) > _MAX_SEEN:
            self._seen = dict.fromkeys(list(self._seen)[-_MAX_SEEN // 2 :])

    def poll(self, sequence: Sequence, kept: KeptRows) -> bool:
        """Follow the load of a snapshot's blocks. False once it has failed: packed rows cannot be computed."""
        table, tiers = sequence.table, self._cache.tiers
        assert kept.load_wait and kept.snapshot
        if table.num_computed >= kept.plan.num_packed * BLOCK_TOKENS:
            kept.load_wait = kept.search = None
            self._snapshots.keep(kept.snapshot, table)
            if table.is_first_run and table.num_loaded:
                table.num_loaded[max(table.num_loaded)] += table.num_dropped
            return True
        if tiers and tiers.brings_next_block(table) and self._waits(self._snapshots.patience(kept.load_wait)):
            return True
        assert kept.search
        kept.search.answers.clear()
        self.deadline = -math.inf
        return False

    def enter_stage(self, table: BlockTable, kept: KeptRows) -> None:
        """A compaction has just led to this table."""
        if self._ahead and self._ahead.get(kept.key(kept.stage)) is kept:
            del self._ahead[kept.key(kept.stage)]
        if kept.stage in kept.stages_to_cache:
            self.publish(table, kept)

    def publish(self, table: BlockTable, kept: KeptRows) -> None:
        if table.is_private and self._cache.prefix_caching and table not in self._cache.failures:
            snapshot = kept.take_snapshot()
            self._cache.publish(table, snapshot.block_keys)
            self._snapshots.keep(snapshot, table)
            self.note_gates(table, kept, 0)

    def note_gates(self, table: BlockTable, kept: KeptRows, first_row: int) -> None:
        """Leave the gates of the blocks that it has published since `first_row` for whoever finds those."""
        if kept.plan.policy.evidence == "gate" and self._cache.prefix_caching and not table.is_private:
            for index in range(max(first_row // BLOCK_TOKENS, _num_packed(kept)), table.num_computed // BLOCK_TOKENS):
                if index * BLOCK_TOKENS >= table.reused_until or kept.num_rated >= table.reused_until:
                    self._cache.keep_gates(table.blocks[index], kept.read_gates(index * BLOCK_TOKENS, BLOCK_TOKENS))

    def leave(self, table: BlockTable, kept: KeptRows) -> None:
        """The sequence stops running."""
        if kept.load_wait and table.is_first_run:  # a part of a snapshot is of no use
            table.num_reused, table.num_loaded = 0, {}
        kept.load_wait = None
        for stage in _stages_ahead(kept) if self._ahead else ():
            if self._ahead.get(kept.key(stage)) is kept:
                del self._ahead[kept.key(stage)]

    def check(self, running: Collection[KeptRows]) -> None:
        promised = {(kept.key(stage), kept) for kept in running for stage in _stages_ahead(kept)}
        assert promised >= self._ahead.items(), "others wait for a stage that nobody will reach"

    def _match_stage(self, table: BlockTable, kept: KeptRows, limit: int) -> Match:
        limit = min(limit, kept.plan.budget - max(1, kept.plan.num_observers))
        match = self._cache.match(table, limit)
        if kept.plan.policy.evidence != "gate":
            return match
        kept.found_gates = self._known_gates(kept, match)
        num_rated = (_num_packed(kept) + len(kept.found_gates)) * BLOCK_TOKENS
        # A first stage may never end, so rows without gates will do for now.
        if not (kept.stage or kept.passes_boundary) or (match.is_growing and num_rated >= match.num_tokens):
            return match
        return self._cache.match(table, min(limit, num_rated))

    def _known_gates(self, kept: KeptRows, match: Match) -> list[Floats]:
        """Of the matched blocks that follow the packed ones, up to the first that has none."""
        known = []
        for block in match.blocks[_num_packed(kept) :]:
            if (gates := self._cache.gates_of(block)) is None:
                break
            known.append(gates)
        return known

    def _names(self, sequence: Sequence, kept: KeptRows, stage: int) -> list[bytes]:
        tiers, key = self._cache.tiers, kept.key(stage)
        return [key, inexact(key)] if tiers and tiers.is_lossy and not sequence.group.request.kv_cache.exact else [key]

    def _search(self, sequence: Sequence, kept: KeptRows, stages: range) -> Search:
        names = [name for stage in stages[:_MAX_STAGES_SEARCHED] for name in self._names(sequence, kept, stage)]
        stake = self._seconds_for(kept, stages.start) - self._seconds_for(kept, stages.stop)
        return self._snapshots.search(sequence.table.tenant, names, kept.plan, stake)

    def _seconds_for(self, kept: KeptRows, stage: int) -> float:
        """To compute all before a stage."""
        num_blocks = kept.plan.num_packed + stage * kept.plan.interval // BLOCK_TOKENS if stage else 0
        return num_blocks * self._cache.tiers.compute_per_block.seconds if self._cache.tiers else 0

    def _waits(self, patience: float) -> bool:
        if patience > 0:
            self.deadline = min(self.deadline, self._cache.clock() + patience)
        return patience > 0


def _num_packed(kept: KeptRows) -> int:
    return kept.plan.num_packed if kept.stage else 0


def _stages_ahead(kept: KeptRows) -> range:
    return range(kept.stage + 1, kept.plan.compactions_before(len(kept.tokens) - 1) + 1)
