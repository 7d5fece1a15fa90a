"""The engine: each step schedules, runs the backend once, and hands out what came of it."""

import itertools
import math
from collections.abc import Mapping
from concurrent.futures import Future
from typing import NamedTuple

from kvtide.backends.base import Backend
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import Floats, Step, StepResult
from kvtide.engine.batch import Batch
from kvtide.engine.config import EngineConfig
from kvtide.engine.guide import PATIENCE_SECONDS, Masker
from kvtide.engine.logprobs import Logprobs
from kvtide.engine.request import Delta, FinishReason, Prepared, Request
from kvtide.engine.sampler import LogitEdits, has_penalties
from kvtide.engine.scheduling.admission import Scheduler
from kvtide.engine.scheduling.policy import Chunk, TokenBudget
from kvtide.engine.sequence import Group, Sequence
from kvtide.engine.speculate import PromptLookup
from kvtide.engine.validation import validate
from kvtide.kv.cache import KVCache
from kvtide.kv.groups.compacted.group import Compactor
from kvtide.kv.groups.compacted.rows import KeptRows
from kvtide.kv.offload.warming import Warmer
from kvtide.kv.retention import NO_POLICIES, Policies
from kvtide.kv.retention.base import Plan
from kvtide.kv.table import BlockTable, CacheOptions
from kvtide.kv.tiers.base import tenant_id
from kvtide.support.errors import KVRangeError, KvtideError
from kvtide.telemetry.meter import Meter
from kvtide.telemetry.stats import Stats


class _Draws(NamedTuple):
    """A chunk's part of a step's result."""

    result: StepResult
    tokens: list[int]  # the result's
    first: int


class Engine:
    """One thread at a time may use an engine, except for `prepare`, `context_length` and reading `stats`."""

    def __init__(
        self, config: EngineConfig, backend: Backend, cache: KVCache, policies: Policies = NO_POLICIES
    ) -> None:
        self.config = config
        self.backend = backend
        self.cache = cache
        self.stats = Stats(cache.num_blocks)
        self.meter = Meter(self.stats, cache)
        self.policies = policies
        self._compactor = Compactor(policies, backend, cache, self.stats)
        self.scheduler = Scheduler(config, cache, self._compactor, self.stats)
        self._budget = TokenBudget(config, cache)
        self.pause = 0.0  # seconds until the next step is due, unless a request comes or a transfer ends
        self._warmer = Warmer(cache, cache.tiers) if cache.tiers and config.kv_warming else None
        self._groups: dict[Request, Group] = {}
        self._masker = Masker()
        self._arrivals = itertools.count()

    @property
    def has_work(self) -> bool:
        return bool(self._groups)

    @property
    def max_prompt_tokens(self) -> int:
        return min(self._limits(self.policies.plan(CacheOptions())))

    def context_length(self, options: CacheOptions) -> int:
        """The most tokens in the prompt and the output of a request with these options."""
        return self._limits(self.policies.plan(options))[0]

    def prepare(self, request: Request) -> Prepared:
        """Refuse a request that could never finish, or else do, once, all the work that grows with its size."""
        if request.prepared is None:
            validate(request, self.config, *self._limits(self.policies.plan(request.kv_cache)))
            table = self.cache.open(request.prompt, request.tenant, request.cache_salt, request.kv_cache)
            if self.cache.prefix_caching:
                table.keys()
            params = request.params
            edits = (
                LogitEdits(params, request.prompt, self._end_tokens(request)) if LogitEdits.are_needed(params) else None
            )
            request.prepared = Prepared(table, edits)
        return request.prepared

    def add(self, request: Request) -> None:
        prepared, request.prepared = self.prepare(request), None
        if self._warmer:
            self._warmer.give_way()
        params = request.params
        plan = self.policies.plan(request.kv_cache)
        context, pool_tokens = self._limits(plan)
        max_tokens = self.config.max_model_len if params.max_tokens is None else params.max_tokens
        max_len = min(len(request.prompt) + max_tokens, context, pool_tokens + 1)  # the last token needs no slot
        scores = Logprobs(params.prompt_logprobs or 0)
        group = self._groups[request] = Group(request, next(self._arrivals), max_len, self._end_tokens(request), scores)
        call = self.scheduler.shares.call_of(request)
        for index in range(params.n):
            sequence = Sequence(group, index, call, prepared)
            if plan:
                sequence.kept = KeptRows(plan, self.policies, sequence.table)
                sequence.table = sequence.kept.begin(sequence.table, None)
            # Penalties and masks depend on the very tokens that a draft only guesses.
            if self.config.speculate and not has_penalties(params) and not request.grammar:
                sequence.lookup = PromptLookup(sequence.tokens, plan.budget if plan and plan.policy.slides else None)
            group.unfinished.append(sequence)
            self.scheduler.add(sequence)
        self._update_gauges()

    def set_paused(self, call: object, is_paused: bool) -> None:
        """While paused, the requests with this `call` draw no token, and give their room to whoever needs it."""
        self.scheduler.shares.set_paused(call, is_paused)

    def abort(self, request: Request) -> None:
        if group := self._groups.pop(request, None):
            for sequence in group.unfinished:
                self.scheduler.remove(sequence, "aborted")
            group.unfinished.clear()
            self._update_gauges()

    def step(self) -> list[Delta]:
        self.meter.begin_step()
        if self._masker.is_busy:
            self._masker.collect()
        self.scheduler.allocate()
        deltas = self._end_failed() if self.cache.failures else []
        if copies := self.cache.take_copies():
            self.backend.copy_blocks(copies)
        self.cache.receive()
        self._compactor.receive()
        chunks = self._budget.split(self.scheduler.running)
        self.pause = 0.0 if chunks or deltas else self._use_idle_time()
        self._update_gauges()
        self.meter.count_schedule(self.scheduler.running, chunks)
        if not chunks:
            return deltas
        batch = Batch(chunks)
        self.meter.lap("prepare")
        result = self._run(batch.step)
        self.meter.lap("model")
        broken = {chunks[at].sequence.group.request: KVRangeError() for at in result.out_of_range}
        drawn: list[int] = result.tokens.tolist()
        for chunk, first_token, first_draw, num_scored in zip(
            chunks, batch.first_tokens, batch.first_draws, batch.num_scored, strict=True
        ):
            group = chunk.sequence.group
            if group.request in broken:
                continue
            for draw in range(first_draw, first_draw + num_scored):
                group.prompt_logprobs.add(result, draw)
            gates = None if result.gate_logits is None else result.gate_logits[first_token:]
            if delta := self._absorb(chunk, _Draws(result, drawn, first_draw + num_scored), gates):
                self.meter.count_delta(chunk.sequence, delta)
                deltas.append(delta)
        deltas += self._fail(broken)
        self._update_gauges()
        self.meter.end_step(chunks)
        return deltas

    def reset_cache(self, tenant: str, *, tiers: bool) -> tuple[int, list[Future[int]]]:
        """Drop a tenant's cached blocks. Return how many left the pool, and how many leave each tier if those too."""
        if self._warmer:
            self._warmer.forget(tenant_id(tenant), for_good=tiers)
        num_dropped = self.cache.clear(tenant)
        self.stats.reclaimed["reset"] += num_dropped
        self._update_gauges()
        return num_dropped, self.cache.tiers.erase(tenant_id(tenant)) if tiers and self.cache.tiers else []

    def close(self) -> None:
        """Abort what is unfinished, and store what is not stored yet."""
        for request in list(self._groups):
            self.abort(request)
        if self._warmer:
            self._warmer.close()
        self.cache.close()
        self.meter.close()

    def check(self) -> None:
        self.cache.check([sequence.table for sequence in self.scheduler.running] + self._warming_tables())
        self._compactor.check(self.scheduler.running, self.scheduler.shares.waiting)
        self.scheduler.shares.check()

    def _limits(self, plan: Plan | None) -> tuple[int, int]:
        """The longest sequence that the model allows, and that the pool does."""
        context, num_blocks = self.config.max_model_len, self.cache.num_blocks
        if plan is None:
            return context, (num_blocks + self.cache.overflow_blocks) * BLOCK_TOKENS
        if plan.policy.slides:
            context = self.policies.max_sliding_len
        return context, context if plan.num_blocks <= num_blocks else num_blocks * BLOCK_TOKENS  # no overflow for it

    def _end_tokens(self, request: Request) -> frozenset[int]:
        ends = () if request.params.ignore_eos and not request.grammar else self.config.eos_token_ids
        return frozenset(token for token in ends if token < self.config.vocab_size)

    def _end_failed(self) -> list[Delta]:
        failures = self.cache.failures
        sequences = (*self.scheduler.shares.waiting, *self.scheduler.running)
        deltas = self._fail({one.group.request: failures[one.table] for one in sequences if one.table in failures})
        failures.clear()
        return deltas

    def _fail(self, errors: Mapping[Request, KvtideError]) -> list[Delta]:
        for request in errors:
            self.abort(request)
        return [Delta(request, 0, [], "", None, None, 0, None, error) for request, error in errors.items()]

    def _warming_tables(self) -> list[BlockTable]:
        return [self._warmer.table] if self._warmer and self._warmer.table else []

    def _run(self, step: Step) -> StepResult:
        start = self.cache.clock()
        result = self.backend.run(step)
        seconds = self.cache.clock() - start
        self.stats.computed_tokens += len(step.tokens)
        self._budget.observe(len(step.tokens), seconds)
        # In a step that mostly decodes, the time goes to reading weights and keys, and says little about prefill.
        if self.cache.tiers and len(step.tokens) >= BLOCK_TOKENS + 2 * len(step.draws):
            self.cache.tiers.compute_per_block.observe(seconds * BLOCK_TOKENS / len(step.tokens))
        return result

    def _use_idle_time(self) -> float:
        """Return the seconds until there is more to do."""
        if self._masker.is_busy:
            return PATIENCE_SECONDS / 4
        if not self._groups:
            wake_at = self._warmer.step() if self._warmer else math.inf
        elif self.scheduler.shares.are_all_paused:
            wake_at = math.inf
        else:
            wake_at = min(self.cache.tiers.deadline, self._compactor.deadline) if self.cache.tiers else 0
        return max(0, wake_at - self.cache.clock())

    def _absorb(self, chunk: Chunk, draws: _Draws, gates: Floats | None) -> Delta | None:
        sequence, num_known, draft = chunk
        group, params = sequence.group, sequence.params
        known_end = sequence.num_computed + num_known
        if known_end < len(sequence.tokens):
            self._advance(sequence, known_end, gates)
            return None

        if group.cached_tokens is None:
            group.cached_tokens = group.unfinished[0].table.num_reused
            self.meter.count_prompt(group.request, group.unfinished[0].table)
        is_first = known_end == sequence.prompt_len
        scores = group.prompt_logprobs if is_first and params.prompt_logprobs is not None else None
        logprobs = None if params.logprobs is None else Logprobs(params.logprobs)
        delta = Delta(group.request, sequence.index, [], "", logprobs, scores, group.cached_tokens, None)
        if params.max_tokens == 0:
            delta.finish_reason = "length"
        else:
            self._accept(sequence, draft, draws, delta)
        self._advance(sequence, max(known_end, len(sequence.tokens) - 1), gates)
        if delta.finish_reason:
            self._finish(sequence, delta.finish_reason)
        elif sequence.guide:
            self._masker.follow(sequence.guide, sequence.tokens[-1], group.request.tenant)
        return delta

    def _advance(self, sequence: Sequence, num_computed: int, gates: Floats | None) -> None:
        if sequence.kept:
            self._compactor.advance(sequence, sequence.kept, num_computed, gates)
        else:
            self.cache.advance(sequence.table, num_computed)

    def _accept(self, sequence: Sequence, draft: list[int], draws: _Draws, delta: Delta) -> None:
        """Take draws for as long as they follow the draft: each is then what a step of its own would have drawn."""
        for at, guess in enumerate((*draft, None), draws.first):
            token = draws.tokens[at]
            delta.tokens.append(token)
            if delta.logprobs is not None:
                delta.logprobs.add(draws.result, at)
            text, delta.finish_reason = sequence.append(token)
            delta.text += text
            if delta.finish_reason or token != guess:
                break
        self.stats.drafted_tokens += len(draft)
        self.stats.accepted_tokens += len(delta.tokens) - 1

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        group = sequence.group
        if self._warmer and not sequence.table.num_dropped:
            self._warmer.remember(sequence.table, sequence.prompt_len)
        group.unfinished.remove(sequence)
        self.meter.count_finish(sequence, reason)
        self.scheduler.remove(sequence, "finished")
        if not group.unfinished:
            del self._groups[group.request]

    def _update_gauges(self) -> None:
        self.stats.running = len(self.scheduler.running)
        self.stats.waiting = self.scheduler.shares.num_waiting
        warming = sum(len(table.blocks) for table in self._warming_tables())
        self.stats.held_blocks = self.cache.num_blocks - self.cache.num_free - warming
        self.stats.cached_blocks = self.cache.num_free - self.cache.num_empty
