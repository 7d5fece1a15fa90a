"""Turns what the engine does into its stats, each request's trace, and the timeline."""

import time
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple, Protocol

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import Step, StepResult
from kvtide.kv.cache import KVCache
from kvtide.kv.groups.base import Allocation
from kvtide.kv.table import BlockTable
from kvtide.kv.tiers.base import tenant_id
from kvtide.sampling_params import SamplingParams
from kvtide.telemetry.hit_rate import HitRateEstimator
from kvtide.telemetry.prompt_history import PromptHistory
from kvtide.telemetry.snapshot_history import SnapshotHistory
from kvtide.telemetry.stats import Phase, Stats, Trace
from kvtide.telemetry.timeline import Timeline


class Request(Protocol):
    prompt: list[int]
    params: SamplingParams
    cache_salt: str
    arrival_time: float
    is_warming: bool
    leaves_text: bool
    trace: Trace


class Launch(NamedTuple):
    """A step's submission to a backend that overlaps, by the cache's clock."""

    start: float
    seconds: float


class Meter:
    """For the engine's thread. A step reads the clock a few times, however many sequences it has."""

    def __init__(self, cache: KVCache) -> None:
        self._cache, self._blocks = cache, cache.blocks
        self.stats = Stats(cache.blocks.num_blocks)
        self.hit_rates = HitRateEstimator(cache.blocks.policy.history, cache.blocks.num_blocks)
        self.prompt_history = PromptHistory(cache.blocks.policy.history)
        self._snapshots = SnapshotHistory(cache.blocks.policy.history.capacity)
        if not cache.snapshots:
            del self.stats.misses["no_snapshot"]
        self._timeline: Timeline | None = None
        self._began = self._now = 0.0
        self._lap_clock = 0.0  # by the cache's clock, which a simulation sets
        self.model_end = self.model_seconds = 0.0  # likewise, of the last step whose result has come
        self._laps: list[tuple[Phase, float, float]] = []  # of this step, if there is a timeline
        self._loading: list[Trace] = []  # those that have waited for a tier since the last schedule
        self._loading_since = 0.0

    def record_to(self, timeline: Timeline) -> None:
        self._timeline = timeline
        for connector in self._blocks.tiers.connectors if self._blocks.tiers else ():
            connector.read_traffic.on_call = partial(timeline.add_span, "load", tier=connector.tier.name)
            connector.write_traffic.on_call = partial(timeline.add_span, "store", tier=connector.tier.name)

    def close(self) -> None:
        if self._timeline:
            self._timeline.close()

    def resumable(self, table: BlockTable, prompt_len: int) -> int | None:
        """See Comparison. Any thread may ask."""
        return self._snapshots.furthest(table.keys(), prompt_len) if self._cache.snapshots else None

    def set_gauges(self, running: int, waiting: int) -> None:
        stats = self.stats
        stats.running, stats.waiting, stats.held_blocks = running, waiting, self._cache.num_held
        stats.cached_blocks = self._blocks.num_free - self._blocks.num_empty

    def begin_step(self) -> None:
        self._began = self._now = time.monotonic()
        self._lap_clock = self._blocks.clock()

    def lap(self, phase: Phase) -> None:
        """This phase of the step has just ended."""
        start, self._now, self._lap_clock = self._now, time.monotonic(), self._blocks.clock()
        self.stats.phase_seconds[phase] += self._now - start
        if self._timeline:
            self._laps.append((phase, start, self._now))

    def count_schedule(self, running: Iterable[tuple[Request, Allocation, int]]) -> None:
        """Each runner, with the known tokens that it is about to compute."""
        now, tiers = time.monotonic(), self._blocks.tiers
        for trace in self._loading:
            trace.load_seconds += now - self._loading_since
        self._loading, self._loading_since = [], now
        for request, kv, num_tokens in running:
            is_idle = not num_tokens and request.trace.first_token_at is None
            if is_idle and tiers and (kv.is_resuming or tiers.is_loading(kv.table)):
                self._loading.append(request.trace)
            if num_tokens and request.trace.started_at is None:
                self._count_start(request, kv, now)
            if kv.computed_before and (lost := kv.computed_before - kv.num_computed - kv.num_ahead) > 0:
                self.stats.recomputed_after_preemption += min(lost, num_tokens)

    def count_model(self, step: Step, result: StepResult, launch: Launch | None = None) -> None:
        """The step's result has just come."""
        count, start = len(step.tokens), max(launch.start, self.model_end) if launch else self._lap_clock
        self.lap("model")
        # A step whose launches outlast its work is over by the time that the last one's result is taken.
        seconds = max(self._lap_clock - start, launch.seconds if launch else 0)
        self.model_end, self.model_seconds = self._lap_clock, seconds
        self.stats.computed_tokens += count
        if step.read_budgets:
            self.stats.budget.count(step.positions, step.read_budgets.pages, result.overflow_reads)
        # In a step that mostly decodes, the time goes to reading weights and keys, and says little about prefill.
        if self._blocks.tiers and count >= BLOCK_TOKENS + 2 * len(step.draws):
            self._blocks.tiers.compute_per_block.observe(seconds * BLOCK_TOKENS / count)

    def count_preemption(self, request: Request, kv: Allocation) -> None:
        kv.computed_before = max(kv.computed_before, kv.num_computed)
        request.trace.preemptions += 1
        self.stats.preemptions += not request.is_warming

    def count_reset(self, tenant: str, num_blocks: int) -> None:
        self.stats.reclaimed["reset"] += num_blocks
        self.prompt_history.forget(tenant_id(tenant))

    def count_prompt(self, request: Request, table: BlockTable) -> None:
        stats, trace, length = self._stats_of(request), request.trace, len(request.prompt)
        trace.tier_tokens = {level: count for level, count in table.num_loaded.items() if count}
        trace.pool_tokens = table.num_reused - sum(trace.tier_tokens.values())
        stats.prompt_tokens += length
        stats.prefix_hits += table.num_reused
        stats.missed_tokens += length - table.num_reused
        stats.pool_tokens += trace.pool_tokens
        stats.tier_tokens.update(trace.tier_tokens)
        self._remember(request, table, length)
        if comparison := trace.comparison:
            self._snapshots.add(table.keys(), trace.boundaries)
            outcome = length, table.num_reused, trace.resumable
            trace.miss = comparison.miss(*outcome)
            trace.public_miss = comparison.for_sender(request.cache_salt).miss(*outcome)
            stats.recomputed_after_eviction += comparison.num_lost(*outcome)
            if trace.public_miss:  # anyone may read the metrics
                stats.misses[trace.public_miss] += 1
        if stats is self.stats and self._blocks.prefix_caching:
            self._count_for_advice(trace, table, length)

    def count_tokens(self, request: Request, count: int, num_drafted: int, last_at: float | None) -> float:
        """That one sample has drawn in this step. Returns their time."""
        stats, now = self._stats_of(request), self._now
        stats.generated_tokens += count
        request.trace.output_tokens += count
        if num_drafted:
            stats.drafted_tokens += num_drafted
            stats.accepted_tokens += count - 1
        if last_at is None:
            stats.time_to_first_token.observe(now - request.arrival_time)
            request.trace.first_token_at = request.trace.first_token_at or now
        else:
            stats.inter_token.observe(now - last_at)
        return now

    def count_finish(self, request: Request, kv: Allocation, index: int, reason: str, *, is_last: bool) -> None:
        """Of one sample, which still has its blocks."""
        stats = self._stats_of(request)
        stats.finished[reason] += 1
        stats.prompt_lengths.observe(len(request.prompt))
        stats.output_lengths.observe(len(kv.tokens) - len(request.prompt))
        if index == 0:  # the last token was never computed, and no prompt finds those that skipped pages
            self._remember(request, kv.table, min(len(kv.tokens) - 1, kv.table.skips_from))
        if kv.trail and self._blocks.prefix_caching and not kv.table.num_dropped:
            self._snapshots.add(kv.table.keys(), [min(kv.num_computed, kv.table.skips_from) // BLOCK_TOKENS])
        if is_last:
            request.trace.finished_at = self._now
            stats.end_to_end.observe(self._now - request.arrival_time)

    def end_step(self, step: Step) -> None:
        self.lap("output")
        stats = self.stats
        stats.step_time.observe(self._now - self._began)
        if timeline := self._timeline:
            timeline.add(
                timeline.span(
                    "step", self._began, self._now, sequences=len(step.token_counts), tokens=len(step.tokens)
                ),
                *(timeline.span(*lap) for lap in self._laps),
                timeline.counter("blocks", self._now, live=stats.held_blocks, cached=stats.cached_blocks),
                timeline.counter("sequences", self._now, running=stats.running, waiting=stats.waiting),
            )
            self._laps.clear()

    def _count_for_advice(self, trace: Trace, table: BlockTable, length: int) -> None:
        held_by_others = max(0, self.stats.held_blocks - len(table.blocks) - self._blocks.blocks_beside(length))
        if not (layout := self._cache.snapshots):
            self.hit_rates.count([] if table.num_dropped else table.keys(), length, trace.pool_tokens, held_by_others)
            return
        num_rows = length // BLOCK_TOKENS
        kept = num_rows * layout.has_table + layout.size(num_rows)
        self.hit_rates.count_resumable(trace.resumable or 0, length, trace.pool_tokens, held_by_others, kept)

    def _remember(self, request: Request, table: BlockTable, num_tokens: int) -> None:
        if self._blocks.prefix_caching and request.leaves_text and table.options.store and not table.num_dropped:
            self.prompt_history.remember(table, num_tokens)

    def _count_start(self, request: Request, kv: Allocation, now: float) -> None:
        request.trace.started_at, request.trace.early_load_seconds = now, request.trace.load_seconds
        self._stats_of(request).queue_time.observe(now - request.arrival_time)
        # Prompt logprobs pass the cache by, and a compacted prompt is cached only at a few of its boundaries.
        if self._blocks.prefix_caching and request.params.prompt_logprobs is None and kv.has_whole_prompt:
            request.trace.comparison = self.prompt_history.compare(kv.table, kv.prompt_len)
            request.trace.resumable = self.resumable(kv.table, kv.prompt_len)
            request.trace.boundaries = list(kv.trail.places) if kv.trail else ()

    def _stats_of(self, request: Request) -> Stats:
        """Warming is nobody's wait and nobody's miss, so its figures are thrown away."""
        return Stats(0) if request.is_warming or request.trace.is_ours else self.stats
