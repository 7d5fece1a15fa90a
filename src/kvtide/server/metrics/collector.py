"""Prometheus metrics, read from the engine's counts at each scrape: a step pays nothing for them."""

from collections.abc import Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.kv.tiers.base import Usage
from kvtide.server.metrics.cache import cache_metrics
from kvtide.server.metrics.families import buckets, split
from kvtide.server.metrics.gpu import gpu_metrics
from kvtide.server.metrics.report import tier_usages
from kvtide.server.service import Service

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


async def render(service: Service) -> bytes:
    return generate_latest(_EngineCollector(service, await tier_usages(service)))


class _EngineCollector(Collector):
    def __init__(self, service: Service, usages: Sequence[Usage | None]) -> None:
        self._stats = service.runtime.engine.stats
        self._engine = service.runtime.engine
        self._gpu = service.runtime.gpu
        self._usages = usages
        self._outcomes = service.journal.outcomes
        self._settings = service.settings
        self._model = service.model_names[0]

    def collect(self) -> Iterator[Metric]:
        of_cache = cache_metrics(self._engine, self._usages)
        for family in (*self._gauges(), *self._counters(), *self._histograms(), *of_cache, *gpu_metrics(self._gpu)):
            for sample in family.samples:
                sample.labels["model_name"] = self._model  # vLLM's dashboards select by it
            yield family

    def _gauges(self) -> Iterator[Metric]:
        stats = self._stats
        for name, text, value in (
            ("vllm:num_requests_running", "Sequences that hold blocks.", stats.running),
            ("vllm:num_requests_waiting", "Sequences in the queue.", stats.waiting),
            ("kvtide_max_waiting_requests", "The queue's limit.", self._settings.max_waiting_requests),
            ("vllm:kv_cache_usage_perc", "Share of the pool in use, 0 to 1.", stats.held_blocks / stats.num_blocks),
        ):
            yield GaugeMetricFamily(name, text, value)
        config = {
            "block_size": BLOCK_TOKENS,
            "num_gpu_blocks": stats.num_blocks,
            "enable_prefix_caching": self._settings.enable_prefix_caching,
        }
        info = GaugeMetricFamily("vllm:cache_config_info", "The pool's shape.", labels=list(config))
        info.add_metric([str(value) for value in config.values()], 1)
        yield info

    def _counters(self) -> Iterator[Metric]:
        stats = self._stats
        for name, text, value in (
            ("vllm:prefix_cache_queries", "Prompt tokens looked up in the cache.", stats.prompt_tokens),
            ("vllm:prefix_cache_hits", "Prompt tokens found in the cache.", stats.prefix_hits),
            ("vllm:num_preemptions", "Times that a running sequence gave its blocks up.", stats.preemptions),
            ("vllm:prompt_tokens", "Prompt tokens, cached or not.", stats.prompt_tokens),
            ("vllm:generation_tokens", "Generated tokens.", stats.generated_tokens),
            ("kvtide_computed_tokens", "Tokens that ran through the model.", stats.computed_tokens),
            ("kvtide_drafted_tokens", "Tokens that speculation guessed.", stats.drafted_tokens),
            ("kvtide_accepted_tokens", "Guessed tokens that were right.", stats.accepted_tokens),
        ):
            yield CounterMetricFamily(name, text, value)
        for name, text, label, counts in (
            ("vllm:request_success", "Finished sequences.", "finished_reason", stats.finished),
            ("kvtide_requests", "HTTP requests for tokens, by how they ended.", "outcome", self._outcomes),
            ("kvtide_step_phase_seconds", "Time in each phase of the steps.", "phase", stats.phase_seconds),
        ):
            yield split(CounterMetricFamily, name, text, label, counts.items())

    def _histograms(self) -> Iterator[Metric]:
        stats = self._stats
        for name, text, histogram in (
            ("vllm:time_to_first_token_seconds", "From arrival to the first token.", stats.time_to_first_token),
            ("vllm:inter_token_latency_seconds", "Between a sequence's steps.", stats.inter_token),
            ("vllm:e2e_request_latency_seconds", "From arrival to the last token.", stats.end_to_end),
            ("vllm:request_queue_time_seconds", "From arrival to the first step.", stats.queue_time),
            ("vllm:request_prompt_tokens", "The prompt of each finished sequence.", stats.prompt_lengths),
            ("vllm:request_generation_tokens", "The output of each finished sequence.", stats.output_lengths),
            ("kvtide_step_seconds", "Of one step.", stats.step_time),
        ):
            yield HistogramMetricFamily(name, text, buckets(histogram), histogram.total)
