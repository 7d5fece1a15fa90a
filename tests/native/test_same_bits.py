"""The cache never changes an answer: logprobs are equal to the bit, however a request is run."""

from functools import partial

import pytest

from kvtide.engine.config import EngineConfig
from kvtide.engine.core import Engine
from kvtide.engine.request import Request
from kvtide.kv.blocks import BlockManager
from kvtide.kv.cache import KVCache
from kvtide.models.config import ModelConfig
from kvtide.sampling_params import SamplingParams
from tests.backends.harness import logits_of, make_step, score, shuffled_tables
from tests.engine.fake import fix_costs
from tests.native.rig import load_cpu, random_tokens


@pytest.mark.parametrize(("family", "quantization"), [("llama", None), ("mistral", "int8")])
def test_chunks_of_any_size_give_the_same_bits(isa, checkpoints, family, quantization):
    backend = load_cpu(checkpoints[family], 9, isa=isa, quantization=quantization, threads=2)
    tokens = random_tokens(140)
    assert (score(backend, tokens, 7) == score(backend, tokens, 140)).all()


def test_sequences_that_share_pages_get_the_bits_they_would_alone(isa, checkpoints):
    backend = load_cpu(checkpoints["qwen2"], isa=isa, threads=2)
    prefix, (table,) = random_tokens(512), shuffled_tables([512])
    backend.run(make_step([prefix], None, [table]))
    sequences = [prefix + random_tokens(1 + index % 3, index) for index in range(16)]
    tables = [[*table, 16 + index] for index in range(16)]
    together = logits_of(backend, make_step(sequences, [512] * 16, tables))
    for index in (0, 7, 15):
        assert (logits_of(backend, make_step([sequences[index]], [512], [tables[index]])) == together[index]).all()


class Rig:
    def __init__(self, folder, quantization, num_blocks=96, threads=1, prefix_caching=True, pool="float16", **config):
        backend = load_cpu(folder, num_blocks, pool, threads=threads, quantization=quantization)
        config = EngineConfig(vocab_size=ModelConfig.read(folder).vocab_size, max_model_len=2048, **config)
        self.engine = Engine(config, backend, KVCache(BlockManager(num_blocks, prefix_caching=prefix_caching), backend))
        self.stats = fix_costs(self.engine).stats

    def answer(self, jobs):
        answers = {Request(prompt, params): [] for prompt, params in jobs}
        for request in answers:
            self.engine.add(request)
        while self.engine.has_work:
            for delta in self.engine.step():
                answers[delta.request] += delta.logprobs
        assert self.stats.held_blocks == 0
        return list(answers.values())


def check_every_way(folder, quantization, jobs, tight_blocks, pool="float16"):
    rig = partial(Rig, folder, quantization, pool=pool)
    cold = rig(prefix_caching=False, max_num_batched_tokens=2048)
    alone = [cold.answer([job])[0] for job in jobs]
    assert [len(answer) for answer in alone] == [params.max_tokens for _, params in jobs]

    batched = rig(threads=3, max_num_batched_tokens=37)
    assert batched.answer(jobs) == alone
    hits = batched.stats.prefix_hits
    assert batched.answer(jobs) == alone
    assert batched.stats.prefix_hits - hits > hits > 0

    tight = rig(tight_blocks, threads=2)
    assert tight.answer(jobs) == alone
    assert tight.stats.preemptions > 0

    speculating = rig(threads=2, speculate=5)
    assert [speculating.answer([job])[0] for job in jobs] == alone
    assert 0 < speculating.stats.accepted_tokens < speculating.stats.drafted_tokens


@pytest.mark.parametrize(
    ("family", "quantization", "pool"),
    [
        ("llama", None, "float16"),
        ("mistral", "int8", "float16"),
        ("llama", "int4", "float16"),
        ("mistral", None, "int8"),
        ("llama", "w8a8", "int4"),
        ("llama", "w8a8", "float16"),
    ],
)
def test_alone_batched_chunked_cached_preempted_and_speculated(checkpoints, family, quantization, pool):
    few_tokens = dict.fromkeys((11, 12), 9.0)  # makes text that repeats, and so drafts
    jobs = [
        (
            random_tokens(280) + random_tokens(5 + 20 * index, index + 1),
            SamplingParams(
                max_tokens=120,
                logprobs=3,
                temperature=index % 2,
                top_p=0.9,
                seed=index,
                logit_bias=few_tokens,
                frequency_penalty=index // 2 * 0.03,
            ),
        )
        for index in range(4)
    ]
    tight_blocks = 10 if family == "mistral" else 18  # a window frees what lies behind it
    check_every_way(checkpoints[family], quantization, jobs, tight_blocks, pool=pool)


def test_the_same_holds_for_a_real_model(smollm):
    from kvtide.text.tokenizer import Tokenizer

    texts = ("red fox 1, red fox 2, red fox 3, ", "a stitch in time, a stitch in thyme, ")
    prompts = [Tokenizer(smollm).encode(text * 9)[:60] for text in texts]
    jobs = [(prompt, SamplingParams(max_tokens=40, logprobs=2, temperature=0.9, seed=1)) for prompt in prompts]
    check_every_way(smollm, "int8", [*jobs, jobs[0]], tight_blocks=5)
