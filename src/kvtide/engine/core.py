"""The engine: each step schedules, runs the backend once, and hands out what came of it."""

import itertools
import time

from kvtide.backends.base import Backend
from kvtide.engine.batch import Batch
from kvtide.engine.config import EngineConfig
from kvtide.engine.request import Delta, FinishReason, Request, TokenLogprobs
from kvtide.engine.sampler import has_penalties
from kvtide.engine.scheduler import Chunk, Scheduler
from kvtide.engine.sequence import Group, Sequence
from kvtide.engine.speculate import PromptLookup
from kvtide.engine.stats import Stats
from kvtide.engine.validate import validate
from kvtide.kv.cache import KVCache
from kvtide.layout import BLOCK_TOKENS
from kvtide.step import StepResult


class Engine:
    """One thread at a time may use an engine, except for `validate` and reading `stats`."""

    def __init__(self, config: EngineConfig, backend: Backend, cache: KVCache) -> None:
        self.config = config
        self.backend = backend
        self.cache = cache
        self.stats = Stats(cache.num_blocks)
        self.scheduler = Scheduler(config, cache, self.stats)
        self._pool_tokens = cache.num_blocks * BLOCK_TOKENS
        self._groups: dict[Request, Group] = {}
        self._arrivals = itertools.count()

    @property
    def has_work(self) -> bool:
        return bool(self._groups)

    @property
    def max_prompt_tokens(self) -> int:
        return min(self.config.max_model_len, self._pool_tokens)

    def validate(self, request: Request) -> None:
        validate(request, self.config, self._pool_tokens)

    def add(self, request: Request) -> None:
        """Queue a request that has passed `validate`."""
        params = request.params
        max_len = min(self.config.max_model_len, self._pool_tokens + 1)  # the last token drawn needs no slot
        if params.max_tokens is not None:
            max_len = min(max_len, len(request.prompt) + params.max_tokens)
        stop_tokens = frozenset(params.stop_token_ids)
        if not params.ignore_eos:
            stop_tokens |= {token for token in self.config.eos_token_ids if token < self.config.vocab_size}
        group = self._groups[request] = Group(request, next(self._arrivals), max_len, stop_tokens)
        for index in range(params.n):
            sequence = Sequence(group, index, self.cache.open(list(request.prompt), request.tenant, request.cache_salt))
            # Penalties depend on the very tokens that a draft only guesses.
            if self.config.speculate and not has_penalties(params):
                sequence.lookup = PromptLookup(sequence.tokens)
            group.unfinished.append(sequence)
            self.scheduler.add(sequence)
        self._update_gauges()

    def abort(self, request: Request) -> None:
        if group := self._groups.pop(request, None):
            for sequence in group.unfinished:
                self.scheduler.remove(sequence)
            group.unfinished.clear()
            self._update_gauges()

    def step(self) -> list[Delta]:
        chunks = self.scheduler.schedule()
        self._update_gauges()
        if copies := self.cache.take_copies():
            self.backend.copy_blocks(copies)
        if not chunks:
            return []
        for chunk in chunks:
            if chunk.sequence.group.cached_tokens is None:
                self._count_start(chunk.sequence)
        batch = Batch(chunks)
        draws = _Draws(self.backend.run(batch.step))
        self.stats.computed_tokens += len(batch.step.tokens)
        now = time.monotonic()
        deltas = []
        for chunk, num_scored in zip(chunks, batch.num_scored, strict=True):
            if delta := self._absorb(chunk, num_scored, draws):
                self._count_delta(chunk.sequence, delta, now)
                deltas.append(delta)
        self._update_gauges()
        return deltas

    def close(self) -> None:
        for request in list(self._groups):
            self.abort(request)

    def check(self) -> None:
        self.cache.check(sequence.table for sequence in self.scheduler.running)

    def _absorb(self, chunk: Chunk, num_scored: int, draws: "_Draws") -> Delta | None:
        sequence, num_known, draft = chunk
        group, params = sequence.group, sequence.params
        if num_scored:
            group.prompt_logprobs += [draws.logprobs(at, params.prompt_logprobs or 0) for at in draws.take(num_scored)]
        known_end = sequence.table.num_computed + num_known
        if known_end < len(sequence.tokens):
            self.cache.advance(sequence.table, known_end)
            return None

        is_first = known_end == sequence.prompt_len
        scores = group.prompt_logprobs if is_first and params.prompt_logprobs is not None else None
        logprobs: list[TokenLogprobs] | None = None if params.logprobs is None else []
        delta = Delta(group.request, sequence.index, [], "", logprobs, scores, group.cached_tokens or 0, None)
        if params.max_tokens == 0:
            delta.finish_reason = "length"
        else:
            self._accept(sequence, draft, draws, delta)
        self.cache.advance(sequence.table, max(known_end, len(sequence.tokens) - 1))
        if delta.finish_reason:
            self._finish(sequence, delta.finish_reason)
        return delta

    def _accept(self, sequence: Sequence, draft: list[int], draws: "_Draws", delta: Delta) -> None:
        """Take draws for as long as they follow the draft: each is then what a step of its own would have drawn."""
        for at, guess in zip(draws.take(1 + len(draft)), (*draft, None), strict=True):
            token = draws.tokens[at]
            delta.tokens.append(token)
            if delta.logprobs is not None:
                delta.logprobs.append(draws.logprobs(at, sequence.params.logprobs or 0))
            text, delta.finish_reason = sequence.append(token)
            delta.text += text
            if delta.finish_reason or token != guess:
                break
        self.stats.drafted_tokens += len(draft)
        self.stats.accepted_tokens += len(delta.tokens) - 1

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        group = sequence.group
        self.scheduler.remove(sequence)
        self.stats.finished[reason] += 1
        group.unfinished.remove(sequence)
        if not group.unfinished:
            del self._groups[group.request]
            self.stats.end_to_end.observe(time.monotonic() - group.request.arrival_time)

    def _count_start(self, sequence: Sequence) -> None:
        group, stats = sequence.group, self.stats
        group.cached_tokens = sequence.table.num_computed
        stats.prompt_tokens += sequence.prompt_len
        stats.prefix_queries += sequence.prompt_len
        stats.prefix_hits += group.cached_tokens
        stats.queue_time.observe(time.monotonic() - group.request.arrival_time)

    def _count_delta(self, sequence: Sequence, delta: Delta, now: float) -> None:
        self.stats.generated_tokens += len(delta.tokens)
        if sequence.last_token_time is None:
            self.stats.time_to_first_token.observe(now - delta.request.arrival_time)
        else:
            self.stats.inter_token.observe(now - sequence.last_token_time)
        sequence.last_token_time = now

    def _update_gauges(self) -> None:
        self.stats.running = len(self.scheduler.running)
        self.stats.waiting = len(self.scheduler.waiting)
        self.stats.held_blocks = self.cache.num_blocks - self.cache.num_free


class _Draws:
    """A step's result, handed out to the chunks in order."""

    def __init__(self, result: StepResult) -> None:
        self.tokens: list[int] = result.tokens.tolist()
        self._result = result
        self._next = 0

    def take(self, count: int) -> range:
        self._next += count
        return range(self._next - count, self._next)

    def logprobs(self, at: int, num_top: int) -> TokenLogprobs:
        result = self._result
        top = zip(result.top_tokens[at, :num_top].tolist(), result.top_logprobs[at, :num_top].tolist(), strict=True)
        return TokenLogprobs(self.tokens[at], float(result.logprobs[at]), list(top))
