"""Runs passages through the real engine, which decodes them as it would a reply of its own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from kvtide.contract.layout import blocks_for
from kvtide.contract.sketches import rows_read
from kvtide.contract.step import Floats
from kvtide.engine.core import Engine
from kvtide.engine.request import Request
from kvtide.kv.table import CacheOptions
from kvtide.lab.eval.passages import Passage
from kvtide.lab.generation import run_requests
from kvtide.sampling_params import SamplingParams
from kvtide.support.errors import KvtideError


class Prediction(NamedTuple):
    passage: Passage
    place: int  # in its targets
    logits: Floats


@dataclass
class Rate:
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
        self.prefill, self.decode, self.restore = Rate(), Rate(), Rate()
        # Summed over every decoded token: what its sequence held, and what it would have held with all rows kept.
        self.blocks = self.whole_blocks = self.whole_rows = 0
        self.rows = 0.0
        self.rows_read = self.decoded_rows = 0  # likewise: what a head read under a budget, and what it had
        self.stored_bytes = self.stored_tokens = 0
        self.raw_bytes = 0  # of what was stored, as a 16-bit pool holds it


def prefill(engine: Engine, passages: Sequence[Passage], options: CacheOptions) -> tuple[int, float]:
    """Leave their prompts in the cache. Returns the tokens that were computed, and the seconds."""
    params = SamplingParams(max_tokens=1, temperature=0)
    requests = [Request(passage.prompt, params, cache_salt=passage.salt, kv_cache=options) for passage in passages]
    start, num_before = perf_counter(), engine.stats.computed_tokens
    try:
        list(run_requests(engine, requests))
    finally:
        for request in requests:
            engine.abort(request)
    return engine.stats.computed_tokens - num_before, perf_counter() - start


def predict(
    engine: Engine,
    passages: Sequence[Passage],
    options: CacheOptions,
    costs: Costs,
    restored: Sequence[int] = (),
    before_step: Callable[[], None] | None = None,
) -> Iterator[Prediction]:
    """Run the passages together. Neither `before_step` nor what the caller does between steps is timed.

    `restored` are the tokens of each that a codec has left in the cache, if it is one that is measured.
    """
    requests, least_cached = {}, dict(zip(passages, restored, strict=False))
    for passage in passages:
        params = SamplingParams(max_tokens=len(passage.targets), ignore_eos=True, seed=0)
        request = Request(passage.prompt, params, cache_salt=passage.salt, kv_cache=options, forced=passage.targets)
        requests[request] = passage
    try:
        for request in requests:
            engine.add(request)
        while engine.has_work:
            if before_step:
                before_step()
            start, num_before = perf_counter(), engine.stats.computed_tokens
            deltas = engine.step()
            seconds, num_tokens = perf_counter() - start, engine.stats.computed_tokens - num_before
            if 0 < num_tokens == len(deltas) and all(delta.request.trace.output_tokens > 1 for delta in deltas):
                costs.decode.add(num_tokens, seconds)
            for delta in deltas:
                if delta.error:
                    raise delta.error
                assert delta.prediction
                passage, place = requests[delta.request], delta.request.trace.output_tokens - 1
                if not place and delta.cached_tokens < least_cached.get(passage, 0):
                    raise KvtideError("a restored context was computed again, which hides the codec's loss")
                if not passage.facts:
                    costs.rows += delta.prediction.mean_rows
                    costs.whole_rows += len(passage.prompt) + place
                if place and options.read_budget and not passage.facts:
                    costs.rows_read += rows_read(len(passage.prompt) + place, options.read_budget)
                    costs.decoded_rows += len(passage.prompt) + place
                if place and not (passage.facts or delta.finish_reason):
                    # The rest are in the overflow.
                    costs.blocks += min(delta.prediction.num_blocks, engine.cache.blocks.num_blocks)
                    costs.whole_blocks += blocks_for(len(passage.prompt) + place)
                yield Prediction(passage, place, delta.prediction.logits)
    finally:
        for request in requests:
            engine.abort(request)
