"""Carries out the policy, as far as the cache has room.

Preemption spares one sequence to the last, so that one always makes progress, and a request that was accepted fits the
pool alone: nothing can deadlock.
"""

from kvtide.engine.config import EngineConfig
from kvtide.engine.request import Request
from kvtide.engine.scheduling.costs import CostEstimator
from kvtide.engine.scheduling.drafts import Drafting
from kvtide.engine.scheduling.policy import Chunk, Policy
from kvtide.engine.sequence import Sequence
from kvtide.engine.shares import Call, Shares
from kvtide.kv.blocks import Match
from kvtide.kv.cache import KVCache
from kvtide.kv.table import BlockTable
from kvtide.telemetry.meter import Meter
from kvtide.telemetry.stats import Reclaim

MAX_OVERTAKES = 8  # smaller requests that may pass one that does not fit yet


class Scheduler:
    def __init__(self, config: EngineConfig, cache: KVCache, meter: Meter) -> None:
        self._cache = cache
        self._meter = meter
        self._policy = Policy(config.max_num_batched_tokens, config.scheduling_policy == "weighed")
        self._num_seats = min(config.max_num_seqs, config.max_num_batched_tokens)
        self.estimator = CostEstimator()
        self.shares: Shares[Sequence] = Shares()
        self.running = self.shares.running
        self._drafting = Drafting(config.max_num_batched_tokens) if config.speculate else None
        self._must_wait = False  # for the running step, in which there is a sequence to preempt

    def call_of(self, request: Request, table: BlockTable) -> Call[Sequence]:
        """Its place in the queue goes by what the pool lacks of its first prompt when it arrives."""
        length = len(request.prompt)
        num_uncached = length - self._cache.blocks.match(table, length).num_tokens
        return self.shares.call_of(request, self._policy.handicap(num_uncached))

    def add(self, sequence: Sequence) -> None:
        self.shares.enqueue(sequence)
        if self._cache.blocks.tiers and sequence.kv.table.is_first_run and not sequence.kv.table.is_warming:
            match = self._match(sequence)
            self._cache.blocks.prefetch(sequence.kv.table, match)

    def remove(self, sequence: Sequence, cause: Reclaim) -> None:
        self._release(sequence, cause)
        self.shares.drop_if_empty(sequence.call)

    def set_paused(self, call: object, is_paused: bool) -> None:
        """While paused, the requests with this `call` draw no token, and give their room to whoever needs it."""
        self.shares.set_paused(call, is_paused)

    def preempt(self, sequence: Sequence) -> None:
        self._meter.count_preemption(sequence.group.request, sequence.kv)
        self._requeue(sequence)

    def allocate(self) -> None:
        """Decide which sequences hold blocks in the next step."""
        self._must_wait = False
        if stuck := self._cache.begin_round():
            for sequence in [runner for runner in self.running if runner.kv in stuck]:
                self._requeue(sequence)
        for sequence in self.running.copy():
            while sequence.is_running and not self._cache.grow(sequence.kv):
                if not self._try_to_preempt(self._policy.victims(self.running)[0]):
                    return
        if self.shares.num_waiting:
            is_in_the_way = self.running and self.running[0].group.request.is_warming and self.shares.has_waiting_client
            if not is_in_the_way or self._try_to_preempt(self.running[0]):
                self._admit_waiting()

    def schedule(self, stall: float = 0) -> list[Chunk[Sequence]]:
        """Decide what they compute in it. A step with drafts idles the backend for `stall` seconds."""
        self._cache.end_round()
        if self._must_wait:
            return []
        chunks, lacks_room = self._policy.split(self.running, self.estimator.costs), False
        if self._drafting:
            self._drafting.add_to(chunks, len(self.running), self.estimator.costs, stall)
        for at, (sequence, num_known, draft) in enumerate(chunks):
            if (count := self._cache.reserve(sequence.kv, num_known, len(draft))) < num_known + len(draft):
                chunks[at], lacks_room = Chunk(sequence, count, []), True
        return [chunk for chunk in chunks if chunk.num_known] if lacks_room else chunks

    def _try_to_preempt(self, sequence: Sequence) -> bool:
        self._must_wait = sequence.kv.num_ahead > 0
        if not self._must_wait:
            self.preempt(sequence)
        return not self._must_wait

    def _release(self, sequence: Sequence, cause: Reclaim) -> None:
        (self.shares.unseat if sequence.is_running else self.shares.dequeue)(sequence)
        num_free = self._cache.blocks.num_free
        self._cache.release(sequence.kv, for_good=cause != "preempted")
        self._meter.stats.reclaimed[cause] += self._cache.blocks.num_free - num_free

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence, "preempted")
        self.add(sequence)
        # Whoever passed it now would evict the blocks that it has just left in the cache.
        sequence.times_overtaken = MAX_OVERTAKES

    def _admit_waiting(self) -> None:
        too_large: list[Sequence] = []
        for sequence in self._policy.candidates(self.shares):
            if sequence.group.request.is_warming and self.running:
                return
            match = self._match(sequence)
            if not any(other.call.share is sequence.call.share for other in too_large):
                match = self._make_room(sequence, match)
            if self._must_wait:
                return
            if match.is_growing:
                continue
            if self._fits(sequence, match):
                self._cache.admit(sequence.kv, match)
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
        group, is_new = sequence.group, len(sequence.tokens) == sequence.prompt_len
        sibling = next((other.kv for other in group.unfinished if other.is_running), None) if is_new else None
        unscored = group.first_unscored
        return self._cache.match(sequence.kv, len(sequence.tokens) - 1 if unscored is None else unscored, sibling)

    def _fits(self, sequence: Sequence, match: Match) -> bool:
        num_running = len(self.running)
        return num_running < self._num_seats and self._cache.blocks_missing(sequence.kv, match, num_running) <= 0

    def _make_room(self, sequence: Sequence, match: Match) -> Match:
        """Preempt the runners that give way to it, if that is enough. Return its match, which this may change."""
        if match.is_growing or self._fits(sequence, match):
            return match
        victims = self._policy.victims(self.running, sequence)
        room = sum(self._cache.held_by(victim.kv) + len(self._cache.layout.groups) for victim in victims)
        if room >= self._cache.blocks_missing(sequence.kv, match, len(self.running)):
            for victim in victims:
                if not self._try_to_preempt(victim):
                    break
                if (match := self._match(sequence)).is_growing or self._fits(sequence, match):
                    break
        return match
