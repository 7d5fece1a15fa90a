from bisect import bisect_left
from dataclasses import dataclass, field

LATENCY_BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0),
)
TOKEN_BOUNDS = tuple(float(digit * 10**power) for power in range(7) for digit in (1, 2, 5))  # as vLLM's


@dataclass(slots=True)
class Histogram:
    """counts[i] holds the values whose least bound is bounds[i]; the last, all above."""

    counts: list[int] = field(default_factory=list)
    total: float = 0.0
    bounds: tuple[float, ...] = LATENCY_BOUNDS

    def __post_init__(self) -> None:
        self.counts = self.counts or [0] * (len(self.bounds) + 1)

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value
