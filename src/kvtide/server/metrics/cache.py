"""Prometheus metrics of the pool and of each tier."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric

from kvtide.engine.core import Engine
from kvtide.kv.offload.offloader import Offloader
from kvtide.kv.offload.overflow import OverflowManager
from kvtide.kv.tiers.base import Usage
from kvtide.server.metrics.families import buckets, split
from kvtide.server.metrics.report import compression_ratio, wasted_slots
from kvtide.telemetry.block_kinds import count_kinds, count_snapshots
from kvtide.telemetry.block_states import block_states, count_states

_TIER = ["level", "tier"]  # two tiers may have one name, with different codecs
_TIER_GAUGES = {
    "up": "0 while a tier fails or stalls.",
    "bytes": "What it holds, from every process that shares it.",
    "capacity_bytes": "Its size, if it has one.",
    "queued_writes": "Blocks that wait to be stored.",
    "load_seconds_per_block": "As measured.",
    "compression_ratio": "Bytes in the pool for each byte in the tier, as measured.",
}


def cache_metrics(engine: Engine, usages: Sequence[Usage | None]) -> Iterator[Metric]:
    yield from _pool_gauges(engine)
    yield from _pool_counters(engine)
    yield from _budget_counters(engine)
    if engine.cache.snapshots:
        yield from _kinds(engine)
    if tiers := engine.cache.blocks.tiers:
        yield from _tier_gauges(tiers, usages)
        yield from _tier_counters(tiers)


def _pool_gauges(engine: Engine) -> Iterator[Metric]:
    counts = count_states(block_states(engine.cache.blocks))
    states = {
        "live": counts["live"] + counts["shared"],
        "cached": counts["cached"] + counts["reused"],
        "transfer": counts["transfer"],
        "free": counts["free"],
    }
    yield split(Gauge, "kvtide_blocks", "The pool's blocks.", "state", states.items())
    yield Gauge("kvtide_shared_blocks", "Live blocks that several sequences hold.", counts["shared"])
    yield Gauge("kvtide_wasted_slots", "Room in live blocks that no token uses, in tokens.", wasted_slots(engine))
    yield Gauge(
        "kvtide_thrashing", "1 while admission is slowed by thrashing.", engine.cache.blocks.thrash.is_thrashing
    )
    if isinstance(cache := engine.cache.blocks, OverflowManager):
        yield Gauge("kvtide_overflow_blocks", "Live blocks in the overflow file.", cache.overflow_held)
        yield Gauge("kvtide_overflow_capacity_blocks", "The most that it may hold.", cache.overflow_blocks)
    if advice := engine.meter.hit_rates.estimate():
        rates = ((str(factor), rate) for factor, rate in {1: advice.hit_rate, **advice.estimates}.items())
        yield split(Gauge, "kvtide_estimated_hit_rate", "Of the pool, at a multiple of its size.", "factor", rates)


def _pool_counters(engine: Engine) -> Iterator[Metric]:
    stats, cache = engine.stats, engine.cache.blocks
    loaded = {
        f"tier{level}": stats.tier_tokens[level] for level in range(len(cache.tiers.connectors) if cache.tiers else 0)
    }
    sources = {"computed": stats.missed_tokens, "pool": stats.pool_tokens, **loaded}
    compacted = engine.cache.compacted.counts
    reclaimed = [*stats.reclaimed.items(), ("compacted", compacted["freed"]), ("evicted", cache.policy.num_evicted)]
    recomputed = {"evicted": stats.recomputed_after_eviction, "preempted": stats.recomputed_after_preemption}
    swapped = {"out": compacted["swapped_out"], "in": compacted["swapped_in"]}
    prefetched = cache.tiers.prefetched if cache.tiers else {"useful": 0, "wasted": 0}
    for name, text, label, counts in (
        ("prompt_tokens_by_source", "Prompt tokens, by where they came from.", "source", sources.items()),
        ("prompt_misses", "Prompts that were not wholly cached, by the likely cause.", "cause", stats.misses.items()),
        ("reclaimed_blocks", "Blocks that a sequence let go of, or that left the cache.", "cause", reclaimed),
        ("recomputed_tokens", "Tokens that had been computed before.", "cause", recomputed.items()),
        ("swapped_blocks", "Blocks of preempted sequences that were set aside.", "direction", swapped.items()),
        ("prefetched_blocks", "Fetched for queued requests, by their fate.", "outcome", prefetched.items()),
        ("warmed_blocks", "Brought in ahead of need, by their fate.", "outcome", cache.warmed.items()),
    ):
        yield split(Counter, f"kvtide_{name}", text, label, counts)
    yield Counter("kvtide_recomputed_blocks", "Computed again soon after eviction.", cache.thrash.num_recomputed)
    yield Counter("kvtide_compactions", "Times that a sequence dropped rows and was packed.", compacted["compactions"])


def _budget_counters(engine: Engine) -> Iterator[Metric]:
    stats = engine.stats.budget
    yield Counter("kvtide_budget_tokens", "Tokens that skipped pages under a read budget.", stats.tokens)
    pages = {"read": stats.pages_read, "skipped": stats.pages_skipped}
    yield split(Counter, "kvtide_budget_pages", "Those tokens' pages, of one KV head.", "outcome", pages.items())
    if engine.cache.blocks.overflow_blocks:
        pages = {"hit": stats.overflow_hits, "miss": stats.overflow_misses}
        yield split(Counter, "kvtide_overflow_pages", "The overflow's pages that they read.", "outcome", pages.items())
        yield Counter("kvtide_overflow_read_bytes", "Read from the overflow for them.", stats.overflow_bytes)


def _kinds(engine: Engine) -> Iterator[Metric]:
    sizes = Gauge("kvtide_pool_bytes", "The pool's blocks in use, by what they hold.", labels=["kind", "state"])
    for kind, counts in count_kinds(engine.cache).items():
        for state, count in zip(("live", "cached"), counts, strict=True):
            sizes.add_metric([kind, state], count * engine.cache.layout.block_bytes)
    yield sizes
    events = count_snapshots(engine.cache).items()
    yield split(Counter, "kvtide_snapshots", "Snapshots of windows and state, by event.", "event", events)


def _tier_gauges(tiers: Offloader, usages: Sequence[Usage | None]) -> Iterator[Metric]:
    families = {name: Gauge(f"kvtide_tier_{name}", text, labels=_TIER) for name, text in _TIER_GAUGES.items()}
    for level, (writer, usage) in enumerate(zip(tiers.writers, usages, strict=True)):
        connector = writer.connector
        values = {
            "up": connector.is_up,
            "bytes": usage.num_bytes if usage else None,
            "capacity_bytes": connector.tier.capacity,
            "queued_writes": writer.num_queued,
            "load_seconds_per_block": connector.cost.per_block.measured,
            "compression_ratio": compression_ratio(connector),
        }
        for name, value in values.items():
            if value is not None:
                families[name].add_metric([str(level), connector.tier.name], value)
    yield from families.values()
    if seconds := tiers.compute_per_block.measured:
        yield Gauge("kvtide_compute_seconds_per_block", "Of prefill, as measured.", seconds)


def _tier_counters(tiers: Offloader) -> Iterator[Metric]:
    by_operation = [*_TIER, "operation"]
    blocks = Counter("kvtide_tier_blocks", "Blocks, by what became of them.", labels=[*_TIER, "outcome"])
    errors = Counter("kvtide_tier_errors", "Calls that failed.", labels=by_operation)
    moved = Counter("kvtide_tier_transferred_bytes", "As stored, headers included.", labels=by_operation)
    calls = HistogramMetricFamily("kvtide_tier_call_seconds", "Of a call that moves blocks.", labels=by_operation)
    for level, connector in enumerate(tiers.connectors):
        labels = [str(level), connector.tier.name]
        for outcome, count in connector.counts.items():
            blocks.add_metric([*labels, outcome], count)
        ways = ("read", connector.reads, connector.read_traffic), ("write", connector.writes, connector.write_traffic)
        for operation, breaker, traffic in ways:
            errors.add_metric([*labels, operation], breaker.num_errors)
            moved.add_metric([*labels, operation], traffic.num_bytes)
            calls.add_metric([*labels, operation], buckets(traffic.latencies), traffic.latencies.total)
    yield from (blocks, errors, moved, calls)
