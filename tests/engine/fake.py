"""A backend whose every answer depends on every row of the context, and the means to drive an engine on it."""

import hashlib
import itertools
import random
import zlib
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from kvtide.backends.reference_sampling import sample
from kvtide.contract.layout import BLOCK_TOKENS, BlockLayout, CacheLayout, GroupLayout, blocks_for
from kvtide.engine.config import EngineConfig
from kvtide.engine.core import Engine
from kvtide.engine.request import Request
from kvtide.engine.scheduling.costs import StepCosts
from kvtide.kv.blocks import BlockManager
from kvtide.kv.cache import KVCache
from kvtide.kv.retention import NO_POLICIES
from kvtide.sampling_params import SamplingParams
from tests.engine.fake_heads import VOCAB_SIZE, HeadsBackend, Overlapping, describe_budget
from tests.engine.fake_hybrid import MIXES, HybridBackend

LAYOUT = BlockLayout(num_layers=1, num_kv_heads=1, head_dim=4)
FREE_ROWS = StepCosts(1e-3, (1e-9,))  # under which every step is as full as it may be
_LEVELS = ((np.arange(256) - 128) / 37).astype(np.float16)


class FakeBackend(Overlapping):
    """A row names its token, its position and the rows before it, so one wrong page changes all that follows.

    The next token in the vocabulary is usually the likeliest, which gives drafts both hits and misses.
    """

    weight_bytes = 0
    weight_format = "fake"

    def __init__(self, num_blocks):
        super().__init__(CacheLayout((GroupLayout(LAYOUT),)), None, num_blocks)
        self.pool[:] = np.nan
        self._rows = self.pool.reshape(num_blocks * BLOCK_TOKENS, -1)

    def run(self, step):
        assert len(set(step.slots.tolist())) == len(step.slots), "two tokens share a slot"
        contexts, first_block = [], 0  # for each token, the slots that it attends to
        for num_tokens, num_rows in zip(step.token_counts.tolist(), step.row_counts.tolist(), strict=True):
            entries, offsets = np.divmod(np.arange(num_rows), BLOCK_TOKENS)
            slots = step.block_tables[first_block + entries] * BLOCK_TOKENS + offsets
            first_block += blocks_for(num_rows)
            history = zlib.crc32(self._rows[slots[: num_rows - num_tokens]])
            for row in range(num_rows - num_tokens, num_rows):
                at = len(contexts)
                name = b"%d %d %d" % (step.tokens[at], step.positions[at], history)
                identity = hashlib.md5(name + describe_budget(step, at)).digest()
                self._rows[step.slots[at]] = _LEVELS[list(identity[: self._rows.shape[1]])]
                history = zlib.crc32(self._rows[slots[row]], history)
                contexts.append(slots[: row + 1])
        assert first_block == len(step.block_tables)
        logits = [self._logits(step.tokens[at], contexts[at]) for at in step.draws["token_index"]]
        return sample(np.array(logits, np.float32).reshape(-1, VOCAB_SIZE), step.draws, step.edits, step.masks)

    def _logits(self, token, slots):
        context = self._rows[slots]
        assert not np.isnan(context).any(), "a row was read before it was written"
        logits = np.frombuffer(hashlib.sha256(context).digest(), np.uint8, VOCAB_SIZE) / 64
        logits[(token + 1) % VOCAB_SIZE] += 3.2
        return logits


def make_backend(num_blocks, policies, mix=None):
    if mix:
        backend = HybridBackend(num_blocks, MIXES[mix])
    else:
        backend = FakeBackend(num_blocks) if policies is NO_POLICIES else HeadsBackend(num_blocks)
    backend.mix = mix
    return backend


def make_cache(blocks, backend, policies, **options):
    policies = replace(policies, block=backend.layout.block) if policies is not NO_POLICIES else policies
    return KVCache(blocks, backend, policies, context=4096, **options)


def make_engine(
    num_blocks=64, *, prefix_caching=True, policies=NO_POLICIES, overlaps=False, mix=None, costs=FREE_ROWS, **config
):
    """Its policy goes by `costs`, or with None by what it measures."""
    config = EngineConfig(**{"vocab_size": VOCAB_SIZE, "max_model_len": 4096} | config)
    # Eviction and the thrash guard go by time, and a run must be the same however busy the machine is.
    cache = BlockManager(num_blocks, prefix_caching=prefix_caching, clock=itertools.count(0, 1e-4).__next__)
    backend = make_backend(num_blocks, policies, mix)
    backend.overlaps = overlaps
    engine = Engine(config, backend, make_cache(cache, backend, policies))
    return fix_costs(engine, costs) if costs else engine


def fix_costs(engine, costs=FREE_ROWS):
    """So that what it drafts and how it splits a step depend on no timing."""
    engine.scheduler.estimator = SimpleNamespace(costs=costs, observe=lambda work, seconds: None)
    return engine


def text(length, seed=0):
    """Tokens that share no block with those of another seed."""
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def ask(prompt, max_tokens=4, **fields):
    """A greedy request with logprobs. `fields` are those of Request and SamplingParams."""
    own = {name: fields.pop(name) for name in fields.keys() & Request.__dataclass_fields__.keys()}
    return Request(
        prompt, SamplingParams(**{"max_tokens": max_tokens, "temperature": 0, "logprobs": 0} | fields), **own
    )


class Client:
    """Steps an engine, checks it after each step, and keeps what comes out."""

    def __init__(self, engine):
        self.engine = engine
        self.deltas = defaultdict(list)
        self.finish_order = []

    def add(self, *requests):
        for request in requests:
            self.engine.add(request)

    def step(self, count=1):
        for _ in range(count):
            for delta in self.engine.step():
                self.deltas[delta.request].append(delta)
                if delta.finish_reason:
                    self.finish_order.append(delta.request)
            self.engine.check()

    def run(self, *requests):
        self.add(*requests)
        for _ in range(20_000):
            if not self.engine.has_work:
                return self
            self.step()
        raise AssertionError("the engine makes no progress")

    def answer(self, request):
        """For each sample, its (token, logprob, top) triples."""
        deltas = self.deltas[request]
        return [
            [entry for delta in deltas if delta.index == index for entry in delta.logprobs or ()]
            for index in range(request.params.n)
        ]

    def tokens(self, request, index=0):
        return [entry.token for entry in self.answer(request)[index]]

    def cached_tokens(self, request):
        return self.deltas[request][0].cached_tokens

    def solo(self, request):
        return solo(request, self.engine.cache.policies, self.engine.backend.mix)

    def is_right(self, request):
        return self.answer(request) == self.solo(request).answer(request)


def solo(request, policies=NO_POLICIES, mix=None):
    """The request run cold, alone, in one chunk and with nothing shared."""
    length = len(request.prompt) + request.params.max_tokens
    options = {"prefix_caching": False, "max_num_seqs": 1, "max_num_batched_tokens": length}
    engine = make_engine(
        3 * blocks_for(length) + 4 if mix else blocks_for(length), policies=policies, mix=mix, **options
    )
    return Client(engine).run(request)
