"""Who runs next, who gives way, and who computes how many tokens. It changes nothing, so a simulation can drive it.

Between tenants, the one with the fewest seats goes first. Within a tenant, sequences go by rank, except that one API
call with many samples keeps only a part of the tenant's seats while others want them.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic, NamedTuple

from kvtide.contract.step import FEW_TOKENS
from kvtide.engine.scheduling.costs import StepCosts
from kvtide.engine.shares import Call, R, Share, Shares, by_rank
from kvtide.engine.speculate import break_even_odds

# Sequences that one round of admission may pass over. They keep a step's cost apart from the length of the queue.
_MAX_PASSED, _MAX_PASSED_IN_CALL = 32, 8
_LONG_PROMPT_STEPS = 8
_TURN_SECONDS = 0.08  # of a step, for a flow that holds up a smaller one
_LONE_TURNS = 3  # in a step of bulk work that is alone, for which a newcomer has to wait


class Chunk(NamedTuple, Generic[R]):
    """A sequence's part of a step: some of its known tokens, then guesses at the next."""

    sequence: R
    num_known: int
    draft: list[int]


@dataclass(frozen=True)
class Policy:
    max_tokens: int  # in a step
    max_draft: int = 0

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

        Tenants have equal shares of the step, as a tenant's flows have of its share. What one leaves, others get.
        """
        budget = self.max_tokens
        turn = max(FEW_TOKENS, int(min(budget, _TURN_SECONDS / costs.row(budget))))
        flows: defaultdict[tuple[Share[R], bool], list[R]] = defaultdict(list)
        for runner in running:
            if not (call := runner.call).is_paused:
                is_long = runner.num_pending > 1 and runner.num_uncached > _LONG_PROMPT_STEPS * budget
                flows[call.share, is_long or call.has_surplus].append(runner)
        if len(flows) < 2:
            most = max(_LONE_TURNS * turn, 4 * FEW_TOKENS) if any(is_bulk for _, is_bulk in flows) else budget
            return self._fill(next(iter(flows.values()), []), min(most, budget))
        demands = {name: sum(runner.num_pending for runner in flow) for name, flow in flows.items()}
        most = max(turn, min(demands.values()))
        num_flows = Counter(share for share, _ in flows)
        weights = {name: 2 // num_flows[name[0]] for name in flows}
        weight_left = sum(weights.values())
        chunks: list[Chunk[R]] = []
        for name in sorted(flows, key=lambda name: demands[name] / weights[name]):
            own = self._fill(flows[name], min(most, -(-budget * weights[name] // weight_left)))
            budget -= sum(chunk.num_known + len(chunk.draft) for chunk in own)
            weight_left -= weights[name]
            chunks += own
        return sorted(chunks, key=lambda chunk: chunk.num_known > 1)

    def _fill(self, flow: list[R], budget: int) -> list[Chunk[R]]:
        """Decoding comes first, then prompts, then drafts."""
        wants = {runner: count for runner in flow if (count := runner.num_ready)}
        decoding = [runner for runner in wants if runner.num_pending == 1]
        for runner in decoding:
            del wants[runner]
        if len(decoding) > budget:
            decoding = sorted(decoding, key=lambda runner: runner.last_token_time or 0)[:budget]
        budget -= len(decoding)
        prefills = _share_among_prompts(wants, budget) if budget and wants else {}
        budget -= sum(prefills.values())
        min_odds = break_even_odds(len(decoding))
        chunks = []
        for runner, count in (dict.fromkeys(decoding, 1) | prefills).items():
            may_draft = self.max_draft and count == runner.num_pending
            draft = runner.draft(min(self.max_draft, budget), min_odds) if may_draft else []
            budget -= len(draft)
            chunks.append(Chunk(runner, count, draft))
        return chunks


def _share_among_prompts(wants: dict[R, int], budget: int) -> dict[R, int]:
    """Half goes to the best-ranked prompt, so none starves; the rest to the shortest, so those answer soon."""
    first = next(iter(wants))
    shares = {first: min(wants[first], (budget + 1) // 2)}
    budget -= shares[first]
    for runner in sorted(wants, key=lambda other: (other.call.priority, wants[other])):
        if extra := min(budget, wants[runner] - shares.get(runner, 0)):
            shares[runner] = shares.get(runner, 0) + extra
            budget -= extra
    return shares
