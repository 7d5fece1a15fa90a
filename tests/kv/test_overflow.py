"""Sequences that outgrow the pool, on the fake backend. `tests/test_overflow.py` has the real file."""

import errno
import os

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.engine.config import EngineConfig
from kvtide.engine.core import Engine
from kvtide.kv.offload.offloader import Offloader
from kvtide.kv.offload.overflow import OverflowManager
from kvtide.kv.retention import NO_POLICIES
from kvtide.kv.table import CacheOptions
from kvtide.support.errors import DiskFullError, InvalidRequestError, StepMemoryError
from tests.engine import test_state_machine as machines
from tests.engine.fake import VOCAB_SIZE, Client, ask, make_backend, make_cache, text
from tests.kv.rig import SECONDS_PER_TOKEN, ManualWorkers, Rig, Store


class OverflowRig(Rig):
    """Its disk has room for `disk_blocks`, and what is given back to it is lost."""

    def __init__(self, *tiers, num_blocks=8, overflow_blocks=40, prefix_caching=True, policies=NO_POLICIES, **config):
        self.now, self.jobs, self.held = 0.0, [], set()
        self.disk_blocks, self.file_blocks = overflow_blocks, 0
        backend = make_backend(num_blocks + overflow_blocks, policies, config.pop("mix", None))
        backend.overlaps = config.pop("overlaps", False)
        self._file = backend.pool[num_blocks:]
        clock, workers = lambda: self.now, lambda name, count: ManualWorkers(name, self.jobs)
        self.offloader = None
        if tiers:
            guess = BLOCK_TOKENS * SECONDS_PER_TOKEN
            self.offloader = Offloader(tiers, backend.layout, backend, guess, clock=clock, start_workers=workers)
        self.cache = OverflowManager(
            num_blocks,
            overflow_blocks,
            self._resize,
            caches_pages=True,
            prefix_caching=prefix_caching,
            tiers=self.offloader,
            clock=clock,
        )
        defaults = {"vocab_size": VOCAB_SIZE, "max_model_len": 4096}
        cache = make_cache(self.cache, backend, policies, warming=config.pop("kv_warming", False))
        Client.__init__(self, Engine(EngineConfig(**defaults | config), backend, cache))
        self.errors, self.engine.step = {}, self._step_apart_from_errors
        self._run, backend.run = backend.run, self._run_and_spoil_the_spare

    def _run_and_spoil_the_spare(self, step):
        self.spare = [*step.spare_blocks]
        self.engine.backend.pool[self.spare] = np.nan
        return self._run(step)

    def _resize(self, num_blocks):
        if num_blocks > max(self.disk_blocks, self.file_blocks):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        assert np.isnan(self._file[self.file_blocks :]).all(), "a block was written before it was reserved"
        self._file[num_blocks:] = np.nan
        self.file_blocks = num_blocks

    def _step_apart_from_errors(self):
        """But those of a step without memory, which the state machines look for among the deltas."""
        deltas = Engine.step(self.engine)
        apart = [delta for delta in deltas if delta.error and not isinstance(delta.error, StepMemoryError)]
        self.errors |= {delta.request: delta.error for delta in apart}
        return [delta for delta in deltas if delta not in apart]

    def in_pool(self):
        """For each block of the first runner, whether it is in the pool."""
        return [block < self.cache.num_blocks for block in self.engine.scheduler.running[0].kv.table.blocks]


@pytest.mark.parametrize("options", [{}, {"speculate": 5}, {"prefix_caching": False}, {"num_blocks": 1}])
@pytest.mark.parametrize(("length", "max_tokens"), [(1000, 70), (200, 400)])
def test_samples_that_outgrow_the_pool_answer_as_in_a_large_one(options, length, max_tokens):
    OverflowRig(**options).ask(text(length), max_tokens, n=2, temperature=0.7, seed=1)


def test_requests_that_fit_the_pool_never_touch_the_overflow():
    rig = OverflowRig().run(*(ask(text(200, seed), 56) for seed in range(3)))
    assert rig.file_blocks == 0


@pytest.mark.parametrize(("length", "steps"), [(1000, 10), (250, 150)])
def test_a_long_sequence_keeps_its_newest_blocks_in_half_the_pool_and_lets_short_ones_by(length, steps):
    rig, long, short = OverflowRig(), ask(text(length), 300), ask(text(40, 1), 4)
    rig.add(long)
    rig.step(steps)
    assert sum(rig.in_pool()) == 4
    assert all(rig.in_pool()[-4:])
    rig.run(short)
    assert rig.finish_order == [short, long]
    assert rig.engine.stats.preemptions == 0


def test_a_long_sequence_that_skips_pages_lends_its_share_and_every_empty_block():
    rig = OverflowRig(num_blocks=16)
    rig.ask(text(500, 2))  # its cached blocks fill the pool
    long, short = ask(text(1000), 300, kv_cache=CacheOptions(read_budget=128)), ask(text(300, 1), 4)
    rig.add(long)
    rig.step(50)
    assert (sum(rig.in_pool()), len(rig.spare)) == (3, 5)
    rig.run(short)
    assert rig.finish_order[1:] == [short, long]
    assert rig.engine.stats.preemptions == 0
    rig.ask(text(1000))
    assert not rig.spare


def test_a_long_conversation_returns_to_its_cached_blocks_until_another_needs_their_room():
    rig = OverflowRig(overflow_blocks=30)
    assert [rig.ask(text(1000, seed)) for seed in (0, 0, 1, 1)] == [0, 992, 0, 992]
    assert rig.ask(text(1000)) < 100
    assert rig.ask(text(1000)[:100]) == 96


def test_a_long_prompt_goes_to_a_tier_and_comes_back_from_it():
    store = Store()
    OverflowRig(store).ask(text(1000), 200)
    assert len(store) == 1199 // BLOCK_TOKENS
    assert OverflowRig(store).ask(text(1000)) == 992


def test_the_cap_refuses_a_longer_prompt_and_ends_a_longer_reply():
    rig = OverflowRig(overflow_blocks=4)
    with pytest.raises(InvalidRequestError, match=r"holds 384 tokens but this prompt has 385.*--kv-overflow-bytes"):
        rig.add(ask(text(385)))
    request = ask(text(300), 500)
    assert len(rig.run(request).tokens(request)) == 85
    assert rig.deltas[request][-1].finish_reason == "length"


@pytest.mark.parametrize(("length", "max_tokens"), [(1000, 1), (200, 500)])
def test_a_full_disk_fails_only_the_request_that_needs_it(length, max_tokens):
    rig = OverflowRig()
    rig.disk_blocks = 5
    long, short = ask(text(length), max_tokens, n=2), ask(text(50, 1), 100)
    rig.run(short, long)
    assert isinstance(rig.errors[long], DiskFullError)
    assert "No space left on device" in str(rig.errors[long])
    assert rig.is_right(short)
    rig.ask(text(13 * BLOCK_TOKENS, 2))  # all that the pool and the disk have
    rig.disk_blocks = 40
    rig.ask(text(length), max_tokens)


@pytest.mark.parametrize("ending", ["uncached", "reset", "closed"])
def test_the_disk_gets_its_space_back(ending):
    rig = OverflowRig(prefix_caching=ending != "uncached")
    rig.ask(text(1000))
    assert rig.file_blocks >= 24
    if ending == "reset":
        assert rig.engine.reset_cache("", tiers=False)[0] == 31
    rig.engine.close() if ending == "closed" else rig.step()
    assert rig.file_blocks == 0


class Overflowing:
    """The pool is smaller than most sequences, and the disk fills and empties."""

    def start_overflow(self, config, num_blocks, extra, *tiers, **options):
        config = self.sized(config | {"num_blocks": num_blocks})
        self.begin(OverflowRig(*tiers, **config, overflow_blocks=5 + extra, **options))

    def teardown(self):
        super().teardown()
        assert not self.client or self.engine.cache.blocks.overflow_held == 0


sizes = {"config": machines.configs, "num_blocks": st.integers(1, 5), "extra": st.sampled_from([0, 1, 9])}


class OverflowMachine(Overflowing, machines.EngineMachine):
    @initialize(**sizes, prefix_caching=st.sampled_from([True, True, False]))
    def start(self, config, num_blocks, extra, prefix_caching):
        self.start_overflow(config, num_blocks, extra, prefix_caching=prefix_caching)

    @rule(blocks=st.sampled_from([0, 2, 5, 99]))
    def change_the_disk(self, blocks):
        self.client.disk_blocks = blocks

    def check_answer(self, request):
        if request in self.client.errors:
            self.aborted.add(request)
        super().check_answer(request)


class CompactingOverflowMachine(OverflowMachine, machines.Compacting):
    """Compacted sequences start from blocks in the overflow, and compete with long ones for the pool."""

    @initialize(**sizes | {"num_blocks": st.integers(3, 5)})
    def start(self, config, num_blocks, extra):
        self.start_overflow(config, num_blocks, extra, policies=self.policies)


class OverflowTierMachine(Overflowing, machines.TierMachine):
    @initialize(**sizes, is_lossy=st.booleans(), kv_warming=st.booleans())
    def start(self, config, num_blocks, extra, is_lossy, kv_warming):
        self.is_lossy = is_lossy
        self.stores = self.fill_stores()
        self.start_overflow(config, num_blocks, extra, *self.stores, kv_warming=kv_warming)


class HybridOverflowMachine(machines.Hybrid, OverflowMachine):
    mixes = machines.WITH_FULL_LAYERS


TestHybridOverflow = HybridOverflowMachine.TestCase
TestOverflow, TestOverflowWithTiers = OverflowMachine.TestCase, OverflowTierMachine.TestCase
TestOverflowWithCompaction = CompactingOverflowMachine.TestCase
machines.configure(TestOverflow, TestOverflowWithTiers, TestOverflowWithCompaction, TestHybridOverflow)
