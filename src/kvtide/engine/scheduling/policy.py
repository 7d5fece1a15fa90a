"""Who runs next, who gives way, and who computes how many tokens. It changes nothing, so a simulation can drive it.

Between tenants, the one with the fewest seats goes first. Within a tenant, sequences go by arrival, moved by their
priority and by their prompt's uncached work, except that one API call with many samples keeps only a part of the
tenant's seats while others want them.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Generic, NamedTuple

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import FEW_TOKENS
from kvtide.engine.scheduling.costs import StepCosts
from kvtide.engine.scheduling.prefill import best_prefill
from kvtide.engine.shares import Call, R, Share, Shares, by_rank

# Sequences that one round of admission may pass over. They keep a step's cost apart from the length of the queue.
_MAX_PASSED, _MAX_PASSED_IN_CALL = 32, 8
PLACES_PER_DOUBLING = 12  # More lowers the mean latency and raises its tail: benchmarks/latency.py.
_LEAST_CHUNK = 4  # tokens that a flow's prompts are sure of in every step
_MOST_DECODED = BLOCK_TOKENS + 1  # in a step: a recurrent model computes its accepted drafts again
_LONG_PROMPT_STEPS = 8
_TURN_SECONDS = 0.06  # of a step, for a flow that holds up a smaller one
_LONE_TURNS = 3  # in a step of bulk work that is alone, for which a newcomer has to wait


class Chunk(NamedTuple, Generic[R]):
    """A sequence's part of a step: some of its known tokens, then guesses at the next."""

    sequence: R
    num_known: int
    draft: list[int]


@dataclass(frozen=True)
class Policy:
    max_tokens: int  # in a step
    weighs: bool = True  # or else it is first come, first served, in steps that are as full as they may be

    def handicap(self, num_tokens: int) -> float:
        """By how many later arrivals of its tenant a prompt with this much to compute may be passed.

        Shortest first has the lowest mean latency, and arrival order the lowest tail. A head start that goes with the
        logarithm of the work gets most of both (Yu and Scully's Boost, arXiv 2404.08826). Counted in arrivals, it ages
        a prompt without a clock, and at the pace of any machine.
        """
        return self.weighs * PLACES_PER_DOUBLING * math.log2(max(1, num_tokens / BLOCK_TOKENS))

    def candidates(self, shares: Shares[R]) -> Iterator[R]:
        """One round of admission. A sequence that is left waiting is passed over, with its request's other samples."""
        passed: dict[Call[R], tuple[float, ...]] = {}  # the rank up to which
        counts: Counter[Share[R] | Call[R]] = Counter()

        def first_in(call: Call[R]) -> R | None:
            at = bisect_right(call.waiting, passed[call], key=by_rank) if call in passed else 0
            return call.waiting[at] if at < len(call.waiting) and counts[call] < _MAX_PASSED_IN_CALL else None

        def first_of(share: Share[R]) -> R | None:
            surplus = None
            for sequence in filter(None, map(first_in, share.queue)):
                if surplus and sequence.call.priority > surplus.call.priority:
                    break
                if not sequence.call.has_surplus:
                    return sequence
                surplus = surplus or sequence
            return surplus

        while True:
            wanting = [share for share in shares.by_account.values() if share.queue and counts[share] < _MAX_PASSED]
            wanting.sort(key=attrgetter("account.is_warming", "num_running", "turn"))
            if (sequence := next(filter(None, map(first_of, wanting)), None)) is None:
                return
            yield sequence
            if not sequence.is_running:
                passed[sequence.call] = (*sequence.rank[:-1], math.inf)
                counts.update((sequence.call, sequence.call.share))

    def victims(self, running: list[R], newcomer: R | None = None) -> list[R]:
        """Runners in the order in which they give way: to another that grows, or only those that do to a newcomer.

        The last of all is the same from step to step, so it always makes progress. A newcomer takes only from a tenant
        or a call that is left with no fewer seats than its own, so two cannot take a seat from each other in turn.
        """
        seats: Counter[Share[R] | Call[R]] = Counter()
        nth_of_call = {}
        for runner in running:
            nth_of_call[runner] = seats[runner.call] = seats[runner.call] + 1

        def within_share(runner: R) -> tuple[bool, int, bool]:
            return runner.call.is_paused, runner.call.priority, nth_of_call[runner] > runner.call.share.sure_seats

        def gives_way(runner: R, to: Call[R]) -> bool:
            call = runner.call
            if call.is_paused or call.share is not to.share:
                return call.is_paused or seats[call.share] > to.share.num_running + 1
            if call.priority != to.priority:
                return call.priority > to.priority and call.rank > to.rank
            return not to.has_surplus and nth_of_call[runner] > max(to.share.sure_seats, to.num_running + 1)

        standings = {}
        for runner in sorted(running, key=within_share):
            seats[runner.call.share] += 1
            if newcomer is None or gives_way(runner, newcomer.call):
                standings[runner] = runner.call.is_paused, seats[runner.call.share], runner.rank[2]
        return sorted(standings, key=standings.__getitem__, reverse=True)

    def split(self, running: list[R], costs: StepCosts) -> list[Chunk[R]]:
        """Each tenant has two flows: its bulk work, which is long prompts and calls with many samples, and the rest.

        Tenants have equal shares of the step and of its prompt tokens, as a tenant's flows have of its shares. What
        one leaves, others get.
        """
        budget = self.max_tokens
        flows: defaultdict[tuple[Share[R], bool], _Flow[R]] = defaultdict(_Flow)
        for runner in running:
            if not (call := runner.call).is_paused and (count := runner.num_ready):
                if (pending := runner.num_pending) == 1 or (runner.num_drawn and pending <= _MOST_DECODED):
                    flows[call.share, call.has_surplus].decoding[runner] = count
                else:
                    is_long = runner.num_uncached > _LONG_PROMPT_STEPS * budget
                    flows[call.share, is_long or call.has_surplus].prompts[runner] = count
        if not flows:
            return []
        num_flows = Counter(share for share, _ in flows)
        weights = {flow: 2 // num_flows[share] for (share, _), flow in flows.items()}
        for_prompts = {flow: sum(flow.prompts.values()) for flow in weights if flow.prompts}
        for flow in for_prompts:
            flow.prompts = dict(sorted(flow.prompts.items(), key=lambda item: self._prompt_order(item[0])))
        if self.weighs and for_prompts and (decoding := [one for flow in weights for one in flow.decoding]):
            least = max(_LEAST_CHUNK * len(for_prompts), len(decoding))
            prompts = {runner: count for flow in for_prompts for runner, count in flow.prompts.items()}
            for_prompts = _deal(best_prefill(prompts, decoding, least, budget, costs), for_prompts, weights)

        demands = {flow: sum(flow.decoding.values()) + for_prompts.get(flow, 0) for flow in weights}
        # Deep in a long prompt, a token's attention costs several times its row.
        depth = max((runner.num_computed for flow in for_prompts for runner in flow.prompts), default=0)
        turn = max(FEW_TOKENS, int(min(budget, _TURN_SECONDS / (costs.row(budget) + costs.pair * depth))))
        if len(flows) > 1:
            most = max(turn, min(demands.values()))
        else:
            most = max(_LONE_TURNS * turn, 4 * FEW_TOKENS) if any(is_bulk for _, is_bulk in flows) else budget
        parts = _deal(budget, {flow: min(most, demand) for flow, demand in demands.items()}, weights)
        chunks = [chunk for flow, part in parts.items() for chunk in flow.fill(part)]
        return chunks if len(flows) == 1 else sorted(chunks, key=lambda chunk: chunk.num_known > 1)

    def _prompt_order(self, runner: R) -> float:
        return runner.call.rank[0] + self.handicap(runner.num_pending)


@dataclass(eq=False)
class _Flow(Generic[R]):
    """Runners, each with the tokens that it has ready."""

    decoding: dict[R, int] = field(default_factory=dict)
    prompts: dict[R, int] = field(default_factory=dict)

    def fill(self, budget: int) -> Iterator[Chunk[R]]:
        """Decoding comes first, in turns if there is no room for all. Then prompts, one at a time."""
        decoding: Iterable[tuple[R, int]] = self.decoding.items()
        if sum(self.decoding.values()) > budget:
            decoding = sorted(decoding, key=lambda item: item[0].last_token_time or 0)
        for runner, count in chain(decoding, self.prompts.items()):
            if budget <= 0:
                return
            yield Chunk(runner, min(count, budget), [])
            budget -= count


def _deal(budget: int, demands: dict[_Flow[R], int], weights: dict[_Flow[R], int]) -> dict[_Flow[R], int]:
    """Weighted max-min fairness."""
    weight_left, parts = sum(map(weights.__getitem__, demands)), {}
    for flow in sorted(demands, key=lambda flow: demands[flow] / weights[flow]):
        parts[flow] = min(demands[flow], -(-budget * weights[flow] // weight_left))
        budget, weight_left = budget - parts[flow], weight_left - weights[flow]
    return parts
