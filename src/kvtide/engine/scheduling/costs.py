"""What a step costs on this machine, fitted to the steps that it has run."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import FEW_TOKENS, Ints, Step

_SAMPLES, _QUORUM = 5, 3  # of one shape: how many are kept, and how many it takes to outvote a stall
_REFIT_STEPS = 64
_HALF_LIFE_STEPS = 256
_FORGOTTEN_STEPS = 16 * _HALF_LIFE_STEPS
_GUESS_WEIGHT = 1e-3  # beside a shape that has just been measured
_LEAST_FACTOR = 1e-3  # of its guess: no work is free
_SKETCHES_PER_ROW = 8  # rows whose sketches cost about as much to score as one row does to read

Counts = TypeVar("Counts", int, Ints)


def budget_context(position: Counts, num_pages: Counts) -> Counts:
    """The context in which a token that reads all would cost as much as this one under its read budget."""
    return num_pages * BLOCK_TOKENS + position // _SKETCHES_PER_ROW


class Work(NamedTuple):
    """What a step computes."""

    rows: int = 0
    draws: int = 0  # rows whose logits are needed: one that decodes, a draft, a prompt's last
    context: int = 0  # tokens, summed over the sequences: each reads its keys and values once
    pairs: int = 0  # of a row and a token that it attends to

    @classmethod
    def of(cls, step: Step) -> "Work":
        positions, own = step.positions, 0
        if step.read_budgets:  # a token that chooses its pages reads them for itself alone
            pages = step.read_budgets.pages
            positions, own = positions * (pages == 0), int(budget_context(positions, pages)[pages > 0].sum())
        context = positions[step.token_counts.cumsum() - 1].sum()
        return cls(len(step.tokens), len(step.draws), int(context) + own, int(positions.sum()) + own)

    @classmethod
    def of_chunks(cls, chunks: Iterable[tuple[int, int, bool]]) -> "Work":
        """For each sequence: its computed tokens, its new ones, and whether it draws."""
        rows = draws = context = pairs = 0
        for start, count, has_draw in chunks:
            rows, draws, context = rows + count, draws + has_draw, context + start + count - 1
            pairs += count * start + count * (count - 1) // 2
        return cls(rows, draws, context, pairs)


@dataclass(frozen=True)
class StepCosts:
    """Seconds, the engine's own work included.

    Rows have a curve and not a price: the first few are computed while the weights are read, and cost little, but in a
    mixture of experts each of them reads weights of its own.
    """

    fixed: float  # a step of one row, mostly reading the weights
    rows: tuple[float, ...]  # for row 2, each of rows 3 to 4, of 5 to 8, and so on; the last holds from there on
    draw: float = 0
    context: float = 0
    pair: float = 0

    def seconds(self, work: Work) -> float:
        rest = self.draw * work.draws + self.context * work.context + self.pair * work.pairs
        return self.for_rows(work.rows) + rest

    def for_rows(self, count: int) -> float:
        """A step of this many, without their draws and attention."""
        at = self._octave(count)
        return self._knots[at] + self.rows[at] * (count - (1 << at))

    def row(self, nth: int) -> float:
        """What a step's nth row adds, without its draw and attention."""
        return self.rows[self._octave(nth)]

    def drafting(self, nth: int, context: int) -> float:
        """What a step's nth row adds if it is a draft, in a sequence of this length."""
        return self.row(nth) + self.draw + self.pair * context

    def _octave(self, nth: int) -> int:
        return min(max(nth - 1, 1).bit_length(), len(self.rows)) - 1

    @cached_property
    def _knots(self) -> list[float]:
        return list(accumulate((cost * (1 << at) for at, cost in enumerate(self.rows)), initial=self.fixed))


# In the proportions of a small CPU. Its last price starts at 1,025 rows.
GUESS = StepCosts(1e-3, (1e-3 / FEW_TOKENS,) * 11, draw=2e-5, context=1.2e-7, pair=4e-8)
_GUESSED = np.array([GUESS.fixed, GUESS.draw, GUESS.context, GUESS.pair, *GUESS.rows])
_STARTS = 2.0 ** np.arange(len(GUESS.rows))
_WIDTHS = np.array([*_STARTS[:-1], np.inf])
# Each cost is drawn towards its guess, but a row's towards that of the rows before it. So a larger step than any that
# has run looks no worse than the largest, and gets its trial.
_PULLS = np.eye(len(_GUESSED)) - np.diag(np.arange(1, len(_GUESSED)) > 4, -1)


@dataclass(slots=True)
class _Shape:
    """Steps of about one size."""

    samples: deque[tuple[float, float, Work]]  # the latest: seconds over those guessed, seconds, work
    last_seen: int = 0


class CostEstimator:
    """Steps are grouped by shape, and only the median of a shape's latest few counts, so that a stall or a jump of the
    clock changes nothing and a long run of one shape does not drown the others. Shapes fade with the steps since they
    were seen, so what a slow spell taught does not outlast it. The guess settles what the steps leave open.
    """

    def __init__(self) -> None:
        self.costs = GUESS
        self._num_steps = 0
        self._shapes: defaultdict[tuple[int, int, int], _Shape] = defaultdict(lambda: _Shape(deque(maxlen=_SAMPLES)))

    def observe(self, work: Work, seconds: float) -> None:
        if seconds <= 0:
            return
        shape = self._shapes[(work.rows - 1).bit_length(), work.draws.bit_length(), work.context.bit_length() // 2]
        shape.samples.append((seconds / GUESS.seconds(work), seconds, work))
        self._num_steps = shape.last_seen = self._num_steps + 1
        if len(shape.samples) == _QUORUM or self._num_steps % _REFIT_STEPS == 0:
            self._fit()

    def _fit(self) -> None:
        """Least squares of the relative error, in which a step that took too long has little pull."""
        medians = []
        for name, shape in list(self._shapes.items()):
            if (age := self._num_steps - shape.last_seen) > _FORGOTTEN_STEPS:
                del self._shapes[name]
            elif len(shape.samples) >= _QUORUM:
                slowness, seconds, work = sorted(shape.samples)[len(shape.samples) // 2]
                medians.append((0.5 ** (age / _HALF_LIFE_STEPS), slowness, seconds, *work))
        if not medians:
            return
        weight, slowness, seconds, rows, *rest = np.array(medians).T
        # The smallest steps say most about the fixed cost, by which the guess is scaled to this machine.
        guess = _GUESSED * (weight / rows).sum() / (weight / rows / slowness).sum()
        amounts = np.column_stack([np.ones_like(rows), *rest, (rows[:, None] - _STARTS).clip(0, _WIDTHS)])
        parts = amounts * guess / seconds[:, None]  # of each shape's time, as guessed
        gram = parts.T * weight @ parts + _GUESS_WEIGHT * _PULLS.T @ _PULLS
        target = weight @ parts + _GUESS_WEIGHT * _PULLS.T @ _PULLS.sum(1)
        factors, is_free = np.full(len(guess), _LEAST_FACTOR), np.ones(len(guess), bool)
        target -= gram @ factors
        while (excess := np.linalg.solve(gram[is_free][:, is_free], target[is_free])).min(initial=0) < 0:
            is_free[np.flatnonzero(is_free)[excess.argmin()]] = False
        factors[is_free] += excess
        fixed, draw, context, pair, *by_octave = (factors * guess).tolist()
        self.costs = StepCosts(fixed, tuple(by_octave), draw, context, pair)
