"""Files by llama.cpp's converter give the logprobs that transformers gave for their originals."""

import numpy as np
import pytest

from kvtide import LLM, SamplingParams
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.checkpoints.gguf.config import ARCHITECTURES, read_metadata
from kvtide.models.checkpoints.hub import locate
from kvtide.models.config import ModelConfig
from kvtide.models.layers import RopeSpec
from kvtide.support.errors import KvtideError
from tests.backends.harness import load_backend, score
from tests.models.gguf.files import TOKENS, case_names, rewrite

CASES = case_names()


def first_file(converted, name):
    return min([*converted.glob(f"{name}.gguf"), *converted.glob(f"{name}-0*.gguf")])


def assert_agrees(path, expected):
    # What is left is the rounding of keys and values to 16 bits.
    np.testing.assert_allclose(score(load_backend("reference", path), TOKENS), np.load(expected), atol=0.02)


@pytest.mark.parametrize("name", CASES)
def test_a_converted_model_agrees_with_its_original(converted, name):
    assert_agrees(first_file(converted, name), converted / f"{name}.npy")


def test_every_architecture_has_a_case(converted):
    assert {read_metadata(first_file(converted, name)).architecture for name in CASES} == set(ARCHITECTURES)


def separate_experts(tensors):
    stacked = [name for name in tensors if "_exps" in name]
    apart = {name.replace("_exps", f".{at}"): one for name in stacked for at, one in enumerate(tensors[name])}
    return apart | dict.fromkeys(stacked)


def whole_latent(tensors):
    edited = {}
    for name in [name for name in tensors if "attn_k_b" in name]:
        other = name.replace("k_b", "v_b")
        whole = np.concatenate([tensors[name].swapaxes(1, 2), tensors[other]], axis=1).reshape(-1, 32)
        edited |= {name: None, other: None, name.replace("k_b", "kv_b"): whole}
    return edited


def interleaved_delta_net(tensors):
    kinds = [*np.split(tensors["blk.0.attn_qkv.weight"], [24, 48]), tensors["blk.0.attn_gate.weight"]]
    whole = np.concatenate([kind.reshape(2, -1, 32) for kind in kinds], axis=1).reshape(-1, 32)
    return {"blk.0.ssm_in.weight": whole, "blk.0.attn_qkv.weight": None, "blk.0.attn_gate.weight": None}


OLD_LATENT = {"key_length": 40, "value_length": 18, "key_length_mla": None, "value_length_mla": None}
OTHER_FORMS = {
    "a tensor for each expert": ("mixtral", {}, separate_experts),
    "a whole latent matrix": (
        "deepseek_v3",
        {f"deepseek2.attention.{key}": value for key, value in OLD_LATENT.items()},
        whole_latent,
    ),
    "a delta net with one projection": ("qwen3_next", {}, interleaved_delta_net),
    "the first key for linear RoPE": (
        "mistral",
        {"llama.rope.scaling.type": None, "llama.rope.scaling.factor": None, "llama.rope.scale_linear": 4.0},
        None,
    ),
    "gpt-oss without truncate": ("gpt_oss", {"gpt-oss.rope.scaling.yarn_truncate": None}, None),
    "a layer that predicts further tokens": (
        "glm4_moe_lite",
        {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1},
        lambda _: {"blk.2.nextn.enorm.weight": np.ones(32), "blk.2.attn_norm.weight": np.ones(32)},
    ),
    "unused keys in a layer that shares them": ("gemma4", {}, lambda _: {"blk.2.attn_k_norm.weight": np.ones(16)}),
}


@pytest.mark.parametrize(("name", "metadata", "edit"), OTHER_FORMS.values(), ids=OTHER_FORMS)
def test_what_other_versions_of_the_converter_wrote_agrees_too(converted, tmp_path, name, metadata, edit):
    assert_agrees(rewrite(converted / f"{name}.gguf", tmp_path / "m.gguf", metadata, edit), converted / f"{name}.npy")


@pytest.mark.parametrize(("head_dim", "factor"), [(128, 8), (64, 32)])
def test_llama_3s_divisors_become_the_scaling_of_its_config(converted, tmp_path, head_dim, factor):
    turns = 8192 / (2 * np.pi) / 5e5 ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
    kept = np.clip((turns - 1) / 3, 0, 1)
    sizes = {"llama.attention.key_length": head_dim, "llama.rope.dimension_count": head_dim}
    divisors = {"rope_freqs.weight": 1 / ((1 - kept) / factor + kept)}
    path = rewrite(converted / "llama.gguf", tmp_path / "m", sizes | {"llama.rope.freq_base": 5e5}, lambda _: divisors)
    assert ModelConfig.read(path).layers[0].mixer.rope == RopeSpec("llama3", 5e5, factor, 8192, 1, 4)


REFUSED = {
    'general.architecture "phi3" is not supported; use a model with one of llama': {"general.architecture": "phi3"},
    "is a vision or audio projector; give the GGUF file of the model": {"general.architecture": "clip"},
    "is a LoRA adapter": {"general.type": "adapter"},
    "is a model for embeddings": {"llama.pooling_type": 3},
    'llama.rope.scaling.type "longrope" is not supported': {"llama.rope.scaling.type": "longrope"},
    "partial_rotary_factor .* rotates whole heads": {"llama.rope.dimension_count": 8},
    "weights are not rotated": {"prism.hadamard.version": 1},
    "llama.context_length must be a whole number": {"llama.context_length": None},
    "lacks the weights of its layers": {"llama.block_count": 2**30},
    r"blk.0.attn_q.weight has shape \[64, 32\], not \[": {"llama.attention.head_count": 2**30},
    "has no tensor blk.1.ffn_down.weight": lambda _: {"blk.1.ffn_down.weight": None},
    "the tensor blk.1.ffn_down.scale is not supported": lambda _: {"blk.1.ffn_down.scale": np.ones(1)},
    "rope_freqs.weight is neither": lambda _: {"rope_freqs.weight": np.array([1, 3, 2, 5, 1, 2, 8, 8])},
}


@pytest.mark.parametrize(("message", "change"), REFUSED.items(), ids=range(len(REFUSED)))
def test_what_would_not_run_as_it_should_is_refused_by_name(converted, tmp_path, message, change):
    path = rewrite(converted / "llama.gguf", tmp_path / "m.gguf", *([None, change] if callable(change) else [change]))
    with pytest.raises(KvtideError, match=message):
        Checkpoint(path)


def test_deepseek_v2_is_refused_for_its_router(converted, tmp_path):
    edit = {"blk.1.exp_probs_b.bias": None}
    path = rewrite(converted / "deepseek_v3.gguf", tmp_path / "m", {"deepseek2.expert_gating_func": 1}, lambda _: edit)
    with pytest.raises(KvtideError, match='"softmax" is not supported'):
        ModelConfig.read(path)


def test_generation_stops_at_each_end_token_of_the_file_and_at_none_beside_it(converted, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 9}')
    path = rewrite(converted / "llama.gguf", tmp_path / "m.gguf", {"tokenizer.ggml.eot_token_id": 7})
    assert ModelConfig.read(path).eos_token_ids == {2, 7}


def test_a_whole_file_and_any_of_its_parts_chat_alike(converted):
    def answer(path):
        with LLM(path, threads=1) as llm:
            (result,) = llm.chat([{"role": "user", "content": "Hello"}], SamplingParams(max_tokens=5, temperature=0))
        return result.outputs[0].token_ids

    first, second, *_ = sorted(converted.glob("llama-split-*"))
    assert locate(str(second)) == first
    assert len(whole := answer(converted / "llama.gguf")) == 5
    assert answer(second) == whole
