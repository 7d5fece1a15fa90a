"""Whatever happens, in whatever order: every block is accounted for, and every answer is that of a solo cold run."""

import os
from dataclasses import replace

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.control import current_build_context
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.kv.retention import NO_POLICIES
from kvtide.kv.snapshots.layout import SnapshotLayout
from kvtide.kv.table import CacheOptions
from kvtide.kv.tiers.base import Item
from kvtide.support.errors import StepMemoryError
from tests.engine.fake import VOCAB_SIZE, Client, ask, make_engine, text
from tests.engine.fake_heads import POLICIES, policies
from tests.engine.fake_hybrid import MIXES
from tests.kv.rig import Rig, stored
from tests.kv.router import follow

MAX_PROMPT, MAX_REPLY = 150, 40
DOCUMENTS = [text(MAX_PROMPT), text(64) + text(MAX_PROMPT - 64, 1), (list(range(VOCAB_SIZE)) * 7)[:MAX_PROMPT]]
WITH_FULL_LAYERS = tuple(mix for mix in MIXES if mix.startswith("full"))
lengths = st.sampled_from([1, 31, 32, 33, 64, 65, 96, 128, MAX_PROMPT]) | st.integers(1, MAX_PROMPT)
choices = st.integers(0, 11)
options = st.fixed_dictionaries(
    {
        "max_tokens": st.sampled_from([0, 1, 3, 34, MAX_REPLY]),
        "n": st.sampled_from([1, 1, 2, 3]),
        "priority": st.sampled_from([0, 0, -1, 1]),
        "temperature": st.sampled_from([0, 0.7]),
        "seed": st.integers(0, 1),
        "frequency_penalty": st.sampled_from([0, 0, 0.5]),
        "prompt_logprobs": st.sampled_from([None, None, None, 1]),
        "cache_salt": st.sampled_from(["", "", "", "salt"]),
        "tenant": st.sampled_from(["", "", "", "other"]),
    }
)
retentions = st.builds(CacheOptions, retention=st.sampled_from([*POLICIES]), budget=st.sampled_from([64, 96, 96]))
configs = st.fixed_dictionaries(
    {
        "num_blocks": st.integers(6, 16),
        "max_num_batched_tokens": st.sampled_from([7, 32, 50, 256]),
        "max_num_seqs": st.sampled_from([2, 8]),
        "speculate": st.sampled_from([0, 5]),
        "overlaps": st.booleans(),
    }
)


def pick(items, choice):
    return items[-1 - choice % len(items)]


class EngineMachine(RuleBasedStateMachine):
    client = None
    policies = NO_POLICIES
    mix = None

    def sized(self, config):
        return config

    def begin(self, client):
        self.client = client
        self.engine = client.engine
        self.index = follow(self.engine)
        self.requests = []
        self.aborted = set()

    def submit(self, request):
        self.requests.append(request)
        self.client.add(request)

    @rule(document=st.sampled_from(DOCUMENTS), length=lengths, options=options)
    def admit(self, document, length, options):
        self.submit(ask(document[:length], **options))

    @precondition(lambda self: self.requests)
    @rule(choice=choices, options=options)
    def send_a_reply_back(self, choice, options):
        earlier = pick(self.requests, choice)
        self.submit(ask((earlier.prompt + self.client.tokens(earlier))[:MAX_PROMPT], **options))

    @rule(count=st.sampled_from([1, 2, 5, 30]))
    def step(self, count):
        self.client.step(count)

    @precondition(lambda self: self.requests)
    @rule(choice=choices)
    def abort(self, choice):
        self.abort_request(pick(self.requests, choice))

    def abort_request(self, request):
        self.aborted.add(request)
        self.engine.abort(request)

    @precondition(lambda self: self.engine.scheduler.running)
    @rule(choice=choices)
    def preempt(self, choice):
        self.engine.scheduler.preempt(pick(self.engine.scheduler.running, choice))

    @precondition(lambda self: self.requests)
    @rule(choice=choices, is_paused=st.booleans())
    def pause(self, choice, is_paused):
        self.engine.scheduler.set_paused(pick(self.requests, choice), is_paused)

    @rule(count=st.integers(1, 3))
    def run_out_of_memory(self, count):
        self.engine.backend.starves = lambda step: True
        self.client.step()
        del self.engine.backend.starves
        self.client.step(count)

    @invariant()
    def every_block_is_accounted_for(self):
        self.engine.check()

    @invariant()
    def a_router_expects_only_exact_prefixes_that_the_pool_has(self):
        blocks = self.engine.cache.blocks
        blocks.events.flush()
        for salt, *tokens in self.index.prefixes.values():
            keys = (blocks.open(tokens, tenant, salt).keys()[-1] for tenant in ("", "other"))
            assert any(blocks.find(key, exact=True) is not None for key in keys)

    @invariant()
    def a_live_sequence_wastes_less_than_a_block(self):
        for sequence in self.engine.scheduler.running:
            assert len(sequence.kv.table.blocks) * BLOCK_TOKENS - len(sequence.kv.table.tokens) < BLOCK_TOKENS

    def teardown(self):
        if self.client is None:
            return
        for request in self.requests:
            self.engine.scheduler.set_paused(request, False)
        self.client.run()
        self.fall_idle()
        assert self.engine.cache.blocks.num_free == self.engine.cache.blocks.num_blocks
        for request in self.requests:
            self.check_answer(request)

    def fall_idle(self):
        pass

    def check_answer(self, request):
        if any(delta.error for delta in self.client.deltas[request]):
            assert isinstance(self.client.deltas[request].pop().error, StepMemoryError)
            self.aborted.add(request)
        alone = self.client.solo(request)
        for got, expected in zip(self.client.answer(request), alone.answer(request), strict=True):
            assert got == (expected[: len(got)] if request in self.aborted else expected)
        for delta in self.client.deltas[request][:1]:
            assert delta.prompt_logprobs == alone.deltas[request][0].prompt_logprobs
        assert request in self.aborted or self.client.finish_order.count(request) == request.params.n


class PoolMachine(EngineMachine):
    @initialize(config=configs, prefix_caching=st.sampled_from([True, True, False]))
    def start(self, config, prefix_caching):
        config = self.sized(config)
        self.begin(Client(make_engine(prefix_caching=prefix_caching, policies=self.policies, **config)))


class TierMachine(EngineMachine):
    """Transfers end late, in any order, or in failure, and the engine moves on while they are under way."""

    @initialize(config=configs, is_lossy=st.booleans(), kv_warming=st.booleans())
    def start(self, config, is_lossy, kv_warming):
        self.is_lossy, config = is_lossy, self.sized(config)
        self.stores = self.fill_stores()
        rig = Rig(*self.stores, kv_warming=kv_warming, policies=self.policies, **config)
        rig.held = {"kvtide-load", "kvtide-store"}
        self.begin(rig)

    def fill_stores(self):
        model = {"policies": self.policies, "mix": self.mix}
        return [
            stored(DOCUMENTS[0][:100], options="codec=int8" * self.is_lossy, **model),
            stored(*DOCUMENTS[:2], **model),
        ]

    @rule(document=st.sampled_from(DOCUMENTS), length=lengths, options=options, store=st.booleans())
    def admit_exact(self, document, length, options, store):
        self.submit(ask(document[:length], kv_cache=CacheOptions(exact=True, store=store), **options))

    @rule(held=st.sets(st.sampled_from(["kvtide-load", "kvtide-store"])))
    def hold_transfers(self, held):
        self.client.held = held

    @precondition(lambda self: self.client.jobs)
    @rule(choice=choices, steps=st.integers(0, 3), abort=st.booleans())
    def finish_a_transfer(self, choice, steps, abort):
        def meanwhile(_):
            if abort and self.engine.scheduler.running:
                self.abort_request(self.engine.scheduler.running[0].group.request)
            for _ in range(steps):
                self.client.now += 0.03
                Client.step(self.client)

        jobs = self.client.jobs
        for store in self.stores:
            store.after = dict.fromkeys(["get", "contains", "put"], meanwhile)
        jobs.pop(choice % len(jobs))[1]()
        for store in self.stores:
            store.after = {}

    @rule(level=st.integers(0, 1), calls=st.sets(st.sampled_from(["contains", "get", "put"]), max_size=1))
    def fail(self, level, calls):
        self.stores[level].failing = calls

    @rule(level=st.integers(0, 1), choice=choices, is_lost=st.booleans())
    def damage_a_record(self, level, choice, is_lost):
        tier = self.stores[level].tier
        if keys := [entry.key for entry in tier.entries()]:
            tier.delete([pick(keys, choice)]) if is_lost else tier.put([Item(pick(keys, choice), [bytes(99)])])

    @rule(tiers=st.booleans())
    def reset(self, tiers):
        self.engine.reset_cache("", tiers=tiers)

    @rule(document=st.sampled_from(DOCUMENTS))
    def warm(self, document):
        self.submit(ask(document, 0, is_warming=True))

    def fall_idle(self):
        self.client.held = set()
        self.client.pass_time(1)

    def teardown(self):
        super().teardown()
        if self.client:  # whatever reached the raw tier must be right too
            self.engine.close()
            self.stores[1].failing = set()
            for document in DOCUMENTS:
                Rig(self.stores[1], policies=self.policies, mix=self.mix).ask(document)

    def check_answer(self, request):
        if request.kv_cache.exact or not self.is_lossy:
            super().check_answer(request)


class Compacting(EngineMachine):
    """Policies mix with each other and with exact requests, and there is not always room to swap."""

    policies = policies(swap_blocks=5, retention="dms", budget=96)

    @rule(
        document=st.sampled_from(DOCUMENTS),
        length=st.integers(60, MAX_PROMPT),
        options=options,
        kept=retentions,
        exact=st.booleans(),
    )
    def admit_under_a_policy(self, document, length, options, kept, exact):
        self.submit(ask(document[:length], kv_cache=replace(kept, exact=exact), **options))

    @precondition(lambda self: self.requests)
    @rule(choice=choices, options=options, num_new=st.integers(0, 40))
    def go_on_under_the_same_policy(self, choice, options, num_new):
        earlier = pick(self.requests, choice)
        if earlier.kv_cache.retention in POLICIES and len(earlier.prompt) < 250:  # it may outgrow the pool
            self.submit(
                ask(earlier.prompt + self.client.tokens(earlier) + text(num_new), kv_cache=earlier.kv_cache, **options)
            )

    @rule(document=st.sampled_from(DOCUMENTS), length=lengths, options=options)
    def admit_whole(self, document, length, options):
        self.submit(ask(document[:length], kv_cache=CacheOptions(retention="none", exact=True), **options))


class CompactingPoolMachine(Compacting, PoolMachine):
    pass


class CompactingTierMachine(Compacting, TierMachine):
    pass


class Hybrid:
    """Windows and state beside the table, or in its place, with snapshots wherever the prompt asks."""

    mixes = tuple(MIXES)

    def sized(self, config):
        self.mix = current_build_context().data.draw(st.sampled_from(self.mixes))
        beside = SnapshotLayout.of(MIXES[self.mix], 4096).most_blocks(4096)
        return config | {"mix": self.mix, "num_blocks": config["num_blocks"] + beside}

    def submit(self, request):
        request.places = [
            (40, "system"),
            (len(request.prompt) // 2, "message"),
            (max(0, len(request.prompt) - 9), "turn"),
        ]
        super().submit(request)


class HybridPoolMachine(Hybrid, PoolMachine):
    pass


class HybridTierMachine(Hybrid, TierMachine):
    pass


class CompactingHybridMachine(Hybrid, CompactingTierMachine):
    mixes = WITH_FULL_LAYERS


class ReadBudgetMachine(Hybrid, TierMachine):
    mixes = WITH_FULL_LAYERS

    @rule(
        document=st.sampled_from(DOCUMENTS),
        length=st.sampled_from([100, 128, 140]),
        options=options,
        budget=st.sampled_from([128, 133, 160]),
    )
    def admit_under_a_read_budget(self, document, length, options, budget):
        options |= {"max_tokens": MAX_REPLY, "kv_cache": CacheOptions(read_budget=budget)}
        self.submit(ask(document[:length], **options))


def configure(*cases, max_examples=12):
    for case in cases:
        case.settings = settings(
            max_examples=int(os.environ.get("KVTIDE_TEST_EXAMPLES", max_examples)),
            stateful_step_count=30,
            deadline=None,
            database=None,
            phases=[Phase.generate, *[Phase.shrink] * ("KVTIDE_TEST_SHRINK" in os.environ)],  # it can take many minutes
            suppress_health_check=list(HealthCheck),
        )


TestPool, TestTiers = PoolMachine.TestCase, TierMachine.TestCase
TestCompactingPool, TestCompactingTiers = CompactingPoolMachine.TestCase, CompactingTierMachine.TestCase
TestHybridPool, TestHybridTiers = HybridPoolMachine.TestCase, HybridTierMachine.TestCase
TestCompactingHybrid, TestReadBudget = CompactingHybridMachine.TestCase, ReadBudgetMachine.TestCase
configure(TestPool, TestTiers, TestCompactingPool, TestCompactingTiers)
configure(TestHybridPool, TestHybridTiers, TestCompactingHybrid)
configure(TestReadBudget, max_examples=5)
