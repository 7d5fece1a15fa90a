"""An engine in this process, made with nothing but NumPy and torch."""

import time
from dataclasses import dataclass, field

from kvtide.engine.config import EngineConfig
from kvtide.engine.core import Engine
from kvtide.engine.request import Request
from kvtide.kv.blocks import BlockManager
from kvtide.kv.cache import KVCache
from kvtide.kv.retention import Policies
from kvtide.kv.retention.snapkv import SnapKV
from kvtide.kv.retention.window import Window
from kvtide.kv.table import CacheOptions
from kvtide.sampling_params import SamplingParams

STEP_TOKENS = 2048  # a server's default on a GPU


@dataclass
class Reply:
    """Its times are seconds since its batch was sent."""

    first: float = 0
    last: float = 0
    num_tokens: int = 0
    num_cached: int = 0
    tokens: list = field(default_factory=list)  # with the logprobs, if those were asked for
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)


class EngineClient:
    route = "through the engine"

    def __init__(self, backend, tiers=None, **settings):
        config = backend.model.config
        policies = Policies(
            layout=config.groups[0].layout,
            block=backend.layout.block,
            trained_length=config.max_positions,
            offered={Window.name: Window(), SnapKV.name: SnapKV()},
        )
        blocks = BlockManager(backend.blocks.num_blocks, tiers=tiers)
        settings = {"max_model_len": config.max_positions, "max_num_batched_tokens": STEP_TOKENS} | settings
        cache = KVCache(blocks, backend, policies, context=config.max_positions)
        self.engine = Engine(EngineConfig(vocab_size=config.vocab_size, **settings), backend, cache)

    def add(self, prompt, kv_cache=None, cache_salt="", **params):
        sampling, options = SamplingParams(ignore_eos=True, **params), CacheOptions(**kv_cache or {})
        self.engine.add(request := Request(prompt, sampling, cache_salt=cache_salt, kv_cache=options))
        return request

    def complete(self, bodies):
        """All at once. Each has the fields of a request to /v1/completions."""
        start, engine = time.perf_counter(), self.engine
        replies = {self.add(**body): Reply() for body in bodies}
        while engine.has_work:
            deltas, now = engine.step(), time.perf_counter() - start
            for delta in deltas:
                if delta.error:
                    raise delta.error
                reply = replies[delta.request]
                reply.first, reply.last, reply.num_cached = reply.first or now, now, delta.cached_tokens
                reply.num_tokens += len(delta.tokens)
                reply.tokens += delta.tokens
                reply.logprobs += [entry.logprob for entry in delta.logprobs or ()]
                reply.prompt_logprobs += [entry.logprob for entry in delta.prompt_logprobs or ()]
            if engine.pause:
                time.sleep(1e-4)  # for a tier's threads
        return list(replies.values())

    def forget(self):
        """What the pool has cached."""
        self.engine.reset_cache("", tiers=False)
