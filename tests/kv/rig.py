"""An engine with tiers, on a clock and on workers that the test moves by hand."""

import math
from collections import Counter

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.engine.config import EngineConfig
from kvtide.engine.core import Engine
from kvtide.kv.blocks import BlockManager
from kvtide.kv.offload.offloader import Offloader
from kvtide.kv.retention import NO_POLICIES
from kvtide.kv.tiers import open_tier
from kvtide.kv.tiers.base import TierError
from tests.engine.fake import VOCAB_SIZE, Client, ask, make_backend, make_cache

SECONDS_PER_TOKEN = 0.001


class Store:
    """A real memory tier that outlives its engines, counts its calls, and fails or runs a hook when told to."""

    is_durable = True

    def __init__(self, options=""):
        self.tier = open_tier(f"memory://?{options}")
        self.calls = Counter()
        self.failing = set()
        self.after = {}  # a method's name, and a function of its first argument that runs before it returns

    def __getattr__(self, name):
        attribute = getattr(self.tier, name)
        if not callable(attribute):
            return attribute

        def call(*arguments):
            self.calls[name] += 1
            if name in self.failing:
                raise TierError(f"tier {self.name}: {name} failed")
            result = attribute(*arguments)
            if name in self.after:
                self.after[name](arguments[0])
            return result

        return call

    def __len__(self):
        return self.tier.usage().num_records

    def close(self):
        pass


class ManualWorkers:
    def __init__(self, name, jobs):
        self._name, self._jobs = name, jobs

    def submit(self, job, *, urgent=False):
        self._jobs.append((self._name, job))

    def close(self, seconds):
        while self._jobs:
            self._jobs.pop(0)[1]()
        return True


class Rig(Client):
    """Before each step, it runs the jobs that are not `held`: those of "kvtide-load" or "kvtide-store"."""

    def __init__(self, *tiers, num_blocks=64, batch_blocks=2, model="", policies=NO_POLICIES, mix=None, **config):
        self.now = 0.0
        self.jobs = []
        self.held = set()
        self.tiers = tiers
        backend = make_backend(num_blocks, policies, mix)
        backend.overlaps = config.pop("overlaps", False)
        self._run_step, backend.run = backend.run, self._run_timed
        self.offloader = Offloader(
            tiers,
            backend.layout,
            backend,
            BLOCK_TOKENS * SECONDS_PER_TOKEN,
            clock=lambda: self.now,
            start_workers=lambda name, count: ManualWorkers(name, self.jobs),
        )
        for connector in self.offloader.connectors:
            connector.batch_blocks = batch_blocks
        self.cache = BlockManager(num_blocks, model=model, tiers=self.offloader, clock=lambda: self.now)
        defaults = {"vocab_size": VOCAB_SIZE, "max_model_len": 4096}
        cache = make_cache(self.cache, backend, policies, warming=config.pop("kv_warming", False))
        super().__init__(Engine(EngineConfig(**defaults | config), backend, cache))

    def counts(self, level=0):
        return {outcome: count for outcome, count in self.offloader.connectors[level].counts.items() if count}

    def key(self, prompt, index, level=0):
        table = self.cache.open(prompt, "", "")
        return self.offloader.connectors[level].key(table.tenant, table.keys()[index])

    def work(self):
        while job := next((job for job in self.jobs if job[0] not in self.held), None):
            self.jobs.remove(job)
            job[1]()

    def step(self, count=1):
        for _ in range(count):
            self.work()
            super().step()
            is_stuck = self.engine.has_work and all(name in self.held for name, _ in self.jobs)
            if is_stuck and self.engine.pause and not self.engine.scheduler.shares.are_all_paused:
                assert self.engine.pause < math.inf, "the engine would sleep for ever"
                self.now += self.engine.pause + 1e-9

    def run(self, *requests):
        super().run(*requests)
        self.work()
        return self

    def ask(self, prompt, max_tokens=1, **fields):
        """Run one request, check its answer, and return how many of its tokens were cached."""
        request = ask(prompt, max_tokens, **fields)
        assert self.run(request).is_right(request)
        return self.cached_tokens(request)

    def pass_time(self, seconds, *, with_jobs=True):
        """Run as the engine's thread would. Without jobs, it can stand for the time that one of them takes."""
        end = self.now + seconds
        while self.now < end:
            Client.step(self)
            if with_jobs and self.jobs:
                self.work()
            else:
                self.now = max(self.now, min(end, self.now + self.engine.pause + 1e-9))

    def _run_timed(self, step):
        self.now += len(step.tokens) * SECONDS_PER_TOKEN
        self.last_step_end = self.now
        return self._run_step(step)


def stored(*prompts, options="", policies=NO_POLICIES, mix=None):
    """A tier that holds these prompts."""
    store = Store(options)
    Rig(store, num_blocks=160, policies=policies, mix=mix).run(*(ask(prompt, 1) for prompt in prompts))
    store.calls.clear()
    return store
