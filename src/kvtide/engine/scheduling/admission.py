"""Decides which sequences hold blocks.

Preemption spares one sequence to the last, so that one always makes progress, and a request that was accepted fits the
pool alone: nothing can deadlock.
"""

from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.engine.config import EngineConfig
from kvtide.engine.scheduling.shares import Shares
from kvtide.engine.sequence import Sequence
from kvtide.kv.cache import KVCache, Match
from kvtide.kv.groups.compacted.group import Compactor
from kvtide.kv.groups.compacted.resume import WAIT
from kvtide.telemetry.stats import Reclaim, Stats

MAX_OVERTAKES = 8  # smaller requests that may pass one that does not fit yet


class Scheduler:
    def __init__(self, config: EngineConfig, cache: KVCache, compactor: Compactor, stats: Stats) -> None:
        self._cache = cache
        self._compactor = compactor
        self._stats = stats
        self._num_seats = min(config.max_num_seqs, config.max_num_batched_tokens)
        self.shares = Shares()
        self.running = self.shares.running

    def add(self, sequence: Sequence) -> None:
        self.shares.enqueue(sequence)
        if self._cache.tiers and sequence.table.is_first_run and not sequence.table.is_warming:
            match = self._match(sequence)
            self._cache.prefetch(sequence.table, match)

    def remove(self, sequence: Sequence, cause: Reclaim) -> None:
        self._release(sequence, cause)
        self.shares.drop_if_empty(sequence.call)

    def preempt(self, sequence: Sequence) -> None:
        sequence.computed_before = max(sequence.computed_before, sequence.num_computed)
        sequence.group.request.trace.preemptions += 1
        if sequence.kept:
            self._compactor.swap_out(sequence, sequence.kept)
        self._requeue(sequence)
        self._stats.preemptions += not sequence.table.is_warming

    def allocate(self) -> None:
        """Decide which sequences hold blocks in the next step."""
        for sequence in self._compactor.begin_round():
            self._requeue(sequence)
        self._grow_running()
        if self.shares.num_waiting:
            if self.running and self.running[0].table.is_warming and self.shares.has_waiting_client:
                self.preempt(self.running[0])
            self._admit_waiting()

    def _release(self, sequence: Sequence, cause: Reclaim) -> None:
        (self.shares.unseat if sequence.is_running else self.shares.dequeue)(sequence)
        if sequence.kept:
            self._compactor.leave(sequence, sequence.kept, for_good=cause != "preempted")
        num_free = self._cache.num_free
        self._cache.release(sequence.table)
        self._stats.reclaimed[cause] += self._cache.num_free - num_free

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence, "preempted")
        if sequence.kept:
            self._compactor.restart(sequence, sequence.kept)
        self.add(sequence)
        # Whoever passed it now would evict the blocks that it has just left in the cache.
        sequence.times_overtaken = MAX_OVERTAKES

    def _grow_running(self) -> None:
        for sequence in self.running.copy():
            while sequence.kept and sequence.is_running and not self._compactor.compact(sequence, sequence.kept):
                self.preempt(self.shares.victims()[0])
            table = sequence.table
            while table.blocks and len(table.tokens) > len(table.blocks) * BLOCK_TOKENS:
                if not self._cache.grow(table, len(table.tokens)):
                    self.preempt(self.shares.victims()[0])

    def _admit_waiting(self) -> None:
        too_large: list[Sequence] = []
        for sequence in self.shares.candidates():
            if sequence.table.is_warming and self.running:
                return
            match = self._match(sequence)
            if not any(other.call.share is sequence.call.share for other in too_large):
                match = self._make_room(sequence, match)
            if match.is_growing:
                continue
            if self._fits(sequence, match):
                self._cache.admit(sequence.table, match)
                if sequence.kept:
                    self._compactor.admit(sequence, sequence.kept)
                self.shares.seat(sequence)
                for overtaken in too_large:
                    overtaken.times_overtaken += 1
                if too_large and too_large[0].times_overtaken >= MAX_OVERTAKES:
                    return
            elif len(self.running) >= self._num_seats or sequence.times_overtaken >= MAX_OVERTAKES:
                return
            else:
                too_large.append(sequence)

    def _match(self, sequence: Sequence) -> Match:
        """Find computed tokens to start from. The last token is always computed: its logits are needed."""
        group = sequence.group
        if len(sequence.tokens) == sequence.prompt_len:
            sibling = next((other for other in group.unfinished if other.is_running), None)
            if sibling and sibling.num_computed < sequence.prompt_len:
                return WAIT
            if sibling and not sequence.kept:
                return self._cache.fork(sibling.table, sequence.prompt_len - 1)
        unscored = group.first_unscored
        limit = len(sequence.tokens) - 1 if unscored is None else unscored
        if sequence.kept:
            return self._compactor.match(sequence, sequence.kept, limit)
        return self._cache.match(sequence.table, limit)

    def _fits(self, sequence: Sequence, match: Match) -> bool:
        return len(self.running) < self._num_seats and self._blocks_missing(sequence, match) <= 0

    def _blocks_missing(self, sequence: Sequence, match: Match) -> int:
        # A spare block for each runner: otherwise the newcomer would be preempted within a few steps.
        spare = len(self.running)
        if spare and self._cache.thrash.is_thrashing:  # it must leave as many blocks cached as it evicts
            spare += blocks_for(len(sequence.table.tokens)) - len(match.blocks)
        if spare and (sequence.kept or self._compactor.running):
            spare += self._compactor.spare_blocks(sequence, match)
        return self._cache.blocks_needed(sequence.table, match) + spare - self._cache.num_free

    def _make_room(self, sequence: Sequence, match: Match) -> Match:
        """Preempt the runners that give way to it, if that is enough. Return its match, which this may change."""
        if match.is_growing or self._fits(sequence, match):
            return match
        victims = self.shares.victims(sequence)
        if sum(len(victim.table.blocks) + 1 for victim in victims) >= self._blocks_missing(sequence, match):
            for victim in victims:
                self.preempt(victim)
                if (match := self._match(sequence)).is_growing or self._fits(sequence, match):
                    break
        return match
