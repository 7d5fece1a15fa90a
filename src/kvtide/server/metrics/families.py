from collections.abc import Iterable
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvtide.support.histogram import Histogram


def split(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    text: str,
    label: str,
    values: Iterable[tuple[str, float]],
) -> Metric:
    """A family with one label."""
    family = kind(name, text, labels=[label])
    for key, value in list(values):  # the engine's thread may add one meanwhile
        family.add_metric([key], value)
    return family


def buckets(histogram: Histogram) -> list[tuple[str, float]]:
    return list(zip([*map(str, histogram.bounds), "+Inf"], accumulate(histogram.counts.copy()), strict=True))
