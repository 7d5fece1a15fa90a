"""The figures of a benchmark, and the JSON file that holds them."""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from math import isclose
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ValidationError

from kvtide.lab.bench.replies import Failure, Outcome, Reply
from kvtide.support.errors import KvtideError
from kvtide.support.files import read_json

FORMAT_VERSION = 1
CAPACITY = "capacity"  # the name of the run that measures it
_REMEDY = "give a file that `kvtide bench --json` wrote"


class Distribution(BaseModel, allow_inf_nan=False):
    mean: float
    p50: float
    p99: float


class Stats(BaseModel, allow_inf_nan=False):
    """Over complete replies only."""

    duration_s: float
    prompt_tokens: int
    output_tokens: int
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    cached_share: float | None
    ttft_s: Distribution
    tbt_s: Distribution | None
    latency_s: Distribution


class Headline(BaseModel, allow_inf_nan=False):
    """A run's one figure. With a request missing the others had less to compete with, so a failure leaves none."""

    unit: str
    value: float | None


class Objective(BaseModel, allow_inf_nan=False):
    """The most milliseconds for a reply that counts as good, under vLLM's names."""

    ttft: float | None = None
    tpot: float | None = None  # the mean over its tokens after the first
    e2el: float | None = None

    def is_met_by(self, reply: Reply) -> bool:
        tpot_s = (reply.latency_s - reply.ttft_s) / max(1, reply.output_tokens - 1)
        pairs = (reply.ttft_s, self.ttft), (tpot_s, self.tpot), (reply.latency_s, self.e2el)
        return all(limit is None or 1000 * seconds <= limit for seconds, limit in pairs)

    def __str__(self) -> str:
        return ", ".join(f"{name.upper()} {limit:g} ms" for name, limit in self if limit)


class Run(BaseModel, allow_inf_nan=False):
    """A named workload, a measure of capacity, or open-loop load at one rate."""

    name: str
    completed: int
    failures: dict[str, int]
    figures: Stats | None
    headline: Headline
    rate: float | None = None
    time_scale: float | None = None
    max_send_delay_s: float | None = None
    goodput_per_s: float | None = None


class LoadSummary(BaseModel):
    """What the open-loop runs sent."""

    source: str
    pattern_seed: int
    requests: int
    mean_input_length: float
    mean_output_length: float
    tokens_per_hash_id: int | None
    max_length: int | None
    clipped: int

    @property
    def lengths(self) -> str:
        return f"{self.mean_input_length:,.0f} tokens in and {self.mean_output_length:,.0f} out"

    def resembles(self, other: "LoadSummary") -> bool:
        """Whether a server's capacity for the one is about its capacity for the other."""
        pairs = (self.mean_input_length, other.mean_input_length), (self.mean_output_length, other.mean_output_length)
        return all(isclose(*pair, rel_tol=0.1) for pair in pairs)


class Result(BaseModel):
    format: Literal["kvtide-bench"] = "kvtide-bench"
    version: int = FORMAT_VERSION
    label: str
    started: datetime
    server: str
    model: str
    seed: int
    vocab_size: int
    scale: float
    load: LoadSummary | None
    objective: Objective | None = None  # of the runs' goodput
    runs: list[Run]

    @property
    def capacity(self) -> float | None:
        return next((run.headline.value for run in self.runs if run.name == CAPACITY), None)


def save_json(figures: BaseModel, path: Path) -> None:
    try:
        path.write_text(figures.model_dump_json(indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise KvtideError(f"cannot write {path}: {error.strerror}; choose another --json") from error


def read_result(path: Path) -> Result:
    fields = read_json(path, _REMEDY)
    if fields.get("format") != "kvtide-bench":
        raise KvtideError(f"{path} is not a benchmark result; {_REMEDY}")
    if fields.get("version") != FORMAT_VERSION:
        raise KvtideError(
            f"{path} has format version {fields.get('version')!r} but this kvtide reads {FORMAT_VERSION}; "
            "use the kvtide that wrote it"
        )
    try:
        return Result.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise KvtideError(f"{path} is damaged ({where}: {fault['msg']}); run the benchmark again") from error


class Metric(NamedTuple):
    """How to work out a headline."""

    unit: str
    of: Callable[[Sequence[Reply]], float | None]


MEAN_LATENCY = Metric("s mean latency", lambda replies: measure(replies).latency_s.mean)


def summarize(name: str, outcomes: Sequence[Outcome], metric: Metric) -> Run:
    replies = [outcome for outcome in outcomes if isinstance(outcome, Reply)]
    failures = Counter(outcome.cause for outcome in outcomes if isinstance(outcome, Failure))
    return Run(
        name=name,
        completed=len(replies),
        failures=dict(failures.most_common()),
        figures=measure(replies) if replies else None,
        headline=Headline(unit=metric.unit, value=None if failures else metric.of(replies)),
    )


def measure(replies: Sequence[Reply]) -> Stats:
    duration_s = max(reply.chunk_times[-1] for reply in replies) - min(reply.start for reply in replies)
    prompt_tokens = sum(reply.prompt_tokens for reply in replies)
    output_tokens = sum(reply.output_tokens for reply in replies)
    # Some servers leave the count out when it is zero, and others always.
    cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    # A chunk of k tokens that took t counts as k gaps of t / k.
    waits = np.concatenate([np.diff(reply.chunk_times) for reply in replies])
    tokens = np.concatenate([reply.chunk_tokens[1:] for reply in replies])
    return Stats(
        duration_s=duration_s,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        requests_per_s=len(replies) / duration_s,
        prompt_tokens_per_s=prompt_tokens / duration_s,
        output_tokens_per_s=output_tokens / duration_s,
        cached_share=sum(cached) / prompt_tokens if cached else None,
        ttft_s=_distribution([reply.ttft_s for reply in replies]),
        tbt_s=_distribution(waits / tokens, tokens) if len(waits) else None,
        latency_s=_distribution([reply.latency_s for reply in replies]),
    )


def _distribution(values: ArrayLike, weights: ArrayLike | None = None) -> Distribution:
    samples = np.asarray(values, dtype=np.float64)
    counts = np.ones_like(samples) if weights is None else np.asarray(weights, dtype=np.float64)
    p50, p99 = np.percentile(samples, [50, 99], weights=counts, method="inverted_cdf")
    return Distribution(mean=float(np.average(samples, weights=counts)), p50=p50, p99=p99)
