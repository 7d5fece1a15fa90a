"""The runs of one benchmark, made before any server is started."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from kvtide.lab.bench.results import CAPACITY, LoadSummary, Objective
from kvtide.lab.bench.workloads.arrivals import Arrivals
from kvtide.lab.bench.workloads.capacity import Saturation
from kvtide.lab.bench.workloads.closed_loop import WORKLOADS, TextWorkload, TokenWorkload
from kvtide.lab.bench.workloads.open_loop import Replay
from kvtide.support.errors import KvtideError

Workload = TokenWorkload | TextWorkload | Replay | Saturation


@dataclass(frozen=True)
class Suite:
    workloads: dict[str, Workload]
    load: LoadSummary | None = None
    objective: Objective | None = None
    at_shares: Callable[[float | None], dict[str, Workload]] = lambda capacity: {}
    """The runs that follow, given the capacity that has been measured, if any."""


@dataclass(frozen=True, kw_only=True)
class Pace:
    """A run for each rate and for each share of a capacity. If nothing else is asked for, one at `time_scale`."""

    rates: Sequence[float]
    shares: Sequence[float]
    capacity: float | None  # that they are shares of; by default the server's own
    finds_capacity: bool
    time_scale: float


def named_suite(names: Sequence[str], scale: float) -> Suite:
    for name in names:
        if name.lower() not in WORKLOADS:
            raise KvtideError(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}, or give --trace")
    return Suite(_numbered((name, WORKLOADS[name].scaled(scale)) for name in map(str.lower, names)))


def open_loop_suite(
    arrivals: Arrivals, pace: Pace, *, scale: float, max_length: int | None, objective: Objective
) -> Suite:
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

    def replays(rates: Iterable[tuple[str, float]]) -> dict[str, Workload]:
        return _numbered((name, Replay(load, load.time_scale_for(rate), objective)) for name, rate in rates)

    def at_shares(measured: float | None) -> dict[str, Workload]:
        if not (capacity := pace.capacity or measured):
            return {}
        return replays((f"{100 * share:g}% of {capacity:.3g}/s", share * capacity) for share in pace.shares)

    at_shares(1)  # a load that has no rate is refused before a server is started
    workloads: dict[str, Workload] = {}
    if pace.finds_capacity or (pace.shares and not pace.capacity):
        workloads[CAPACITY] = Saturation(load)
    workloads |= replays((f"{rate:g}/s", rate) for rate in pace.rates)
    if not (workloads or pace.shares):
        workloads["trace"] = Replay(load, pace.time_scale, objective)
    return Suite(workloads, summary, objective, at_shares)


def _numbered(workloads: Iterable[tuple[str, Workload]]) -> dict[str, Workload]:
    """Prompts follow a run's name, so a repeat needs its own name to miss the cache."""
    seen: Counter[str] = Counter()
    named = {}
    for name, workload in workloads:
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} #{seen[name]}"] = workload
    return named
