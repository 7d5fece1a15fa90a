"""What the engine reports about itself. Only the engine's thread writes; any thread may read."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

LATENCY_BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0),
)


@dataclass(slots=True)
class Latencies:
    """A histogram of seconds. counts[i] holds those whose least bound is LATENCY_BOUNDS[i]; the last, all above."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS) + 1))
    total: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(LATENCY_BOUNDS, seconds)] += 1
        self.total += seconds


@dataclass(slots=True)
class Stats:
    num_blocks: int
    held_blocks: int = 0  # by live sequences
    cached_blocks: int = 0  # free, but findable until they are reused
    running: int = 0
    waiting: int = 0
    prefix_queries: int = 0  # in tokens
    prefix_hits: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    computed_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    finished: Counter[str] = field(default_factory=lambda: Counter(stop=0, length=0))
    time_to_first_token: Latencies = field(default_factory=Latencies)
    inter_token: Latencies = field(default_factory=Latencies)
    end_to_end: Latencies = field(default_factory=Latencies)
    queue_time: Latencies = field(default_factory=Latencies)
