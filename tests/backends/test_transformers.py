"""Every backend, on every kind of checkpoint, against transformers in float32."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kvtide.models import families
from kvtide.text.tokenizer import Tokenizer
from tests.backends.harness import BACKENDS, load_backend, score
from tests.tiny import FAMILIES, PROSE, VOCAB_SIZE, make_checkpoint

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=150).tolist()
ORIGINAL = {"original_max_position_embeddings": 64}
ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"factor": 32.0, **ORIGINAL},
    "proportional": {"factor": 2.0, "partial_rotary_factor": 0.5},
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, **ROPES["yarn"]}
WINDOW = {"sliding_window": 45}
OPTIONS = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama without grouping": ("llama", {"num_key_value_heads": 6}),
    "llama with a large epsilon": ("llama", {"rms_norm_eps": 0.1}),
    "tied embeddings": ("llama", {"tie_word_embeddings": True}),
    "a window within a block": ("mistral", {"sliding_window": 7}),
    "a window across blocks": ("mistral", {"sliding_window": 45}),
    "no window": ("mistral", {"sliding_window": None}),
    "a window in later layers": ("qwen2", {"use_sliding_window": True, "sliding_window": 32, "max_window_layers": 1}),
    "qwen3 with biases": ("qwen3", {"attention_bias": True}),
    "granite with biases": ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "granite 4 without experts": ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
    "a dense layer among experts": ("qwen3_moe", {"mlp_only_layers": [1], "norm_topk_prob": True}),
    "experts in every other layer": ("qwen3_moe", {"decoder_sparse_step": 2, "use_sliding_window": True, **WINDOW}),
    "mixtral with a window": ("mixtral", WINDOW),
    "ministral3 with a window": ("ministral3", WINDOW),
    "granite 4 with groups, biases and limits": (
        "granitemoehybrid",
        {"mamba_n_groups": 2, "mamba_proj_bias": True, "mamba_conv_bias": False, "time_step_limit": [0.4, 0.9]},
    ),
    "qwen3.5 with biases and yarn": (
        "qwen3_5_text",
        {"attention_bias": True, "rope_parameters": YARN | {"partial_rotary_factor": 0.5}, "linear_conv_kernel_dim": 2},
    ),
    "qwen3-next with shares as they are": ("qwen3_next", {"norm_topk_prob": False}),
    "gemma 3 with scaled rope and biases": (
        "gemma3_text",
        {"attention_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "tie_word_embeddings": True},
    ),
    "gemma 4 with experts": (
        "gemma4_text",
        {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 21},
    ),
    "gemma 4 with nothing shared": (
        "gemma4_text",
        {
            "num_kv_shared_layers": 0,
            "attention_k_eq_v": False,
            "hidden_size_per_layer_input": 0,
            "attention_bias": True,
        },
    ),
    "latent experts": (
        "nemotron_h",
        {"moe_latent_size": 20, "mlp_bias": True, "use_bias": True, "norm_topk_prob": False},
    ),
    "lfm2 with biases": ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}),
    "a latent with biases": ("glm4_moe_lite", {"attention_bias": True, "rope_interleave": False, "rms_norm_eps": 0.1}),
    "plain queries with biases": ("deepseek_v3", {"attention_bias": True, "n_shared_experts": 2}),
}


def oracle(folder, tokens):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    with torch.inference_mode():
        logits = model(torch.tensor([tokens[:-1]]), use_cache=False).logits[0]
        return -torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:]), reduction="none").numpy()


def assert_agrees(folder):
    expected = oracle(folder, TOKENS)
    for name in BACKENDS:
        # What is left is the rounding of keys and values to 16 bits.
        np.testing.assert_allclose(score(load_backend(name, folder), TOKENS, 70), expected, atol=0.01, err_msg=name)


def edit_config(folder, *, drop=(), **fields):
    path = folder / "config.json"
    kept = {name: value for name, value in json.loads(path.read_text()).items() if name not in drop}
    path.write_text(json.dumps(kept | fields))


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | edit(tensors), path, {"format": "pt"})


@pytest.fixture
def llama(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "llama")


def test_the_table_has_every_family():
    assert set(FAMILIES) == set(families.FAMILIES)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((family, "bfloat16") for family in FAMILIES),
        *product(["llama", "granitemoehybrid", "glm4_moe_lite"], ["float16", "float32"]),
    ],
)
def test_each_family_and_each_dtype_agrees(tmp_path, family, dtype):
    assert_agrees(make_checkpoint(tmp_path, family, dtype))


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "qwen3_5_moe_text", "nemotron_h", "glm4_moe_lite"])
def test_experts_agree_under_the_names_that_transformers_holds_them_by(tmp_path, family):
    model = AutoModelForCausalLM.from_pretrained(make_checkpoint(tmp_path, family))
    assert not any(name.endswith("up_proj") for name in load_file(tmp_path / "model.safetensors"))
    save_file(model.state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    assert_agrees(tmp_path)


@pytest.mark.parametrize(("family", "fields"), OPTIONS.values(), ids=OPTIONS)
def test_each_option_of_a_family_agrees(tmp_path, family, fields):
    if "time_step_limit" in fields:
        pytest.importorskip("transformers", minversion="5.25", reason="older versions compute this case differently")
    assert_agrees(make_checkpoint(tmp_path, family, **fields))


def test_a_qwen_window_counts_only_when_it_is_switched_on(tmp_path):
    make_checkpoint(tmp_path, "qwen2")
    edit_config(tmp_path, drop=["layer_types"], sliding_window=8, use_sliding_window=False, max_window_layers=0)
    assert_agrees(tmp_path)


@pytest.mark.parametrize(
    ("kind", "spelling"),
    [*product(ROPES, ["rope_parameters"]), ("llama3", "rope_type"), ("yarn", "type"), ("default", "type")],
)
def test_each_rope_and_each_spelling_agrees(llama, kind, spelling):
    if spelling == "rope_parameters":
        edit_config(llama, rope_parameters={"rope_type": kind, "rope_theta": 500.0, **ROPES[kind]})
    else:
        edit_config(llama, drop=["rope_parameters"], rope_theta=500.0, rope_scaling={spelling: kind, **ROPES[kind]})
    assert_agrees(llama)


@pytest.mark.parametrize(
    "fields",
    [
        {"attention_factor": 0.8},
        {"beta_fast": 4.0, "beta_slow": 2.0},
        {"truncate": False},
        {"mscale": 1.0, "mscale_all_dim": 0.5},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_each_option_of_yarn_agrees(llama, fields):
    edit_config(llama, rope_parameters=YARN | fields)
    assert_agrees(llama)


@pytest.mark.parametrize("scale", [1, -1], ids=["equal", "different"])
def test_a_tied_model_that_also_stores_its_head_agrees(llama, scale):
    edit_config(llama, tie_word_embeddings=True)
    edit_weights(llama, lambda tensors: {"lm_head.weight": tensors["model.embed_tokens.weight"] * scale})
    assert_agrees(llama)


def test_mixed_dtypes_agree(llama):
    names = ["model.layers.0.self_attn.k_proj.weight", "model.layers.1.mlp.up_proj.weight", "model.norm.weight"]
    edit_weights(llama, lambda tensors: {name: tensors[name].float() * 1.01 for name in names})
    assert_agrees(llama)


@pytest.mark.parametrize("stray", ["consolidated.safetensors", "model-00009-of-00009.safetensors", "model.safetensors"])
def test_shards_beside_a_stray_file_agree(tiny_model, tmp_path, stray):
    make_checkpoint(tmp_path, seed=1, max_shard_size="60KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    shutil.copy(tiny_model / "model.safetensors", tmp_path / stray)
    assert_agrees(tmp_path)


@pytest.fixture(scope="module")
def smollm_prose(smollm):
    ending = (
        "\nAsk her what it is for, and she will tell you that the forecast was wrong twice last autumn, and that her "
        "grandmother keeps the potatoes in the cellar. She has filled two books so far. She keeps them in a tin under "
        "her bed, and she has asked for another for her birthday."
    )
    tokens = Tokenizer(smollm).encode(PROSE + ending)[:1501]
    assert len(tokens) == 1501
    return tokens, oracle(smollm, tokens)


@pytest.mark.parametrize(("name", "count"), [("cpu", 1500), ("reference", 150), ("torch", 150)])
def test_smollm_agrees(smollm, smollm_prose, name, count):
    tokens, expected = smollm_prose[0][: count + 1], smollm_prose[1][:count]
    errors = np.abs(score(load_backend(name, smollm, num_blocks=48), tokens, chunk=count // 2) - expected)
    print(f"{name}: mean {errors.mean():.5f}, max {errors.max():.5f}")
    assert errors.mean() < 0.003
    assert errors.max() < 0.05
