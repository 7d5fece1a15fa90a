"""A reply's logprobs through the engine are equal to the bit, however its tokens came to be computed."""

import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np

from kvtide.backends.torch.backend import Options, TorchBackend
from kvtide.backends.torch.blocks.buffer import BlockBuffer
from kvtide.kv.offload.offloader import Offloader
from kvtide.kv.tiers import open_tier
from kvtide.models.layers import ExpertsSpec, LayerSpec
from tests.gpu.check import ABSENT, hybrids
from tests.gpu.check.measure import dtype_for
from tests.gpu.check.rig import FORMATS, LLAMA_8B, TINY, large_model, small_model, vary
from tests.gpu.check.serving.engine import EngineClient

NEW_TOKENS = 6
# A CPU's BLAS rounds a row by its place, and a row's codes may then fall the other way.
CPU_TOLERANCES = {"float16": 0.01, "int8": 0.05, "k8v4": 0.3, "int4": 0.3}
_EXPERTS = ExpertsSpec(16, 4, 256, True, (("router", "gate_ups", "downs"),))


def checks(device):
    # An 8B model's heads, so that the timings find their attention compiled.
    dense = vary(LLAMA_8B, num_layers=2, vocab_size=4000, hidden_size=1024, size=2816) if device.is_gpu else TINY
    mixture = replace(dense, layers=(LayerSpec(dense.layers[0].mixer, _EXPERTS),) * 2)
    cases = {f"dense, {each}": (dense, each) for each in FORMATS}
    cases |= {"experts": (mixture,), "packed weights": (dense, "float16", "int4")}
    cases |= {"packed experts": (mixture, "float16", "int8")}
    cases |= {f"a hybrid with {name}": (config,) for name, config in hybrids.MODELS.items()}
    for name, case in cases.items():
        yield f"equal logprobs, {name}", partial(check_small, device, *case)
    yield "equal logprobs, under a read budget", partial(check_small, device, dense, read_budget=128)
    if device.is_gpu:  # a library chooses its order of sums by a matrix's shape
        yield "equal logprobs, two layers of an 8B model", partial(check_large, device)


def check_small(device, config, page_format="float16", quantization=None, read_budget=0):
    check(small_model(config, device, dtype_for(device), page_format, quantization), read_budget)


def check_large(device):
    check(large_model(vary(LLAMA_8B, num_layers=2), device, dtype_for(device)))


def check(model, read_budget=0):
    """Names every way that differs, not only the first."""
    ways = _Ways(model, read_budget)
    tolerance = 0 if model.device.is_gpu else CPU_TOLERANCES[model.layout.block.format]
    faults = []
    for name, replies in ways.all():
        for body, alone, (tokens, logprobs) in zip(ways.bodies, ways.alone, replies, strict=True):
            errors = np.abs(np.subtract(logprobs, alone.logprobs))
            if len(wrong := np.flatnonzero(~(errors <= tolerance) | np.not_equal(tokens, alone.tokens))):
                faults.append(f"{name}: token {wrong[0]} after {len(body['prompt'])}, by {errors[wrong[0]]:.2g}")
    assert not faults, "these differ from the request alone:\n" + "\n".join(faults)


class _Ways:
    """One backend, and a new engine for each way."""

    def __init__(self, model, read_budget):
        is_gpu, self._random, self._model = model.device.is_gpu, np.random.default_rng(0), model
        # The longest is split when it decodes alone. Replies cross the end of a block, and of any span.
        lengths = (4093, 2051, 1021, 509, 190, 61, 40) if is_gpu else (190 if read_budget else 61, 40)
        self.bodies = [
            self._body(length, NEW_TOKENS, logprobs=0, seed=at, temperature=at % 2 * is_gpu, top_p=0.9)
            | {"kv_cache": {"read_budget": read_budget}}
            for at, length in enumerate(lengths)
        ]
        # They leave a few at a time, so that the batch passes through the sizes of several graphs.
        self._crowd = [self._body(1 + at % 7, 2 + at % 12) for at in range(40 if is_gpu else 2)]
        layout = model.layout
        self._num_blocks = (len(layout.groups) + 1) * (sum(lengths) // 32 + 60) + 200 * layout.state.num_blocks
        options = Options(graph_tokens=64 if is_gpu else 2, has_sketches=bool(read_budget))
        self._backend, self._skips = TorchBackend(model, self._num_blocks, options), bool(read_budget)
        self._first = self._client()
        self.alone = [self._first.complete([body])[0] for body in self.bodies]

    def all(self):
        yield "cached", self._complete(self._first, is_cached=True)
        yield "batched", self._complete(self._client(), self._crowd)
        yield "chunked", self._complete(self._client(max_num_batched_tokens=37))
        yield "drafted", self._drafted()
        if not self._skips:  # a prompt reads all its rows
            yield "as a prompt", self._as_prompts()
        yield "restored from memory", self._restored(None)
        if "xxhash" not in ABSENT:
            with TemporaryDirectory() as folder:
                yield "restored from a disk", self._restored(folder)

    def _body(self, length, max_tokens, **fields):
        prompt = self._random.integers(self._model.config.vocab_size, size=length).tolist()
        return {"prompt": prompt, "max_tokens": max_tokens, **fields}

    def _client(self, **options):
        self._spoil()
        return EngineClient(self._backend, **options)

    def _spoil(self):
        """Or a block that was never written could still hold the right rows."""
        pool = self._backend.blocks
        pool.drain()
        pool.storage.fill_(255)
        pool.drain()

    def _complete(self, client, crowd=(), is_cached=False):
        replies = client.complete([*crowd[::2], *self.bodies, *crowd[1::2]])[len(crowd[::2]) :][: len(self.bodies)]
        assert all(bool(reply.num_cached) == is_cached for reply in replies), [each.num_cached for each in replies]
        return [(reply.tokens, reply.logprobs) for reply in replies]

    def _drafted(self):
        """A reply is guessed from the same one before it, as far as the engine finds that to pay."""
        client, replies = self._client(speculate=4), []
        for body in self.bodies:
            *_, reply = (client.complete([body | {"cache_salt": "own"}])[0] for _ in range(2))
            replies.append((reply.tokens, reply.logprobs))
        return replies

    def _as_prompts(self):
        """What was decoded is prefilled, as after a preemption or in a conversation's next turn."""
        bodies = [
            {"prompt": body["prompt"] + alone.tokens, "max_tokens": 1, "prompt_logprobs": 0}
            for body, alone in zip(self.bodies, self.alone, strict=True)
        ]
        replies = zip(self.alone, self._client().complete(bodies), strict=True)
        return [(alone.tokens, reply.prompt_logprobs[-NEW_TOKENS:]) for alone, reply in replies]

    def _restored(self, folder):
        pool, layout = self._backend.blocks, self._model.layout
        if not folder:
            pool.savers[0] = partial(pool.save_block, BlockBuffer(self._model.device, layout, 2 * self._num_blocks))
        tier = open_tier(f"{folder or 'memory://'}?size={max(2**24, 2 * self._num_blocks * layout.block_bytes)}")
        tiers = Offloader([tier], layout, pool, compute_guess=1)
        tiers.compute_per_block.fixed = 100  # so that loading always wins
        client = self._client(tiers=tiers)
        with closing(client.engine):
            for body in self.bodies:
                client.complete([body | {"max_tokens": 1}])
                while tiers.writers[0].num_queued:  # the check's own limit ends this
                    client.engine.step()
                    time.sleep(0.001)
            client.forget()
            self._spoil()
            replies = self._complete(client, is_cached=True)
        pool.savers.clear()
        return replies
