"""All that decides which gates come of a training run."""

from dataclasses import dataclass
from itertools import pairwise

NUM_SINKS = 4  # the first rows, which serving never drops


@dataclass(frozen=True, kw_only=True)
class Recipe:
    ratio: float = 4.0  # each step draws its own, from half of this to twice this
    window: int = 28  # with the sinks, one page
    context: int = 1024  # tokens in an example
    span: int = 512  # the most that one step scores
    documents: int = 60  # that the model writes
    fit_steps: int = 32
    steps: int = 80
    learning_rate: float = 0.005
    seed: int = 0

    @property
    def spans(self) -> list[range]:
        """An example's second half, in equal parts. Each is a step, and all share the ungated model's one pass."""
        first = self.context // 2
        count = -(-(self.context - first) // self.span)
        ends = (first + (self.context - first) * index // count for index in range(count + 1))
        return [range(start, stop) for start, stop in pairwise(ends)]

    @property
    def typical_age(self) -> float:
        """Of a row that is kept."""
        return self.context / self.ratio

    @property
    def num_examples(self) -> int:
        return self.example_of(self.steps - 1) + 1

    def example_of(self, step: int) -> int:
        """Those before the first step's are the fit's."""
        return self.fit_steps + step // len(self.spans)
