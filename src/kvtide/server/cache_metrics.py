"""Prometheus metrics of the pool's health and of each tier."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvtide.kv.cache import KVCache
from kvtide.kv.offload import Offloader

_TIER = ["level", "tier"]  # two tiers may have one name, with different codecs


def cache_metrics(cache: KVCache) -> Iterator[Metric]:
    thrash = cache.thrash
    yield GaugeMetricFamily("kvtide_thrashing", "1 while admission is slowed by thrashing.", thrash.is_thrashing)
    yield CounterMetricFamily("kvtide_recomputed_blocks", "Computed again soon after eviction.", thrash.num_recomputed)
    warmed = CounterMetricFamily("kvtide_warmed_blocks", "Brought in ahead of need, by their fate.", labels=["outcome"])
    for outcome, count in cache.warmed.items():
        warmed.add_metric([outcome], count)
    yield warmed
    if cache.tiers:
        yield from _tier_metrics(cache.tiers)


def _tier_metrics(tiers: Offloader) -> Iterator[Metric]:
    up = GaugeMetricFamily("kvtide_tier_up", "0 while a tier fails or stalls.", labels=_TIER)
    queued = GaugeMetricFamily("kvtide_tier_queued_writes", "Blocks that wait to be stored.", labels=_TIER)
    pace = GaugeMetricFamily("kvtide_tier_load_seconds_per_block", "As measured.", labels=_TIER)
    errors = CounterMetricFamily("kvtide_tier_errors", "Calls that failed.", labels=[*_TIER, "operation"])
    blocks = CounterMetricFamily("kvtide_tier_blocks", "Blocks, by what became of them.", labels=[*_TIER, "outcome"])
    for level, writer in enumerate(tiers.writers):
        link = writer.link
        labels = [str(level), link.tier.name]
        up.add_metric(labels, link.is_up)
        queued.add_metric(labels, writer.num_queued)
        if link.pace.per_block.measured:
            pace.add_metric(labels, link.pace.per_block.measured)
        errors.add_metric([*labels, "read"], link.reads.num_errors)
        errors.add_metric([*labels, "write"], link.writes.num_errors)
        for outcome, count in link.counts.items():
            blocks.add_metric([*labels, outcome], count)
    yield from (up, queued, pace, errors, blocks)
    if seconds := tiers.compute_per_block.measured:
        yield GaugeMetricFamily("kvtide_compute_seconds_per_block", "Of prefill, as measured.", seconds)
