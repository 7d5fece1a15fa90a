"""The cache's features on models unlike Llama. test_transformers.py checks each family's arithmetic."""

from functools import cache

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from kvtide import LLM, SamplingParams
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.kv.codecs.channels import Channels
from kvtide.lab.calibrate.run import Calibrator
from kvtide.models.config import ModelConfig
from kvtide.models.rope import page_frequencies
from kvtide.settings import Settings
from tests.backends.harness import BACKENDS, load_backend, logits_of, make_step, score, shuffled_tables
from tests.engine import test_masked_reference as masking
from tests.tiny import FAMILIES, VOCAB_SIZE, make_checkpoint

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=200).tolist()
NEW_FAMILIES = FAMILIES[4:]
VARIED = ("ministral3", "smollm3", "granitemoehybrid", "qwen3_5_text", "gemma4_text", "gpt_oss", "glm4_moe_lite")

visible = masking.visible


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: make_checkpoint(tmp_path_factory.mktemp(family), family) for family in NEW_FAMILIES}


def load(name, folder, page_format="float16", **options):
    return load_backend(name, folder, None, page_format, TOKENS[::-1], **options)


@pytest.mark.parametrize("quantization", [None, "w8a8", "int8", "int4"])
@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
def test_experts_give_the_same_bits_in_any_batch(folders, family, quantization):
    one, three = (load("cpu", folders[family], quantization=quantization, threads=threads) for threads in (1, 3))
    whole = score(one, TOKENS)
    assert all((score(three, TOKENS, chunk) == whole).all() for chunk in (1, 7, 100))
    sequences = [TOKENS[start : start + length] for start, length in enumerate((1, 70, 2, 33, 1, 150))]
    together = logits_of(three, make_step(sequences))
    assert (together == [logits_of(one, make_step([sequence]))[0] for sequence in sequences]).all()


@cache
def loss(folder, name, page_format="float16", **options):
    """The logprobs' mean error. With experts it is larger, since noise also changes who is chosen."""
    return np.abs(score(load(name, folder, page_format, **options), TOKENS) - score(load("cpu", folder), TOKENS)).mean()


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_quantized_weights_cost_about_what_they_cost_llama(folders, tiny_model, family):
    for quantization in ("w8a8", "int8", "int4"):
        ours, llamas = (loss(folder, "cpu", quantization=quantization) for folder in (folders[family], tiny_model))
        assert 0 < ours < 2.5 * llamas


@pytest.mark.parametrize("family", VARIED)
def test_every_pool_format_costs_about_what_it_costs_llama_on_every_backend(folders, tiny_model, family):
    for page_format in ("int8", "k8v4", "int4"):
        for name in BACKENDS:
            assert 0 < loss(folders[family], name, page_format) < 4 * loss(tiny_model, "cpu", page_format), name


@pytest.mark.parametrize(
    ("backend", "policy"), [*(("cpu", policy) for policy in masking.NAMES), ("reference", "snapkv"), ("torch", "dms")]
)
def test_retention_equals_masked_attention_with_multipliers_experts_and_no_rope(tmp_path, visible, backend, policy):
    folder = make_checkpoint(tmp_path, "granitemoehybrid", intermediate_size=32, layer_types=["attention"] * 2)
    with masking.start(folder, backend=backend, kv_gates=masking.write_gates(folder, tmp_path / "gates")) as runtime:
        tokens, logprobs = masking.run(runtime.engine, policy)
    expected, _, _ = masking.masked(folder, tokens, visible.reshape(2, 2, *visible.shape[1:]))
    assert visible[:, -1].mean() < 0.5
    np.testing.assert_allclose(logprobs, expected, atol=0.01)


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    """Its keys are a large constant and little else, in a layer without RoPE and in one with it."""
    folder = make_checkpoint(tmp_path_factory.mktemp("steady"), "smollm3", attention_bias=True)
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    for layer in range(2):
        tensors[f"model.layers.{layer}.self_attn.k_proj.weight"] /= 100
        tensors[f"model.layers.{layer}.self_attn.k_proj.bias"] *= 10
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", BACKENDS)
def test_a_key_without_rope_is_coded_around_a_mean_that_does_not_turn(steady, name):
    def keys(page_format):
        backend = load(name, steady, page_format)
        backend.run(make_step([TOKENS], tables=[range(7)]))
        return backend.pages[0].decode_block(backend.pool[5])[0][0]

    assert np.abs(keys("int4") - keys("float16")).max() < 0.02


def test_codecs_undo_rope_only_in_the_layers_that_have_it(steady):
    backend, (table,) = load_backend("cpu", steady), shuffled_tables([200])
    backend.run(make_step([TOKENS], tables=[table]))
    bits = backend.pool[table[:6]].view(np.int16).reshape(6, 6, 2, -1)
    channels = Channels(page_frequencies(*ModelConfig.read(steady).groups), range(6))
    for pages in (slice(6), slice(2, 5)):
        keys = channels.read(bits[:, pages], pages)[:, 0]
        assert keys.std(axis=-1).max() < 0.03 < 1 < keys.std()


@pytest.mark.parametrize("page_format", ["auto", "int8"])
@pytest.mark.parametrize("codec", ["raw", "int8", "int4", "sparse", "svd"])
def test_each_codec_restores_a_model_with_and_without_rope(steady, calibration, tmp_path, patient, codec, page_format):
    tier = f"{tmp_path}?codec={codec}" + f"&quality=9&calibration={calibration}" * (codec == "svd")

    def answer():
        with LLM(steady, kv_tier=[tier], kv_cache_dtype=page_format, threads=1) as llm:
            params = SamplingParams(max_tokens=1, logprobs=0, logit_bias={5: 100})
            (result,) = llm.generate([TOKENS], params)
        return result.num_cached_tokens, result.outputs[0].logprobs[0][5].logprob

    (cold, computed), (warm, restored) = answer(), answer()
    assert (cold, warm) == (0, 6 * BLOCK_TOKENS)
    assert abs(restored - computed) <= (0 if codec == "raw" else 0.2)


@pytest.fixture(scope="module")
def calibration(steady, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibration")
    Calibrator(Settings(model=str(steady), threads=1), print).run([], 512, folder).write(folder / "file", {})
    return folder / "file"
