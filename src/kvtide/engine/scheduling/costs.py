"""What a step costs on this machine, fitted to the steps that it has run."""

from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvtide.contract.step import FEW_TOKENS, Step

_SAMPLES, _QUORUM = 5, 3  # of one shape: how many are kept, and how many it takes to outvote a stall
_REFIT_STEPS = 32
_HALF_LIFE_STEPS = 256
_FORGOTTEN_STEPS = 16 * _HALF_LIFE_STEPS
_GUESS_WEIGHT = 1e-3  # beside a shape that has just been measured
_LEAST_FACTOR = 1e-3  # of its guess: no work is free


class Work(NamedTuple):
    """What a step computes. Each field is paid for by the one in its place in `StepCosts`."""

    steps: int
    draws: int  # rows whose logits are needed: one that decodes, a draft, a prompt's last
    prompt_rows: int  # all other rows
    context: int  # tokens, summed over the sequences: each reads its keys and values once
    pairs: int  # of a row and a token that it attends to

    @classmethod
    def of(cls, step: Step) -> "Work":
        rows, draws, positions = len(step.tokens), len(step.draws), step.positions
        context = int(positions[step.token_counts.cumsum() - 1].sum())
        return cls(1, draws, rows - draws, context, int(positions.sum()))


class StepCosts(NamedTuple):
    """Seconds, the engine's own work included. The defaults are a guess, in the proportions of a small CPU."""

    fixed: float = 1e-3  # mostly reading the weights
    draw: float = fixed / FEW_TOKENS
    prompt_row: float = fixed / FEW_TOKENS
    context: float = fixed / 8_000
    pair: float = fixed / 24_000

    def seconds(self, work: Work) -> float:
        return sum(cost * amount for cost, amount in zip(self, work, strict=True))

    def decoding(self, context: int) -> float:
        """What a sequence of this length adds to a step by drawing one token."""
        return self.draw + (self.context + self.pair) * context

    def drafting(self, context: int) -> float:
        """What each of its drafts adds to that."""
        return self.draw + self.pair * context

    def prefill(self, rows: int, context: int) -> float:
        """What this many tokens of a prompt add, after `context` that are computed."""
        return rows * (self.prompt_row + self.pair * (context + rows / 2)) + self.context * context


_GUESS = StepCosts()


@dataclass(slots=True)
class _Shape:
    """Steps of about one size."""

    samples: deque[tuple[float, Work, float]]  # the latest: seconds over those guessed, work, seconds
    last_seen: int = 0


class CostEstimator:
    """Steps are grouped by shape, and only the median of a shape's latest few counts, so that a stall or a jump of the
    clock changes nothing and a long run of one shape does not drown the others. Shapes fade with the steps since they
    were seen, so what a slow spell taught does not outlast it. The guess settles what the steps leave open.
    """

    def __init__(self) -> None:
        self.costs = _GUESS
        self._num_steps = 0
        self._shapes: defaultdict[tuple[int, int, int], _Shape] = defaultdict(lambda: _Shape(deque(maxlen=_SAMPLES)))

    def observe(self, work: Work, seconds: float) -> None:
        if seconds <= 0:
            return
        sizes = work.draws.bit_length(), work.prompt_rows.bit_length() // 2, work.context.bit_length() // 2
        shape = self._shapes[sizes]
        shape.samples.append((seconds / _GUESS.seconds(work), work, seconds))
        self._num_steps = shape.last_seen = self._num_steps + 1
        if len(shape.samples) == _QUORUM or self._num_steps % _REFIT_STEPS == 0:
            self._fit()

    def _fit(self) -> None:
        """Least squares of the relative error, in which a step that took too long has little pull."""
        rates, weights = [], []
        for name, shape in list(self._shapes.items()):
            if (age := self._num_steps - shape.last_seen) > _FORGOTTEN_STEPS:
                del self._shapes[name]
            elif len(shape.samples) >= _QUORUM:
                _, work, seconds = sorted(shape.samples)[len(shape.samples) // 2]
                rates.append([amount / seconds for amount in work])
                weights.append(0.5 ** (age / _HALF_LIFE_STEPS))
        if not rates:
            return
        parts, weight = np.array(rates) * _GUESS, np.array(weights)  # of each shape's time, as guessed
        scale = weight.sum() / (weight @ parts.sum(1))
        parts *= scale
        gram = parts.T * weight @ parts + _GUESS_WEIGHT * np.eye(len(_GUESS))
        target = weight @ parts + _GUESS_WEIGHT
        factors, is_free = np.full(len(_GUESS), _LEAST_FACTOR), np.ones(len(_GUESS), bool)
        target -= gram @ factors
        while (excess := np.linalg.solve(gram[is_free][:, is_free], target[is_free])).min() < 0:
            is_free[np.flatnonzero(is_free)[excess.argmin()]] = False
        factors[is_free] += excess
        self.costs = StepCosts(*(factors * scale * _GUESS).tolist())
