"""How many guessed tokens each sequence adds to a step: as many as pay for their rows, which may be none."""

import math
from collections.abc import Iterator
from heapq import heapify, heappop, heapreplace
from itertools import islice

from kvtide.contract.step import FEW_TOKENS
from kvtide.engine.scheduling.costs import StepCosts, Work, budget_context
from kvtide.engine.scheduling.policy import Chunk
from kvtide.engine.sequence import Sequence
from kvtide.engine.speculation.drafter import Guess
from kvtide.kv.groups.base import Allocation

_LEAST_ODDS = 0.05  # below these, a row gains less than its price may be mismeasured by
_GUESSES_A_STEP = 16  # on average, while none pays and the time for them would keep a backend waiting


class Drafting:
    """A match that is worth a stall is long, and so is still there a few steps later."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._steps_to_skip = 0

    def add_to(self, chunks: list[Chunk[Sequence]], num_running: int, costs: StepCosts, stall: float) -> None:
        if stall and any(one.guide and one.has_forced_draft for one, _, _ in chunks):
            stall = 0  # the next step waits for that one anyway
        if stall and self._steps_to_skip:
            self._steps_to_skip -= 1
            return
        add_drafts(chunks, self._max_tokens, num_running, costs, stall)
        if stall and not any(chunk.draft for chunk in chunks):
            self._steps_to_skip = len(chunks) // _GUESSES_A_STEP


def add_drafts(
    chunks: list[Chunk[Sequence]], max_tokens: int, num_running: int, costs: StepCosts, stall: float = 0
) -> None:
    """Fill in their drafts, as far as a step of `max_tokens` has room. Runners without a chunk wait for it too.

    A row yields a token if it and the guesses before it are right, and delays the whole step. Rows must raise the
    step's tokens a second. They must also speed their sequences up by a larger factor than they slow all of them down
    (proportional fairness), or one that copies a long text would hold up every stream beside it. A row that does not
    pay is taken if those after it make up for that: in a mixture of experts, the first cost the most.

    No step can be planned while one with drafts runs, so the first row also bears the `stall` between the two.
    """
    decoding = [chunk for chunk in chunks if chunk.sequence.num_drawn and chunk.num_known == chunk.sequence.num_pending]
    room = max_tokens - sum(chunk.num_known for chunk in chunks)
    if not decoding or room <= 0:
        return
    # Rows that are computed again were paid for when they were drafted.
    counts = {chunk.sequence: chunk.num_known for chunk in chunks} | {chunk.sequence: 1 for chunk in decoding}
    work = Work.of_chunks((_context(sequence.kv), count, count == 1) for sequence, count in counts.items())
    seconds, num_tokens = costs.seconds(work), float(work.rows)
    cheapest = min(costs.drafting(work.rows + ahead, work.pairs // work.rows) for ahead in (1, FEW_TOKENS))
    least_odds = max(_LEAST_ODDS, cheapest * num_tokens / seconds)
    guesses = [chunk.sequence.guess(least_odds) for chunk in decoding]

    pending: list[tuple[list[int], int]] = []  # rows that have not paid yet, with their totals below
    cost, gain, log_speedup = min(stall, seconds), 0.0, 0.0
    for nth, (at, token, odds, share) in enumerate(islice(_best_first(guesses), room), work.rows + 1):
        kv = decoding[at].sequence.kv
        pending.append((decoding[at].draft, token))
        cost += costs.drafting(nth, _context(kv)) + odds * costs.row(nth + 1) * kv.recomputes_drafts
        if kv.num_computed >= kv.table.skips_from:  # it shares no reading with the token before it
            cost += costs.context * _context(kv)
        gain, log_speedup = gain + odds, log_speedup + math.log1p(share)
        if gain * seconds > cost * num_tokens and log_speedup > num_running * math.log1p(cost / seconds):
            for draft, each in pending:
                draft.append(each)
            seconds, num_tokens = seconds + cost, num_tokens + gain
            pending, cost, gain, log_speedup = [], 0, 0, 0


def _context(kv: Allocation) -> int:
    position = kv.num_computed
    return budget_context(position, kv.table.read_pages) if position >= kv.table.skips_from else position


def _best_first(guesses: list[Guess]) -> Iterator[tuple[int, int, float, float]]:
    """For each row: its guess, its token, its odds, and those as a share of the tokens that its sequence expects."""
    heap = [(-guess.odds[0], at, 0, guess.odds[0], 1.0) for at, guess in enumerate(guesses) if guess.tokens]
    heapify(heap)
    while heap:
        _, at, count, odds, expected = heap[0]
        guess = guesses[at]
        yield at, guess.tokens[count], odds, odds / expected
        if count + 1 < len(guess.tokens):
            expected, odds = expected + odds, odds * guess.odds[count + 1]
            heapreplace(heap, (-odds / expected, at, count + 1, odds, expected))
        else:
            heappop(heap)
