"""Shape open-loop load: which requests are sent, how long they are and when they arrive."""

import math
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

from kvtide.lab.bench.workloads.traces import HASH_BLOCK_TOKENS, MAX_TOKENS, TraceRequest, from_zero, read_trace
from kvtide.support.errors import KvtideError

# A conversation forks a few times at most, when a turn is edited. A system prompt forks once for each conversation.
_MAX_FORKS = 8


@dataclass(frozen=True)
class Arrivals:
    """Requests in order of arrival, the first at 0 s."""

    requests: list[TraceRequest]
    source: str = ""
    seed: int = 0  # picks the gaps, or the conversations
    block_tokens: int = HASH_BLOCK_TOKENS
    """How many tokens one hash id stands for."""

    @property
    def duration_s(self) -> float:
        return self.requests[-1].arrival_s

    @property
    def rate(self) -> float | None:
        """Mean arrivals a second, or None if all come at once."""
        return (len(self.requests) - 1) / self.duration_s if self.duration_s else None

    @property
    def has_prefixes(self) -> bool:
        return any(request.hash_ids for request in self.requests)

    def limited(self, limit: int) -> "Arrivals":
        """The first `limit` requests, or whole conversations at random where the trace records prefixes.

        A short slice of such a trace holds hardly any second turns, so it would show no reuse.
        """
        if not self.has_prefixes:
            return replace(self, requests=self.requests[:limit])
        conversations = _conversations(self.requests)
        random.Random(self.seed).shuffle(conversations)
        chosen: list[int] = []
        for conversation in conversations:
            if len(chosen) + len(conversation) <= limit:
                chosen += conversation
        if not chosen:
            shortest = min(map(len, conversations))
            raise KvtideError(f"the trace's shortest conversation has {shortest} requests; raise --limit")
        return replace(self, requests=from_zero([self.requests[index] for index in sorted(chosen)]))

    def scaled(self, factor: float) -> "Arrivals":
        """Multiply every length. Blocks shrink alike, so the shared part of each prompt stays the same."""
        block_tokens = scale_length(self.block_tokens, factor)

        def scale(request: TraceRequest) -> TraceRequest:
            if request.hash_ids:
                input_length = math.ceil(request.input_length * block_tokens / self.block_tokens)
            else:
                input_length = scale_length(request.input_length, factor)
            output_length = scale_length(request.output_length, factor)
            return replace(request, input_length=input_length, output_length=output_length)

        return replace(self, requests=[scale(request) for request in self.requests], block_tokens=block_tokens)

    def clipped(self, max_length: int) -> "Arrivals":
        """Cut the end off long prompts. An output is cut only if it would leave its prompt less than half."""

        def clip(request: TraceRequest) -> TraceRequest:
            output_length = min(request.output_length, max(max_length // 2, max_length - request.input_length))
            input_length = min(request.input_length, max_length - output_length)
            hash_ids = request.hash_ids[: math.ceil(input_length / self.block_tokens)]
            return TraceRequest(request.arrival_s, input_length, output_length, hash_ids)

        return replace(self, requests=[clip(request) for request in self.requests])

    def as_poisson(self) -> "Arrivals":
        """The same requests in the same order, with exponential gaps and the same mean rate."""
        times = _poisson_times(len(self.requests), self.seed)
        stretch = self.duration_s / times[-1] if self.duration_s else 1
        requests = [replace(one, arrival_s=time * stretch) for one, time in zip(self.requests, times, strict=True)]
        return replace(self, requests=requests, source=f"{self.source} with Poisson arrivals")

    def time_scale_for(self, rate: float) -> float:
        """The stretch that gives a mean of `rate` arrivals a second."""
        if self.rate is None:
            raise KvtideError(
                "a rate needs requests that arrive at different times; raise --limit, or give a longer trace"
            )
        return self.rate / rate


def trace_arrivals(path: Path, limit: int | None, seed: int) -> Arrivals:
    whole = Arrivals(read_trace(path), path.name, seed)
    return whole.limited(limit) if limit else whole


def poisson_arrivals(count: int, input_length: int, output_length: int, seed: int) -> Arrivals:
    """Requests of one size with exponential gaps, about one a second."""
    requests = [TraceRequest(time, input_length, output_length) for time in _poisson_times(count, seed)]
    return Arrivals(requests, "Poisson arrivals", seed)


def _poisson_times(count: int, seed: int) -> list[float]:
    draw = random.Random(seed)
    return list(accumulate((draw.expovariate(1) for _ in range(count - 1)), initial=0.0))


def scale_length(length: int, factor: float) -> int:
    if length * factor > MAX_TOKENS:
        raise KvtideError(f"{length:,} tokens times {factor:g} is over the limit of {MAX_TOKENS:,}; lower --scale")
    return max(1, round(length * factor))


def _conversations(requests: list[TraceRequest]) -> list[list[int]]:
    """Group request indices by the first block after the system prompt: traces carry no conversation ids."""
    forks: dict[int, set[int]] = defaultdict(set)
    for request in requests:
        # The last block is partial, and so differs from turn to turn without being a fork.
        for block, following in pairwise(request.hash_ids[:-1]):
            forks[block].add(following)
    common = {block for block, following in forks.items() if len(following) > _MAX_FORKS}
    common |= set(requests[0].hash_ids).intersection(*(request.hash_ids for request in requests))

    groups: dict[tuple[int, ...] | int, list[int]] = defaultdict(list)
    for index, request in enumerate(requests):
        start = max((depth for depth, block in enumerate(request.hash_ids, 1) if block in common), default=0)
        groups[request.hash_ids[start : start + 1] or index].append(index)
    return list(groups.values())
