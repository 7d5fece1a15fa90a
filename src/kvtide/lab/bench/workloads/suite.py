"""The runs of one benchmark, made before any server is started."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from kvtide.lab.bench.results import LoadSummary
from kvtide.lab.bench.workloads.arrivals import Arrivals
from kvtide.lab.bench.workloads.closed_loop import WORKLOADS, TextWorkload, TokenWorkload
from kvtide.lab.bench.workloads.open_loop import Replay
from kvtide.support.errors import KvtideError

Workload = TokenWorkload | TextWorkload | Replay


@dataclass(frozen=True)
class Suite:
    workloads: dict[str, Workload]
    load: LoadSummary | None = None


def named_suite(names: Sequence[str], scale: float) -> Suite:
    for name in names:
        if name.lower() not in WORKLOADS:
            raise KvtideError(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}, or give --trace")
    return Suite(_numbered((name, WORKLOADS[name].scaled(scale)) for name in map(str.lower, names)))


def open_loop_suite(
    arrivals: Arrivals, *, scale: float, max_length: int | None, rates: Sequence[float], time_scale: float
) -> Suite:
    """A run for each rate, or else one at `time_scale`."""
    whole = arrivals.scaled(scale)
    load = whole.clipped(max_length) if max_length else whole
    summary = LoadSummary(
        source=load.source,
        pattern_seed=load.seed,
        requests=len(load.requests),
        mean_input_length=fmean(request.input_length for request in load.requests),
        mean_output_length=fmean(request.output_length for request in load.requests),
        tokens_per_hash_id=load.block_tokens if load.has_prefixes else None,
        max_length=max_length,
        clipped=sum(before != after for before, after in zip(whole.requests, load.requests, strict=True)),
    )
    sweep = [(f"{rate:g}/s", Replay(load, load.time_scale_for(rate))) for rate in rates]
    return Suite(_numbered(sweep or [("trace", Replay(load, time_scale))]), summary)


def _numbered(workloads: Iterable[tuple[str, Workload]]) -> dict[str, Workload]:
    """Prompts follow a run's name, so a repeat needs its own name to miss the cache."""
    seen: Counter[str] = Counter()
    named = {}
    for name, workload in workloads:
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} #{seen[name]}"] = workload
    return named
