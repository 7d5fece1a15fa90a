"""The engine: each step schedules, runs the backend once, and hands out what came of it."""

import itertools
import math
import random
import statistics
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from typing import NamedTuple

from kvtide.contract.backend import Backend, Pending
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import Floats, StepResult
from kvtide.engine.batch import Batch
from kvtide.engine.config import EngineConfig
from kvtide.engine.guide import PATIENCE_SECONDS, Masker
from kvtide.engine.logprobs import Logprobs
from kvtide.engine.request import Delta, Prediction, Prepared, Request
from kvtide.engine.sampler import LogitEdits
from kvtide.engine.scheduling.admission import Scheduler
from kvtide.engine.scheduling.costs import Work
from kvtide.engine.scheduling.policy import Chunk
from kvtide.engine.sequence import Sequence, SequenceGroup
from kvtide.engine.speculation.speculator import Speculator
from kvtide.engine.validation import validate
from kvtide.kv.cache import KVCache
from kvtide.kv.table import CacheOptions
from kvtide.support.errors import KVRangeError, KvtideError, StepMemoryError
from kvtide.telemetry.meter import Launch, Meter

_STALLS_KEPT = 5


class _Submitted(NamedTuple):
    batch: Batch
    pending: Pending
    launch: Launch


class Engine:
    """One thread at a time may use an engine, except for `prepare`, `context_length` and reading `stats`."""

    def __init__(self, config: EngineConfig, backend: Backend, cache: KVCache) -> None:
        self.config = config
        self.backend = backend
        self.cache = cache
        self.meter = Meter(cache)
        self.stats = self.meter.stats
        self.scheduler = Scheduler(config, cache, self.meter)
        self.pause = 0.0  # seconds until the next step is due, unless a request comes or a transfer ends
        self._groups: dict[Request, SequenceGroup] = {}
        self._masker = Masker()
        self._speculator = Speculator(config.speculate, has_history=cache.blocks.prefix_caching)
        self._arrivals = itertools.count()
        self._seeds = random.SystemRandom() if config.seed is None else random.Random(config.seed)
        self._ahead: _Submitted | None = None  # the next step, if it is under way already
        self._stalls = deque([0.0], _STALLS_KEPT)  # the latest times from one step's result to the next submission

    @property
    def has_work(self) -> bool:
        return bool(self._groups or self._ahead)

    @property
    def max_prompt_tokens(self) -> int:
        return min(self._limits(CacheOptions()))

    def context_length(self, options: CacheOptions) -> int:
        """The most tokens in the prompt and the output of a request with these options."""
        return self._limits(options)[0]

    def prepare(self, request: Request) -> Prepared:
        """Refuse a request that could never finish, or else do, once, all the work that grows with its size."""
        if request.prepared is None:
            validate(request, self.config, *self._limits(request.kv_cache), may_drop=self.cache.policies.has_any)
            read_budget = self.cache.read_budget(request.kv_cache)
            table = self.cache.blocks.open(request.prompt, request.tenant, request.cache_salt, request.kv_cache)
            table.may_announce = request.leaves_text and request.kv_cache.store
            if read_budget:
                table.read_pages, table.skips_from = read_budget // BLOCK_TOKENS, max(read_budget, len(request.prompt))
            if self.cache.blocks.prefix_caching:
                table.keys()
            params, ends = request.params, self._end_tokens(request)
            edits = LogitEdits(params, request.prompt, ends) if LogitEdits.are_needed(params) else None
            request.prepared = Prepared(table, edits, self._speculator.prepare(request.prompt))
        return request.prepared

    def add(self, request: Request) -> None:
        prepared, request.prepared = self.prepare(request), None
        params = request.params
        context, pool_tokens = self._limits(request.kv_cache)
        max_tokens = self.config.max_model_len if params.max_tokens is None else params.max_tokens
        max_len = min(len(request.prompt) + max_tokens, context, pool_tokens + 1)  # the last token needs no slot
        scores, ends = Logprobs(params.prompt_logprobs or 0), self._end_tokens(request)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        group = self._groups[request] = SequenceGroup(request, next(self._arrivals), max_len, ends, scores, seed)
        call = self.scheduler.call_of(request, prepared.table)
        # Drafts can confirm single tokens of another's text, and without a salt strangers may share a namespace.
        namespace = prepared.table.root if request.cache_salt else None
        for index in range(params.n):
            table = prepared.table.fork()
            table.is_first_run, table.is_warming = index == 0, request.is_warming
            kv = self.cache.open(table, request.places)
            sequence = Sequence(group, index, call, kv, prepared.edits and prepared.edits.fork())
            if not request.forced:
                sequence.drafter = self._speculator.open(prepared.text, namespace, kv.reach)
            group.unfinished.append(sequence)
            self.scheduler.add(sequence)
        self._update_gauges()

    def abort(self, request: Request) -> None:
        if group := self._groups.pop(request, None):
            for sequence in group.unfinished:
                self.scheduler.remove(sequence, "aborted")
            group.unfinished.clear()
            self._update_gauges()

    def step(self) -> list[Delta]:
        self.meter.begin_step()
        deltas = self._step_overlapping() if self.backend.overlaps else self._step_alone()
        if events := self.cache.blocks.events:
            events.flush()
        return deltas

    def reset_cache(self, tenant: str, *, tiers: bool) -> tuple[int, list[Future[int]]]:
        """As `KVCache.reset`."""
        num_dropped, erasures = self.cache.reset(tenant, tiers=tiers)
        self._speculator.forget(tenant)
        for sequence in (*self.scheduler.running, *self.scheduler.shares.waiting):
            if sequence.drafter and sequence.group.request.tenant == tenant:
                sequence.drafter.leave_history()
        self.meter.count_reset(tenant, num_dropped)
        self._update_gauges()
        return num_dropped, erasures

    def close(self) -> None:
        """Abort what is unfinished, and store what is not stored yet."""
        for request in list(self._groups):
            self.abort(request)
        self.cache.close()
        self.meter.close()

    def check(self) -> None:
        shares = self.scheduler.shares
        self.cache.check([one.kv for one in shares.running], [one.kv for one in shares.waiting])
        shares.check()

    def _limits(self, options: CacheOptions) -> tuple[int, int]:
        return self.cache.limits(options, self.config.max_model_len)

    def _end_tokens(self, request: Request) -> frozenset[int]:
        ends = () if request.params.ignore_eos and not request.grammar else self.config.eos_token_ids
        return frozenset(token for token in ends if token < self.config.vocab_size)

    def _schedule(self, deltas: list[Delta], stall: float = 0, *, is_ahead: bool = False) -> list[Chunk[Sequence]]:
        """`deltas` gets those of the requests that fail."""
        if self._masker.is_busy:
            self._masker.collect()
        self.scheduler.allocate()
        shares = self.scheduler.shares
        if failures := self.cache.blocks.failures:
            failed = (one for one in (*shares.waiting, *shares.running) if one.kv.table in failures)
            deltas += self._fail({one.group.request: failures[one.kv.table] for one in failed})
            failures.clear()
        chunks = self.scheduler.schedule(stall)
        if is_ahead and not chunks:
            return chunks
        if chunks or deltas or self._masker.is_busy:
            self.pause = 0 if chunks or deltas else PATIENCE_SECONDS / 4
        else:
            self.pause = math.inf if self._groups and shares.are_all_paused else self.cache.use_idle_time(self.has_work)
        self._update_gauges()
        scheduled = {chunk.sequence: chunk.num_known for chunk in chunks}
        self.meter.count_schedule((one.group.request, one.kv, scheduled.get(one, 0)) for one in shares.running)
        if chunks:
            self.meter.lap("schedule")
        return chunks

    def _prepare(self, chunks: list[Chunk[Sequence]], drawing: Mapping[Sequence, int] | None = None) -> Batch:
        batch = Batch(chunks, drawing)
        if spare := self.cache.blocks.spare_blocks():
            batch.step = batch.step._replace(spare_blocks=spare)
        self.meter.lap("prepare")
        return batch

    def _submit(self, batch: Batch) -> _Submitted:
        start, pending = self.cache.blocks.clock(), self.backend.submit(batch.step)
        return _Submitted(batch, pending, Launch(start, self.cache.blocks.clock() - start))

    def _take_result(self, batch: Batch, pending: Pending, deltas: list[Delta], launch: Launch | None = None) -> bool:
        """False if the step has failed. Nothing of it is recorded then, so none of its rows can be found again."""
        try:
            result = pending.result()
        except StepMemoryError as error:
            deltas += self._fail({one.group.request: error for one, _, _ in batch.chunks if one.is_running})
            return False
        self.meter.count_model(batch.step, result, launch)
        deltas += self._hand_out(batch, result)
        self._update_gauges()
        self.meter.end_step(batch.step)
        return True

    def _step_alone(self) -> list[Delta]:
        deltas: list[Delta] = []
        start = self.cache.blocks.clock()
        if chunks := self._schedule(deltas):
            batch = self._prepare(chunks)
            if self._take_result(batch, self.backend.submit(batch.step), deltas):
                self.scheduler.estimator.observe(Work.of(batch.step), self.cache.blocks.clock() - start)
        return deltas

    def _step_overlapping(self) -> list[Delta]:
        """The next step is submitted before this one's result is waited for.

        host     | plan 2 |  wait  | record 1, plan 3 |  wait  | record 2, plan 4 |
        backend  |     step 1      |          step 2           |      step 3 ...
        """
        deltas: list[Delta] = []
        clock, stall = self.cache.blocks.clock, statistics.median_low(self._stalls)
        if not self._ahead:
            if not (chunks := self._schedule(deltas, stall)):
                return deltas
            self._ahead = self._submit(self._prepare(chunks))
        (batch, pending, launch), planning = self._ahead, clock()
        with batch.counted_as_done() as drawing:
            chunks = [] if drawing is None else self._schedule(deltas, stall, is_ahead=True)
            self._ahead = ahead = self._submit(self._prepare(chunks, drawing)) if chunks else None
        planned = clock()
        has_run = self._take_result(batch, pending, deltas, launch)
        if ahead and ahead.batch.step.draws_later:
            self._masker.collect()
            self.backend.draw(ahead.batch.with_draws())
        if has_run:
            self.scheduler.estimator.observe(Work.of(batch.step), self.meter.model_seconds)
            if ahead:
                self._stalls.append(planned - planning + clock() - self.meter.model_end)
        return deltas

    def _hand_out(self, batch: Batch, result: StepResult) -> list[Delta]:
        """A sequence may have ended since the step was submitted."""
        broken = {}
        for sequence, _, draft in (batch.chunks[at] for at in result.out_of_range):
            if sequence.is_running and draft:  # a wrong guess may be to blame, so it tries again without any
                sequence.drafter = None
                self.scheduler.preempt(sequence)
            elif sequence.is_running:
                broken[sequence.group.request] = KVRangeError()
        deltas = []
        for chunk, first_token, first_draw, num_scored in zip(
            batch.chunks, batch.first_tokens, batch.first_draws, batch.num_scored, strict=True
        ):
            group = chunk.sequence.group
            if group.request in broken or not chunk.sequence.is_running or chunk.sequence in batch.dropped:
                continue
            for draw in range(first_draw, first_draw + num_scored):
                group.prompt_logprobs.add(result, draw)
            gates = None if result.gate_logits is None else result.gate_logits[first_token:]
            if delta := self._absorb(chunk, result, first_draw + num_scored, gates):
                deltas.append(delta)
        return deltas + self._fail(broken)

    def _fail(self, errors: Mapping[Request, KvtideError]) -> list[Delta]:
        for request in errors:
            self.abort(request)
        return [Delta(request, 0, [], "", None, None, 0, None, error) for request, error in errors.items()]

    def _absorb(self, chunk: Chunk[Sequence], result: StepResult, draw: int, gates: Floats | None) -> Delta | None:
        sequence, num_known, draft = chunk
        group, params, kv, request = sequence.group, sequence.params, sequence.kv, sequence.group.request
        known_end = kv.num_computed + num_known
        if known_end < len(sequence.tokens):
            self.cache.advance(kv, known_end, 0, gates)
            return None

        if group.cached_tokens is None:
            group.cached_tokens = group.unfinished[0].kv.table.num_reused
            self.meter.count_prompt(request, group.unfinished[0].kv.table)
        is_first = known_end == sequence.prompt_len
        scores = group.prompt_logprobs if is_first and params.prompt_logprobs is not None else None
        logprobs = None if params.num_logprobs is None else Logprobs(params.num_logprobs)
        delta = Delta(request, sequence.index, [], "", logprobs, scores, group.cached_tokens, None)
        if params.max_tokens == 0:
            delta.finish_reason = "length"
        else:
            self._accept(sequence, draft, result, draw, delta)
        if reader := sequence.reader:
            delta.pieces, delta.reasoning_tokens = reader.take()
        if delta.finish_reason and sequence.text:
            delta.stop_string = sequence.text.stop_string
        self.cache.advance(kv, known_end, max(0, len(delta.tokens) - 1), gates)
        if request.forced and result.logits is not None:
            delta.prediction = Prediction(result.logits[draw], self.cache.held_by(kv), kv.mean_rows)
        sequence.last_token_time = self.meter.count_tokens(
            request, len(delta.tokens), len(draft), sequence.last_token_time
        )
        if delta.finish_reason:
            sequence.remember()
            self.cache.finish(kv)
            group.unfinished.remove(sequence)
            self.meter.count_finish(request, kv, sequence.index, delta.finish_reason, is_last=not group.unfinished)
            self.scheduler.remove(sequence, "finished")
            if not group.unfinished:
                del self._groups[request]
        elif sequence.guide:
            self._masker.follow(
                sequence.guide, [*delta.tokens], sequence.guess_freely(), sequence.max_draft, request.tenant
            )
        return delta

    def _accept(self, sequence: Sequence, draft: list[int], result: StepResult, first: int, delta: Delta) -> None:
        """Take draws for as long as they follow the draft: each is then what a step of its own would have drawn."""
        for at, guess in enumerate((*draft, None), first):
            token = result.tokens.item(at)
            delta.tokens.append(token)
            if delta.logprobs is not None:
                (delta.logprobs.add_asked if sequence.params.logprob_token_ids else delta.logprobs.add)(result, at)
            text, delta.finish_reason = sequence.append(token)
            delta.text += text
            if delta.finish_reason or token != guess:
                break

    def _update_gauges(self) -> None:
        self.meter.set_gauges(len(self.scheduler.running), self.scheduler.shares.num_waiting)
