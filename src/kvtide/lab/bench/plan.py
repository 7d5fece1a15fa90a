"""Turn what was asked for into jobs, before any server is started."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from kvtide.lab.bench.job import Job
from kvtide.lab.bench.load import Load, poisson_load
from kvtide.lab.bench.replay import Replay
from kvtide.lab.bench.results import LoadSummary
from kvtide.lab.bench.traces import read_trace
from kvtide.lab.bench.workloads import WORKLOADS
from kvtide.support.errors import KvtideError

_POISSON_REQUESTS = 100


@dataclass(frozen=True)
class Plan:
    jobs: dict[str, Job]
    scale: float
    load: LoadSummary | None = None


@dataclass(frozen=True, kw_only=True)
class OpenLoop:
    trace: Path | None
    """Without one, Poisson arrivals of requests with the two lengths below."""
    input_length: int
    output_length: int
    limit: int | None
    max_length: int | None
    pattern_seed: int
    rates: Sequence[float]
    time_scale: float
    """Applies if there are no rates."""


def plan_workloads(names: Sequence[str], scale: float) -> Plan:
    for name in names:
        if name.lower() not in WORKLOADS:
            raise KvtideError(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}, or give --trace")
    return Plan(_numbered((name, WORKLOADS[name].scaled(scale)) for name in map(str.lower, names)), scale)


def plan_open_loop(asked: OpenLoop, scale: float) -> Plan:
    if asked.trace is None:
        count = asked.limit or _POISSON_REQUESTS
        whole = poisson_load(count, asked.input_length, asked.output_length, asked.pattern_seed)
    else:
        whole = Load(read_trace(asked.trace))
        whole = whole.limited(asked.limit, asked.pattern_seed) if asked.limit else whole
    whole = whole.scaled(scale)
    load = whole.clipped(asked.max_length) if asked.max_length else whole
    summary = LoadSummary(
        source=asked.trace.name if asked.trace else "Poisson arrivals",
        pattern_seed=asked.pattern_seed,
        requests=len(load.requests),
        mean_input_length=fmean(request.input_length for request in load.requests),
        mean_output_length=fmean(request.output_length for request in load.requests),
        tokens_per_hash_id=load.block_tokens if load.has_prefixes else None,
        max_length=asked.max_length,
        clipped=sum(before != after for before, after in zip(whole.requests, load.requests, strict=True)),
    )
    sweep = [(f"{rate:g}/s", Replay(load, load.time_scale_for(rate))) for rate in asked.rates]
    return Plan(_numbered(sweep or [("trace", Replay(load, asked.time_scale))]), scale, summary)


def _numbered(jobs: Iterable[tuple[str, Job]]) -> dict[str, Job]:
    """Prompts follow a run's name, so a repeat needs its own name to miss the cache."""
    seen: Counter[str] = Counter()
    named = {}
    for name, job in jobs:
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} #{seen[name]}"] = job
    return named
