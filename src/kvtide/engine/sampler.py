"""One sample's side of choosing a token: its random numbers and its edits to the logits."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kvtide.engine.params import SamplingParams
from kvtide.step import EDIT

_MASK = 2**64 - 1
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def splitmix64(seed: int, index: int) -> int:
    """The index-th output of the SplitMix64 generator, without running through those before it."""
    z = (seed + (index + 1) * _GOLDEN_GAMMA) & _MASK
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _MASK
    return z ^ (z >> 31)


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that float32 holds exactly. It depends on no batch, draft or preemption."""
    return (splitmix64(seed, position) >> 40) / 2**24


def has_penalties(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


class LogitEdits:
    """Biases, penalties and the stop tokens that min_tokens bans, kept up to date a token at a time."""

    def __init__(self, params: SamplingParams, prompt: list[int], stop_tokens: Iterable[int]) -> None:
        self._params = params
        self._edits = np.empty(64, EDIT)
        self._rows: dict[int, int] = {}
        self._generated: set[int] = set()
        self._banned_rows = [self._row(token) for token in stop_tokens] if params.min_tokens else []
        for token in params.logit_bias:
            self._row(token)
        if params.repetition_penalty != 1:
            rows = [self._row(token) for token in set(prompt)]
            self._edits["penalty"][rows] = params.repetition_penalty

    @staticmethod
    def are_needed(params: SamplingParams) -> bool:
        return bool(params.logit_bias or params.min_tokens or has_penalties(params))

    def observe(self, token: int) -> None:
        params = self._params
        if has_penalties(params):
            row = self._row(token)
            is_new = token not in self._generated
            self._generated.add(token)
            self._edits["penalty"][row] = params.repetition_penalty
            self._edits["bias"][row] -= params.frequency_penalty + is_new * params.presence_penalty

    def after(self, num_generated: int) -> NDArray[np.void]:
        edits = self._edits[: len(self._rows)]
        if num_generated < self._params.min_tokens:
            edits = edits.copy()
            edits["bias"][self._banned_rows] = -math.inf
        return edits

    def _row(self, token: int) -> int:
        if token not in self._rows:
            row = self._rows[token] = len(self._rows)
            if row == len(self._edits):
                self._edits = np.concatenate([self._edits, self._edits])
            self._edits[row] = (token, 1, self._params.logit_bias.get(token, 0))
        return self._rows[token]
