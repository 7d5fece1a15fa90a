"""Logprobs, packed: as Python objects, a token with its 20 likeliest would take 15 times the room."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from kvtide.contract.step import StepResult


class TokenLogprobs(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]  # likeliest first, or those of logprob_token_ids in their order


@dataclass(slots=True)
class Logprobs:
    """Of a run of tokens. Each has a row: itself, and then the `num_top` likeliest."""

    num_top: int
    _tokens: "array[int]" = field(default_factory=lambda: array("i"))
    _values: "array[float]" = field(default_factory=lambda: array("f"))

    def add(self, result: StepResult, draw: int) -> None:
        self._tokens.fromlist([int(result.tokens[draw]), *result.top_tokens[draw, : self.num_top].tolist()])
        self._values.fromlist([float(result.logprobs[draw]), *result.top_logprobs[draw, : self.num_top].tolist()])

    def add_asked(self, result: StepResult, draw: int) -> None:
        """In place of the likeliest, the tokens that the next draws report on."""
        row = slice(draw, draw + 1 + self.num_top)
        self._tokens.fromlist(result.tokens[row].tolist())
        self._values.fromlist(result.logprobs[row].tolist())

    def extend(self, later: Self) -> None:
        self._tokens += later._tokens
        self._values += later._values

    def chosen(self) -> Iterator[tuple[int, float]]:
        """Each token and its logprob, without the likeliest."""
        return zip(self._tokens[:: 1 + self.num_top], self._values[:: 1 + self.num_top], strict=True)

    def __len__(self) -> int:
        return len(self._tokens) // (1 + self.num_top)

    def __iter__(self) -> Iterator[TokenLogprobs]:
        for start in range(0, len(self._tokens), 1 + self.num_top):
            row = slice(start, start + 1 + self.num_top)
            (token, logprob), *top = zip(self._tokens[row], self._values[row], strict=True)
            yield TokenLogprobs(token, logprob, top)
