"""One sample's side of choosing a token: its random numbers and its edits to the logits."""

import math
from collections.abc import Collection
from copy import copy
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.step import EDIT
from kvtide.sampling_params import SamplingParams

_MASK = 2**64 - 1
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_MAX_DRAFT_EDITS = 2**17
_NONE = np.empty(0, np.int32)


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
    """Biases, penalties and the stop tokens that min_tokens bans, kept up to date a token at a time.

    A request's samples share one table, and each copies it only once a penalty changes it.
    """

    def __init__(self, params: SamplingParams, prompt: list[int], end_tokens: Collection[int]) -> None:
        self._params = params
        banned = np.union1d(params.stop_token_array, np.array([*end_tokens], np.int32)) if params.min_tokens else _NONE
        repeated = _NONE if params.repetition_penalty == 1 else np.array(prompt, np.int32)
        biased, biases = map(np.asarray, params.bias_arrays)
        self._first_tokens = tokens = np.unique(np.concatenate([banned, repeated, biased]))  # of the first rows
        self._edits = np.zeros(len(tokens), EDIT)
        self._edits["token"], self._edits["penalty"] = tokens, 1
        self._edits["penalty"][tokens.searchsorted(repeated)] = params.repetition_penalty
        self._edits["bias"][tokens.searchsorted(biased)] = biases
        self._banned_rows = tokens.searchsorted(banned)
        self._num_rows = len(tokens)
        self._generated: dict[int, int] = {}  # each with its row

    @staticmethod
    def are_needed(params: SamplingParams) -> bool:
        return bool(params.logit_bias or params.min_tokens or has_penalties(params))

    def fork(self) -> Self:
        """For one sample."""
        own = copy(self)
        own._generated = {}
        return own

    def assuming(self, token: int) -> Self:
        """As it will be if a guess is right."""
        if not has_penalties(self._params):
            return self
        ahead = copy(self)
        ahead._edits, ahead._generated = self._edits.copy(), self._generated.copy()
        ahead.observe(token)
        return ahead

    @property
    def max_draft(self) -> int:
        """Each guess takes a copy of the table."""
        return _MAX_DRAFT_EDITS // (self._num_rows + 1)

    def observe(self, token: int) -> None:
        params = self._params
        if not has_penalties(params):
            return
        if is_new := token not in self._generated:
            if not self._generated or self._num_rows == len(self._edits):
                self._edits = np.concatenate([self._edits, np.empty(64 + len(self._generated), EDIT)])
            row = int(self._first_tokens.searchsorted(np.int32(token)))
            if row == len(self._first_tokens) or self._first_tokens[row] != token:
                row, self._num_rows = self._num_rows, self._num_rows + 1
                self._edits[row] = (token, 1, 0)
            self._generated[token] = row
        self._edits["penalty"][self._generated[token]] = params.repetition_penalty
        self._edits["bias"][self._generated[token]] -= params.frequency_penalty + is_new * params.presence_penalty

    def after(self, num_generated: int) -> NDArray[np.void]:
        edits = self._edits[: self._num_rows]
        if num_generated < self._params.min_tokens:
            edits = edits.copy()
            edits["bias"][self._banned_rows] = -math.inf
        return edits
