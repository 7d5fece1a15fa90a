"""Every pair of features, in a real engine, against the same requests served one by one with nothing cached.

KVTIDE_TEST_SEED picks another set of combinations, and other prompts.
"""

import json
import math
import os
import random
import re
from contextlib import ExitStack, closing
from itertools import combinations, product
from pathlib import Path

import pytest

from kvtide import LLM, SamplingParams, StructuredOutputsParams
from kvtide.cli.main import app
from kvtide.contract.layout import blocks_for
from kvtide.engine.core import Engine
from kvtide.kv.snapshots.layout import blocks_for_sequence
from kvtide.models.config import ModelConfig
from kvtide.runtime.intake import Intake
from kvtide.text.grammar.matchers import Matchers
from tests.engine.fake import fix_costs
from tests.engine.test_masked_reference import write_gates
from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE

SEED = int(os.environ.get("KVTIDE_TEST_SEED", "0"))
FEATURES = {
    "model": [None, "delta_net", "windowed", "gguf"],
    "format": ["auto", "int8", "k8v4", "int4"],
    "codec": [None, "raw", "int8", "int4", "sparse", "svd"],
    "retention": [None, "window", "snapkv", "dms"],
    "speculate": [0, 3],
    "n": [1, 3],
    "grammar": [False, True],
    "preempt": [False, True],
    "restart": [False, True],
    "overflow": [False, True],
}
UNDER_A_READ_BUDGET = [
    {name: values[0] for name, values in FEATURES.items()}
    | {"speculate": 3, "preempt": True, "read_budget": True}
    | own
    for own in (
        {"format": "k8v4", "codec": "raw", "restart": True, "overflow": True},
        {"model": "delta_net", "codec": "int4", "grammar": True},
    )
]
PATTERN = r"([a-e]{1,3} ){200}"
BUDGET = 96


def pairs_of(case):
    return set(combinations(case.items(), 2))


def cover_all_pairs(rng):
    """Greedily, each case being the best of some random ones."""
    columns = [[(name, value) for value in values] for name, values in FEATURES.items()]
    left = {pair for two in combinations(columns, 2) for pair in product(*two)}
    while left:
        tries = ({name: rng.choice(values) for name, values in FEATURES.items()} for _ in range(200))
        case = max(tries, key=lambda case: len(pairs_of(case) & left))
        left -= pairs_of(case)
        yield case


def name_of(case):
    return "-".join(name if value is True else f"{name}={value}" for name, value in case.items() if value)


@pytest.fixture(scope="module")
def models(tiny_model, hybrid_models, converted, tmp_path_factory):
    """Each one's path, and a folder with its gates and its calibration."""

    def fit(model):
        folder, text = tmp_path_factory.mktemp("fitted"), Path(__file__).parent / "prose.txt"
        write_gates(model, folder / "gates")
        arguments = [model, "--threads=1", "--tokens=640", "--text", text, "--output", folder / "calibration"]
        app(["calibrate", *map(str, arguments)], standalone_mode=False)
        return model, folder

    paths = {None: tiny_model, **hybrid_models, "gguf": converted / "nemotron_h-experts.gguf"}  # with Mamba-2, in Q8_0
    return {kind: fit(model) for kind, model in paths.items()}


@pytest.fixture(scope="module", autouse=True)
def one_grammar_process(tiny_model):
    """The models have one tokenizer, and a process for each engine would take longer than the rest of its test."""
    with (
        closing(Matchers(tiny_model, VOCAB_SIZE, frozenset({EOS_TOKEN_ID}))) as shared,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(Intake, "_matchers", shared)
        yield


class Saboteur:
    """Checks the engine's books after each step, and preempts now and then."""

    def __init__(self, monkeypatch, rng):
        self.preemptions_left = 0
        step = Engine.step

        def checked_step(engine):
            deltas = step(fix_costs(engine))
            engine.check()
            running = engine.scheduler.running
            if deltas and running and self.preemptions_left and rng.random() < 0.5:
                engine.scheduler.preempt(running[-1])
                self.preemptions_left -= 1
            return deltas

        monkeypatch.setattr(Engine, "step", checked_step)


def small_pool(model, has_sketches):
    """Six 16-bit blocks for the full rows, which alone can overflow."""
    config, num_tokens = ModelConfig.read(model), 1024
    num_blocks = 6 + blocks_for_sequence(config.cache, num_tokens, 2048) - blocks_for(num_tokens)
    return num_blocks * (config.cache.block_bytes + config.sketch_bytes * has_sketches)


def must_hit(case):
    if case["restart"]:
        return case["codec"]
    return not case["overflow"]  # that pool is too small, and a tier's write may still be under way


def answers(results):
    return [[(output.token_ids, output.logprobs) for output in result.outputs] for result in results]


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("case", [*cover_all_pairs(random.Random(SEED)), *UNDER_A_READ_BUDGET], ids=name_of)
def test_features_work_together(case, models, tmp_path, monkeypatch):
    model, fitted = models[case["model"]]
    rng = random.Random(f"{SEED} {name_of(case)}")
    saboteur = Saboteur(monkeypatch, random.Random(SEED))
    common = {"threads": 1, "kv_cache_dtype": case["format"], "kv_gates": fitted / "gates"}
    if case["retention"]:
        common |= {"kv_retention": case["retention"], "kv_budget": BUDGET}
    if "read_budget" in case:
        common["kv_read_budget"] = 128
    tested = common | {"speculate": case["speculate"], "max_num_batched_tokens": 53, "kv_cache_memory_bytes": "2MiB"}
    if case["codec"]:
        basis = f"&calibration={fitted / 'calibration'}" if case["codec"] == "svd" else ""
        tested["kv_tier"] = f"{tmp_path / 'tier'}?codec={case['codec']}{basis}"
    if case["overflow"]:
        tested |= {"kv_overflow": tmp_path, "kv_cache_memory_bytes": small_pool(model, "read_budget" in case)}
    is_lossless = case["codec"] in (None, "raw")
    grammar = StructuredOutputsParams(regex=PATTERN) if case["grammar"] else None
    params = SamplingParams(
        n=case["n"],
        seed=1,
        temperature=0.4,
        max_tokens=45,
        logprobs=2,
        ignore_eos=not grammar,
        structured_outputs=grammar,
    )

    def words(count):
        return rng.choices(range(3, 12), k=count)  # so few that drafts find matches

    with ExitStack() as stack:
        plain = stack.enter_context(
            LLM(model, **common, enable_prefix_caching=False, speculate=0, max_num_seqs=1, kv_cache_memory_bytes="2MiB")
        )
        llm = stack.enter_context(LLM(model, **tested))
        shared = words(70)
        prompts = [shared + words(length) for length in (1, 58, 150)]
        for is_returning in (False, True):
            saboteur.preemptions_left = 3 * case["preempt"]
            results = llm.generate(prompts, params)
            assert saboteur.preemptions_left == 0
            samples = [output for result in results for output in result.outputs]
            assert [len(sample.token_ids) for sample in samples] == [45] * 3 * case["n"]
            assert all(math.isfinite(one.logprob) for each in samples for at in each.logprobs for one in at.values())
            assert not grammar or all(re.fullmatch(r"([a-e]{1,3} )+[a-e]{0,3}", sample.text) for sample in samples)
            if is_lossless:
                assert answers(results) == answers(plain.generate(prompts, params))
            if is_returning and must_hit(case):
                assert results[0].num_cached_tokens >= 64
            prompts = [result.prompt_token_ids + result.outputs[0].token_ids + words(9) for result in results]
            if case["restart"] and not is_returning:
                llm.close()
                llm = stack.enter_context(LLM(model, **tested))
        exact = {"kv_cache": {"exact": True}}
        assert answers(llm.generate(prompts, params, **exact)) == answers(plain.generate(prompts, params, **exact))


def test_a_grammars_forced_tokens_are_drafted_without_being_asked_for(tiny_model, monkeypatch):
    Saboteur(monkeypatch, random.Random(SEED))
    keys = ["the height of the tide", "where it was measured", "who wrote it down"]
    fields = {key: {"type": "string", "maxLength": 3} for key in keys}
    schema = {"type": "object", "properties": fields, "required": keys, "additionalProperties": False}
    grammar = StructuredOutputsParams(json=schema)
    params = SamplingParams(seed=1, max_tokens=200, logprobs=2, presence_penalty=0.5, structured_outputs=grammar)
    results, num_steps = [], []
    for settings in ({}, {"speculate": 0}, {"backend": "reference"}):
        with LLM(tiny_model, kv_cache_memory_bytes="2MiB", enable_prefix_caching=False, **settings) as llm:
            updates = [update.outputs[0] for update in llm.generate_stream("Tide", params)]
        results.append([pair for one in updates for pair in zip(one.token_ids, one.logprobs, strict=True)])
        num_steps.append(len(updates))
        assert [*json.loads("".join(update.text for update in updates))] == keys
    assert results[0] == results[1]
    assert 1.5 * num_steps[0] < num_steps[1]
    assert num_steps[1:] == [len(result) for result in results[1:]], "nothing is drafted where it could change a bit"
