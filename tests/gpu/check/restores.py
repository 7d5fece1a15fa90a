"""Blocks that have left the card, behind the engine: that they come back to the bit, and how soon."""

import math
import os
import tempfile
import threading
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import SkipTest
from unittest.mock import patch

import numpy as np
from numpy.testing import assert_array_equal

from kvtide.backends.overflow_file import OverflowFile
from kvtide.backends.torch.backend import Options, TorchBackend
from kvtide.backends.torch.blocks import staging
from kvtide.backends.torch.blocks.buffer import BlockBuffer
from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.engine.config import EngineConfig
from kvtide.engine.core import Engine
from kvtide.engine.request import Request
from kvtide.kv.blocks import BlockManager
from kvtide.kv.cache import KVCache
from kvtide.kv.offload.offloader import Offloader
from kvtide.kv.offload.overflow import OverflowManager
from kvtide.kv.offload.transfers.connector import IN_FLIGHT_BLOCKS
from kvtide.kv.read_budget import ReadPolicy
from kvtide.kv.table import CacheOptions
from kvtide.kv.tiers import open_tier
from kvtide.sampling_params import SamplingParams
from kvtide.support import host
from tests.gpu.check import ABSENT
from tests.gpu.check.rig import TINY, small_model

_DEADLINE_SECONDS = 100
_FOREVER = 1e4  # as the seconds that a block takes to compute, it makes a request wait for every load


def checks(device):
    yield "restoring from disk on many threads, to the bit", partial(check_disk, device)
    yield "the overflow in memory and in a file, to the bit", partial(check_overflow, device)
    yield "a read budget over the overflow, to the bit", partial(check_overflow, device, 128)
    yield "tiers beside an overflow in a file", partial(check_tiers_beside_a_file, device)


class Reply(NamedTuple):
    seconds: float
    cached_tokens: int
    logprobs: list[float]


class Server:
    """An engine that sleeps as a server's thread does. `tier` is a folder or "memory", and so is `overflow`."""

    def __init__(self, model, num_blocks, *, tier=None, overflow=None, read_budget=0, spare_cores=8, **options):
        if tier not in (None, "memory") and "xxhash" in ABSENT:
            raise SkipTest("for want of xxhash")
        layout, far_blocks = model.layout, 16 * bool(overflow)
        file = OverflowFile(overflow, far_blocks, layout.block_bytes) if overflow not in (None, "memory") else None
        options = Options(overflow_blocks=far_blocks, has_sketches=bool(read_budget), **options)
        self.backend = backend = TorchBackend(model, num_blocks, options, file)
        self.tiers, self._news, total = None, threading.Event(), num_blocks + far_blocks
        if tier == "memory":
            buffer = BlockBuffer(model.device, layout, total + IN_FLIGHT_BLOCKS)
            backend.blocks.savers[0] = partial(backend.blocks.save_block, buffer)
        if tier:
            url = "memory://" if tier == "memory" else Path(tier).as_uri()
            opened = open_tier(f"{url}?size={total * (layout.block_bytes + 64)}")
            self.tiers = Offloader([opened], layout, backend.blocks, _FOREVER, spare_cores=spare_cores)
            self.tiers.wake = self._news.set
        make = partial(OverflowManager, overflow_blocks=far_blocks, resize=file and file.resize)
        blocks = (make if overflow else BlockManager)(num_blocks, tiers=self.tiers)
        config = EngineConfig(
            vocab_size=model.config.vocab_size, max_model_len=total * BLOCK_TOKENS, max_num_batched_tokens=2048
        )
        reads = ReadPolicy(budget=read_budget or None)
        self.engine = Engine(config, backend, KVCache(blocks, backend, reads=reads))
        self.close = self.engine.close

    def ask(self, prompt, new_tokens=1, salt="", store=True):
        """Returns once the tier has all that it is to store."""
        params = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True, logprobs=0)
        start, deltas = time.perf_counter(), []
        self.engine.add(Request(prompt, params, cache_salt=salt, kv_cache=CacheOptions(store=store)))
        while self.engine.has_work:
            assert time.perf_counter() < start + _DEADLINE_SECONDS
            self._news.clear()
            deltas += self.engine.step()
            if self.engine.pause:
                self._news.wait(min(self.engine.pause, 1))
        seconds = time.perf_counter() - start
        for writer in self.tiers.writers if self.tiers else ():
            writer.call(lambda: None).result(_DEADLINE_SECONDS)
            while writer.num_queued:
                assert time.perf_counter() < start + _DEADLINE_SECONDS
                time.sleep(0.001)
        self.backend.blocks.drain()
        logprobs = [entry.logprob for delta in deltas for entry in delta.logprobs]
        assert len(logprobs) == new_tokens, deltas[-1].error
        return Reply(seconds, deltas[-1].cached_tokens, logprobs)

    def forget(self):
        """Only the tier has the prompts now. The pool holds NaN, so that a block that does not arrive shows."""
        self.engine.reset_cache("", tiers=False)
        pool, none = self.backend.blocks, np.empty(0, np.int64)
        pool.compute(partial(pool.storage.fill_, 255), none, np.arange(pool.num_blocks)).synchronize()

    def wait_for_every_load(self):
        self.tiers.compute_per_block.fixed = _FOREVER
        return self


def _prompt(length):
    return np.random.default_rng(length).integers(TINY.vocab_size, size=length).tolist()


def _records(folder):
    return sorted(Path(folder).rglob("*.kv"))


@patch.object(staging, "STAGING_BYTES", 6 * TINY.cache.block_bytes)
def check_disk(device, num_blocks=20):
    """The readers need each pinned buffer several times. A damaged block is computed again, and never used."""
    model, prompt = small_model(TINY, device), _prompt(num_blocks * BLOCK_TOKENS + 1)
    with tempfile.TemporaryDirectory() as folder, closing(Server(model, num_blocks + 2, tier=folder)) as server:
        server.wait_for_every_load().ask(prompt)
        cached, connector = server.ask(prompt, 3), server.tiers.connectors[0]
        connector.batch_blocks = 2
        for _ in range(2):
            server.forget()
            assert server.ask(prompt, 3)[1:] == (len(prompt) - 1, cached.logprobs)
        for path in _records(folder)[::9]:
            path.write_bytes(path.read_bytes()[:-64] + b"\xff" * 64)
        server.forget()
        mended = server.ask(prompt, 3)
        assert connector.counts["damaged"] == math.ceil(num_blocks / 9), connector.counts
        np.testing.assert_allclose(mended.logprobs, cached.logprobs, atol=0.02, equal_nan=False)


def check_overflow(device, read_budget=0):
    """The prompt is written there, and the reply moves further blocks there."""
    model, replies = small_model(TINY, device), []
    for num_blocks, overflow in ((12, None), (4, "memory"), (4, tempfile.gettempdir())):
        with closing(Server(model, num_blocks, overflow=overflow, read_budget=read_budget)) as server:
            replies.append(server.ask(_prompt(252), 7).logprobs)
    assert_array_equal(replies[2], replies[1], "a file beside memory")
    assert_array_equal(replies[1], replies[0], "memory beside no overflow")


def check_tiers_beside_a_file(device):
    model, prompt = small_model(TINY, device), _prompt(257)
    with tempfile.TemporaryDirectory() as folder:
        for tier in ("memory", folder):
            with closing(Server(model, 4, tier=tier, overflow=folder)) as server:
                server.wait_for_every_load().ask(prompt)
                cached = server.ask(prompt)
                server.forget()
                server.ask(_prompt(300), store=False)  # which overwrites the file
                server.forget()
                assert server.ask(prompt)[1:] == (256, cached.logprobs)


class FirstToken(NamedTuple):
    recomputed: float  # in seconds
    restored: float
    loaded_tokens: int  # in that restore; the cost model had the others computed
    uncached: float | None  # from a folder, once the files have been dropped from the page cache


def first_token(model, size, num_tokens, folder=None):
    """Of a prompt that a tier holds: one in `folder`, or else in memory. The least of a few runs each."""
    prompt = np.random.default_rng(0).integers(model.config.vocab_size, size=num_tokens + 1).tolist()
    options = {"tier": folder or "memory", "spare_cores": host.usable_threads(), "graph_tokens": 1}
    with closing(Server(model, blocks_for(num_tokens) + 2, **options)) as server:

        def ask(**options):
            server.forget()
            return server.ask(prompt, **options)

        ask()
        recomputed = ask(salt="another", store=False).seconds
        restored = min([ask() for _ in range(2 + size.repeats)][1:])
        drop_from_page_cache(folder)
        return FirstToken(recomputed, restored.seconds, restored.cached_tokens, ask().seconds if folder else None)


def drop_from_page_cache(folder):
    for path in _records(folder) if folder else ():
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
