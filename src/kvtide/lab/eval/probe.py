"""Runs passages through the real engine, which decodes them as it would a reply of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np

from kvtide.backends.base import Backend
from kvtide.contract.layout import blocks_for
from kvtide.contract.step import Floats, Step, StepResult
from kvtide.engine.core import Engine
from kvtide.engine.request import Request
from kvtide.kv.table import CacheOptions
from kvtide.lab.eval.passages import Passage
from kvtide.sampling_params import SamplingParams


class Prediction(NamedTuple):
    passage: Passage
    place: int  # in its targets
    logits: Floats


@dataclass
class Pace:
    tokens: int = 0
    seconds: float = 0.0

    def add(self, tokens: int, seconds: float) -> None:
        self.tokens += tokens
        self.seconds += seconds

    @property
    def per_second(self) -> float | None:
        return self.tokens / self.seconds if self.tokens else None


class Costs:
    """What a candidate's passages took, as the engine ran them."""

    def __init__(self) -> None:
        self.prefill, self.decode, self.restore = Pace(), Pace(), Pace()
        # Summed over every decoded token: what its sequence held, and what it would have held with all rows kept.
        self.blocks = self.whole_blocks = self.whole_rows = 0
        self.rows = 0.0
        self.stored_bytes = self.stored_tokens = 0


def predict(
    engine: Engine, passages: Sequence[Passage], options: CacheOptions, salt: str, costs: Costs
) -> Iterator[Prediction]:
    """Run the passages together. What the caller does between steps is not timed."""
    requests = {
        Request(passage.prompt, _Dictation.params(tag, passage), cache_salt=salt, kv_cache=options): passage
        for tag, passage in enumerate(passages)
    }
    dictation = _Dictation(engine.backend, passages, costs)
    engine.backend = cast(Backend, dictation)
    try:
        for request in requests:
            engine.add(request)
        while engine.has_work:
            start = perf_counter()
            deltas = engine.step()
            seconds = perf_counter() - start
            for error in filter(None, (delta.error for delta in deltas)):
                raise error
            predictions, num_tokens = dictation.take()
            is_decoding = num_tokens == len(predictions) and all(each.place for each in predictions)
            (costs.decode if is_decoding else costs.prefill).add(num_tokens, seconds)
            for sequence in engine.scheduler.running:
                if sequence.num_computed > sequence.prompt_len and not requests[sequence.group.request].facts:
                    costs.blocks += len(sequence.table.blocks)
                    costs.whole_blocks += blocks_for(sequence.num_computed)
            yield from predictions
    finally:
        engine.backend = dictation.backend
        for request in requests:
            engine.abort(request)


class _Dictation:
    """Stands before the backend: makes each draw take its passage's next token, and keeps the logits."""

    def __init__(self, backend: Backend, passages: Sequence[Passage], costs: Costs) -> None:
        self.backend = backend
        self._passages, self._costs = passages, costs
        self._num_drawn = [0] * len(passages)
        self._predictions: list[Prediction] = []
        self._num_tokens = 0

    @staticmethod
    def params(tag: int, passage: Passage) -> SamplingParams:
        # A forced draw has no use for top_k, so it can say whose the draw is.
        return SamplingParams(max_tokens=len(passage.targets), top_k=tag, ignore_eos=True, seed=0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def take(self) -> tuple[list[Prediction], int]:
        """The last step's predictions, and its number of tokens."""
        taken, self._predictions, self._num_tokens = (self._predictions, self._num_tokens), [], 0
        return taken

    def run(self, step: Step) -> StepResult:
        self._num_tokens += len(step.tokens)
        if not len(step.draws):
            return self.backend.run(step)
        drawn = []
        for tag in step.draws["top_k"].tolist():
            drawn.append((self._passages[tag], self._num_drawn[tag]))
            self._num_drawn[tag] += 1
        draws = step.draws.copy()
        draws["forced"], draws["top_k"] = [passage.targets[index] for passage, index in drawn], 0
        result = self.backend.run(step._replace(draws=draws, wants_logits=True))
        assert result.logits is not None
        self._predictions = [Prediction(*each, logits) for each, logits in zip(drawn, result.logits, strict=True)]
        self._count_rows(step)
        return result

    def _count_rows(self, step: Step) -> None:
        rows = step.row_counts.astype(np.float64)
        for lists in step.page_lists:
            rows[lists.sequence] = lists.row_counts.mean()
        sequences = np.searchsorted(step.token_counts.cumsum(), step.draws["token_index"], side="right")
        for (passage, index, _), sequence in zip(self._predictions, sequences, strict=True):
            if not passage.facts:
                self._costs.rows += float(rows[sequence])
                self._costs.whole_rows += len(passage.prompt) + index
