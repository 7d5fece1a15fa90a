"""How many prompt tokens a step takes while other sequences decode.

Small chunks let replies finish before the prompts are done, and use arithmetic that would idle while the weights are
read. But they pay a step's fixed cost more often, and everyone who waits for a first token pays with them. Each size is
tried on the measured costs, and the one that adds least to the sum of all latencies wins.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from kvtide.engine.scheduling.costs import StepCosts, Work
from kvtide.engine.shares import R

_FRESH_REPLY = 32  # tokens that a reply is expected to have left, beyond as many as it has drawn


def best_prefill(prompts: dict[R, int], decoding: list[R], least: int, budget: int, costs: StepCosts) -> int:
    """`prompts` have these tokens ready, and the first goes first. Each tenant's sequences together weigh the same."""
    backlog, start = sum(prompts.values()), next(iter(prompts)).num_computed
    if backlog <= least:
        return backlog
    shares = {runner.call.share for runner in (*prompts, *decoding)}
    each = sum(share.num_running + share.num_waiting for share in shares) / len(shares)
    weights = {share: each / (share.num_running + share.num_waiting) for share in shares}
    waiting = sum(weights[runner.call.share] for runner in prompts)
    waiting += sum(weight * share.num_waiting for share, weight in weights.items())
    replies = _Replies([(runner, weights[runner.call.share]) for runner in decoding])

    alone = Work.of_chunks((runner.num_computed, 1, True) for runner in decoding)
    rows_alone = costs.for_rows(alone.rows)
    # The replies' own work is due at some time whatever the size, so it is not held against any.
    own_rows = alone.rows * costs.row(budget)

    def delay(count: int) -> float:
        num_steps = backlog / count
        step = costs.for_rows(alone.rows + count) + (costs.context + costs.pair * count) * start
        return waiting * num_steps * (step - own_rows) + replies.steps_within(num_steps) * (step - rows_alone)

    # Up to the whole budget, since another tenant's replies may have to make room.
    sizes = (min(backlog, rows - alone.rows) for rows in _step_sizes(alone.rows + budget))
    return min({least, *(size for size in sizes if size > least)}, key=lambda size: (delay(size), -size))


class _Replies:
    """How long the decoding sequences will stay. Most have not said, and are as likely to end in any step."""

    def __init__(self, runners: list[tuple[R, float]]) -> None:
        known, self._unknown, drawn = [], 0.0, 0.0
        for runner, weight in runners:
            if (count := runner.num_to_draw) is None:
                self._unknown, drawn = self._unknown + weight, drawn + weight * runner.num_drawn
            else:
                known.append((count, weight))
        # In a steady flow, the replies under way have on average as much ahead of them as behind.
        self._mean = _FRESH_REPLY + (drawn / self._unknown if drawn else 0)
        known.sort()
        self._counts = [count for count, _ in known]
        self._weights = list(accumulate((weight for _, weight in known), initial=0.0))
        self._sums = list(accumulate((count * weight for count, weight in known), initial=0.0))

    def steps_within(self, num_steps: float) -> float:
        """How many of the next steps each takes part in, summed by weight."""
        at = bisect_left(self._counts, num_steps)
        known = self._sums[at] + (self._weights[-1] - self._weights[at]) * num_steps
        return known - self._unknown * self._mean * math.expm1(-num_steps / self._mean)


def _step_sizes(most: int) -> Iterator[int]:
    """Two in each octave, which are also sizes that kernels tile well."""
    for power in range(1, most.bit_length()):
        yield from (size for size in (1 << power, 3 << power - 1) if size < most)
    yield most
