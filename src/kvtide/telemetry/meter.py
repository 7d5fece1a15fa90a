"""Turns what the engine does into its stats, each request's trace, and the timeline."""

import time

from kvtide.engine.request import Delta, Request
from kvtide.engine.scheduling.policy import Chunk
from kvtide.engine.sequence import Sequence
from kvtide.kv.cache import KVCache
from kvtide.kv.table import BlockTable
from kvtide.telemetry.hit_rate import HitRateEstimator
from kvtide.telemetry.prompt_history import PromptHistory
from kvtide.telemetry.stats import Phase, Stats, Trace
from kvtide.telemetry.timeline import Timeline


class Meter:
    """For the engine's thread. A step reads the clock five times, however many sequences it has."""

    def __init__(self, stats: Stats, cache: KVCache) -> None:
        self._stats = stats
        self._cache = cache
        self.hit_rates = HitRateEstimator(cache.policy.history, cache.num_blocks)
        self.prompt_history = PromptHistory(cache.policy.history)
        self._timeline: Timeline | None = None
        self._began = self._now = 0.0
        self._laps: list[tuple[Phase, float, float]] = []  # of this step, if there is a timeline
        self._loading: list[Trace] = []  # those that have waited for a tier since the last schedule
        self._loading_since = 0.0

    def record_to(self, timeline: Timeline) -> None:
        self._timeline = timeline
        for connector in self._cache.tiers.connectors if self._cache.tiers else ():
            connector.read_traffic.timeline = connector.write_traffic.timeline = timeline

    def close(self) -> None:
        if self._timeline:
            self._timeline.close()

    def begin_step(self) -> None:
        self._began = self._now = time.monotonic()

    def lap(self, phase: Phase) -> None:
        """This phase of the step has just ended."""
        start, self._now = self._now, time.monotonic()
        self._stats.phase_seconds[phase] += self._now - start
        if self._timeline:
            self._laps.append((phase, start, self._now))

    def count_schedule(self, running: list[Sequence], chunks: list[Chunk]) -> None:
        if chunks:
            self.lap("schedule")
        if self._loading or len(chunks) < len(running):
            self._count_waits(running, chunks)
        for chunk in chunks:
            sequence = chunk.sequence
            if not sequence.group.has_started:
                self._count_start(sequence)
            if sequence.computed_before and (lost := sequence.computed_before - sequence.num_computed) > 0:
                self._stats.recomputed_after_preemption += min(lost, chunk.num_known)

    def count_prompt(self, request: Request, table: BlockTable) -> None:
        stats, trace = self._stats_of(request), request.trace
        trace.tier_tokens = {level: count for level, count in table.num_loaded.items() if count}
        trace.pool_tokens = table.num_reused - sum(trace.tier_tokens.values())
        stats.prompt_tokens += len(request.prompt)
        stats.prefix_queries += len(request.prompt)
        stats.prefix_hits += table.num_reused
        stats.missed_tokens += len(request.prompt) - table.num_reused
        stats.pool_tokens += trace.pool_tokens
        stats.tier_tokens.update(trace.tier_tokens)
        if not self._cache.prefix_caching:
            return
        self._remember(request, table, len(request.prompt))
        if trace.comparison:
            trace.miss = trace.comparison.miss(len(request.prompt), table.num_reused)
            trace.public_miss = request.may_know(trace.comparison).miss(len(request.prompt), table.num_reused)
            stats.recomputed_after_eviction += trace.comparison.num_lost(len(request.prompt), table.num_reused)
            if trace.public_miss:  # anyone may read the metrics
                stats.misses[trace.public_miss] += 1
        if stats is self._stats:
            held_by_others = max(0, stats.held_blocks - len(table.blocks))
            keys = [] if table.num_dropped else table.keys()
            self.hit_rates.count(keys, len(request.prompt), trace.pool_tokens, held_by_others)

    def count_delta(self, sequence: Sequence, delta: Delta) -> None:
        request, now = delta.request, self._now
        stats = self._stats_of(request)
        stats.generated_tokens += len(delta.tokens)
        request.trace.output_tokens += len(delta.tokens)
        if sequence.last_token_time is None:
            stats.time_to_first_token.observe(now - request.arrival_time)
            request.trace.first_token_at = request.trace.first_token_at or now
        else:
            stats.inter_token.observe(now - sequence.last_token_time)
        sequence.last_token_time = now

    def count_finish(self, sequence: Sequence, reason: str) -> None:
        """The sequence has left its group, and still has its blocks."""
        request = sequence.group.request
        stats = self._stats_of(request)
        stats.finished[reason] += 1
        if self._cache.prefix_caching and sequence.index == 0:
            self._remember(request, sequence.table, len(sequence.tokens) - 1)  # the last was never computed
        if not sequence.group.unfinished:
            request.trace.finished_at = self._now
            stats.end_to_end.observe(self._now - request.arrival_time)

    def end_step(self, chunks: list[Chunk]) -> None:
        self.lap("output")
        stats = self._stats
        stats.step_time.observe(self._now - self._began)
        if timeline := self._timeline:
            num_tokens = sum(chunk.num_known + len(chunk.draft) for chunk in chunks)
            timeline.add(
                timeline.span("step", self._began, self._now, sequences=len(chunks), tokens=num_tokens),
                *(timeline.span(*lap) for lap in self._laps),
                timeline.counter("blocks", self._now, live=stats.held_blocks, cached=stats.cached_blocks),
                timeline.counter("sequences", self._now, running=stats.running, waiting=stats.waiting),
            )
            self._laps.clear()

    def _remember(self, request: Request, table: BlockTable, num_tokens: int) -> None:
        if request.leaves_text and request.kv_cache.store and not table.num_dropped:
            self.prompt_history.remember(table, num_tokens)

    def _count_start(self, sequence: Sequence) -> None:
        sequence.group.has_started = True
        request = sequence.group.request
        request.trace.started_at, request.trace.early_load_seconds = self._now, request.trace.load_seconds
        self._stats_of(request).queue_time.observe(self._now - request.arrival_time)
        # Prompt logprobs pass the cache by, and a compacted prompt is cached only at a few of its boundaries.
        is_compacted = sequence.kept is not None and sequence.prompt_len > sequence.kept.plan.budget
        if self._cache.prefix_caching and request.params.prompt_logprobs is None and not is_compacted:
            request.trace.comparison = self.prompt_history.compare(sequence.table, sequence.prompt_len)

    def _count_waits(self, running: list[Sequence], chunks: list[Chunk]) -> None:
        if not (tiers := self._cache.tiers):
            return
        for trace in self._loading:
            trace.load_seconds += self._now - self._loading_since
        scheduled = {chunk.sequence for chunk in chunks}
        idle = (one.group.request.trace for one in running if one not in scheduled and tiers.is_loading(one.table))
        self._loading = [trace for trace in idle if trace.first_token_at is None]
        self._loading_since = self._now

    def _stats_of(self, request: Request) -> Stats:
        """Warming is nobody's wait and nobody's miss, so its figures are thrown away."""
        return Stats(0) if request.is_warming or request.trace.is_ours else self._stats
