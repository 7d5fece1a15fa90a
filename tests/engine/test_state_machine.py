"""Whatever happens, in whatever order: every block is accounted for, and every answer is that of a solo cold run."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvtide.layout import BLOCK_TOKENS
from tests.engine.fake import VOCAB_SIZE, Client, ask, make_engine, solo, text

MAX_PROMPT, MAX_REPLY = 150, 40
DOCUMENTS = [text(MAX_PROMPT), text(64) + text(MAX_PROMPT - 64, 1), (list(range(VOCAB_SIZE)) * 7)[:MAX_PROMPT]]
lengths = st.sampled_from([1, 31, 32, 33, 64, 65, 96, 128, MAX_PROMPT]) | st.integers(1, MAX_PROMPT)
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
    }
)
configs = st.fixed_dictionaries(
    {
        "num_blocks": st.integers(6, 16),
        "max_num_batched_tokens": st.sampled_from([7, 32, 50, 256]),
        "max_num_seqs": st.sampled_from([2, 8]),
        "speculate": st.sampled_from([0, 5]),
    }
)


class EngineMachine(RuleBasedStateMachine):
    client = None

    def begin(self, engine):
        self.engine = engine
        self.client = Client(engine)
        self.requests = []
        self.aborted = set()

    def submit(self, request):
        self.requests.append(request)
        self.client.add(request)

    @rule(document=st.sampled_from(DOCUMENTS), length=lengths, options=options)
    def admit(self, document, length, options):
        self.submit(ask(document[:length], **options))

    @precondition(lambda self: self.requests)
    @rule(data=st.data(), options=options)
    def send_a_reply_back(self, data, options):
        earlier = data.draw(st.sampled_from(self.requests))
        self.submit(ask((earlier.prompt + self.client.tokens(earlier))[:MAX_PROMPT], **options))

    @rule(count=st.sampled_from([1, 2, 5, 30]))
    def step(self, count):
        self.client.step(count)

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def abort(self, data):
        request = data.draw(st.sampled_from(self.requests))
        self.aborted.add(request)
        self.engine.abort(request)

    @precondition(lambda self: self.engine.scheduler.running)
    @rule(data=st.data())
    def preempt(self, data):
        self.engine.scheduler.preempt(data.draw(st.sampled_from(self.engine.scheduler.running)))

    @invariant()
    def every_block_is_accounted_for(self):
        self.engine.check()

    @invariant()
    def a_live_sequence_wastes_less_than_a_block(self):
        for sequence in self.engine.scheduler.running:
            assert len(sequence.table.blocks) * BLOCK_TOKENS - len(sequence.tokens) < BLOCK_TOKENS

    def teardown(self):
        if self.client is None:
            return
        self.client.run()
        assert self.engine.cache.num_free == self.engine.cache.num_blocks
        for request in self.requests:
            self.check_answer(request)

    def check_answer(self, request):
        alone = solo(request)
        for got, expected in zip(self.client.answer(request), alone.answer(request), strict=True):
            assert got == (expected[: len(got)] if request in self.aborted else expected)
        for delta in self.client.deltas[request][:1]:
            assert delta.prompt_logprobs == alone.deltas[request][0].prompt_logprobs
        assert request in self.aborted or self.client.finish_order.count(request) == request.params.n


class PoolMachine(EngineMachine):
    @initialize(config=configs, prefix_caching=st.sampled_from([True, True, False]))
    def start(self, config, prefix_caching):
        self.begin(make_engine(prefix_caching=prefix_caching, **config))


TestPool = PoolMachine.TestCase
TestPool.settings = settings(
    max_examples=25, stateful_step_count=25, deadline=None, suppress_health_check=list(HealthCheck)
)
