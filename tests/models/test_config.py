import codecs
import json
import re
from dataclasses import dataclass, replace

import pytest

from kvtide.models.config import ModelConfig
from kvtide.models.layers import AttentionSpec
from kvtide.support.errors import KvtideError
from tests.backends.harness import BACKENDS

LLAMA = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "max_position_embeddings": 1000,
}
GRANITE = {"model_type": "granitemoehybrid", "layer_types": ["attention", "mamba", "attention"]}
GEMMA_3 = {"model_type": "gemma3_text", "sliding_window_pattern": 2}
GEMMA_4 = {"model_type": "gemma4_text", "vocab_size_per_layer_input": 100}
QWEN = {"model_type": "qwen3_next", "full_attention_interval": 2}
NEMOTRON = {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*"}
GLM = {"model_type": "glm4_moe_lite"}


@pytest.fixture
def read(tmp_path):
    def read(**fields):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | fields))
        return ModelConfig.read(tmp_path)

    return read


def test_absent_and_null_fields_take_their_defaults(read):
    config = read()
    (group,) = config.groups
    assert (group.num_kv_heads, group.head_dim, group.rope.theta, group.window) == (8, 8, 10_000, None)
    assert read(head_dim=None, num_key_value_heads=None, rope_scaling=None, eos_token_id=None) == config


@pytest.mark.parametrize(
    ("fields", "windows"),
    [
        ({"model_type": "llama", "sliding_window": 16}, (None, None, None)),
        ({"model_type": "mistral"}, (4096, 4096, 4096)),
        ({"model_type": "mistral", "sliding_window": None}, (None, None, None)),
        ({"model_type": "qwen2", "sliding_window": 16, "max_window_layers": 0}, (None, None, None)),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2}, (None, None, 4096)),
        (
            {"model_type": "mistral", "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
            (4096, None, 4096),
        ),
    ],
)
def test_windows_follow_the_family(read, fields, windows):
    assert tuple(layer.mixer.window for layer in read(num_key_value_heads=2, **fields).layers) == windows


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        ({"type": "linear", "factor": 2}, 2000),
        ({"type": "yarn", "factor": 4}, 4000),
        ({"type": "yarn", "factor": 4, "original_max_position_embeddings": 800}, 3200),
        ({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}, 1000),
    ],
)
def test_the_context_includes_rope_scaling(read, scaling, context):
    assert read(rope_scaling=scaling).max_positions == context


def test_eos_ids_are_gathered_from_both_files(read, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9.0, -1, 100]}')
    assert read(eos_token_id=2).eos_token_ids == {2, 7, 9}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type "gpt2" is not supported; use a model with one of llama, mistral, qwen2'),
        ({"model_type": None}, "model_type must be one of llama"),
        ({"model_type": ["llama"]}, 'model_type ["llama"] is not supported'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_type "dynamic" is not supported'),
        ({"rope_parameters": {"rope_type": "longrope"}}, 'rope_type "longrope" is not supported'),
        ({"rope_parameters": {"full_attention": {"rope_theta": 10}}}, "the same RoPE settings in every layer"),
        ({"rope_scaling": {"type": "linear"}}, "factor must be a number above 0, but is missing"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"rope_theta": float("nan")}, "rope_theta must be a number above 1, but is NaN"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5 is not supported"),
        ({"hidden_act": "gelu"}, 'hidden_act "gelu" is not supported'),
        ({"hidden_size": "64"}, 'hidden_size must be a whole number of at least 1, but is "64"'),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be a whole number of at least 1, but is 0"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must be a divisor of num_attention_heads (8)"),
        ({"head_dim": 7}, "head_dim must be even"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"layer_types": ["full_attention"]}, "one entry for each of the 3 layers"),
        ({"layer_types": ["linear_attention"] * 3}, 'layer_types "linear_attention" is not supported'),
        ({"eos_token_id": "</s>"}, "eos_token_id must be a token id"),
        (GRANITE | {"layer_types": ["mamba"] * 3}, "the model has no attention layer"),
        (GRANITE | {"mamba_n_heads": 5}, "mamba_n_heads must be a divisor"),
        (GRANITE | {"mamba_d_head": 5}, "mamba_d_head must be"),
        (GRANITE | {"mamba_n_groups": 3}, "mamba_n_groups must be a divisor"),
        (GRANITE | {"time_step_limit": [2, 1]}, "time_step_limit must be the least step and the greatest"),
        (GEMMA_3 | {"attn_logit_softcapping": 50}, "attn_logit_softcapping 50 is not supported"),
        (GEMMA_3 | {"use_bidirectional_attention": True}, "use_bidirectional_attention true is not supported"),
        (GEMMA_3 | {"hidden_activation": "gelu"}, 'hidden_activation "gelu" is not supported'),
        (GEMMA_4 | {"use_bidirectional_attention": "all"}, 'use_bidirectional_attention "all" is not supported'),
        (GEMMA_4 | {"num_kv_shared_layers": 1}, "num_kv_shared_layers must be so few"),
        (GEMMA_4 | {"vocab_size_per_layer_input": 50}, "vocab_size_per_layer_input 50 is not supported"),
        (GEMMA_4 | {"per_layer_config": {"2": {"sliding_window": 3}}}, "layers differ only in their heads"),
        (QWEN | {"output_gate_type": "sigmoid"}, 'output_gate_type "sigmoid" is not supported'),
        (QWEN | {"linear_num_key_heads": 5}, "linear_num_key_heads must be a divisor"),
        (QWEN | {"partial_rotary_factor": 2}, "partial_rotary_factor must be at most 1"),
        (NEMOTRON | {"hybrid_override_pattern": "M*X"}, 'hybrid_override_pattern "M*X" is not supported'),
        (NEMOTRON | {"mlp_hidden_act": "silu"}, 'mlp_hidden_act "silu" is not supported'),
        (NEMOTRON | {"sliding_window": 9}, "sliding_window 9 is not supported"),
        (GLM | {"scoring_func": "softmax"}, 'scoring_func "softmax" is not supported'),
        (GLM | {"kv_lora_rank": 66}, "kv_lora_rank 66 is not supported"),
        (GLM | {"n_group": 32}, "topk_group must be at most n_group, and enough"),
        ({"model_type": "granitemoehybrid"}, "layer_types must be a list"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok must be at most the number of exp"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling must be a number above 0"),
        ({"model_type": "mistral3", "text_config": {"model_type": "gpt2"}}, 'model_type "gpt2" is not supported'),
    ],
)
def test_what_cannot_be_run_as_written_is_refused_by_name(read, fields, message):
    with pytest.raises(KvtideError, match=rf"config\.json: .*{re.escape(message)}"):
        read(**fields)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_backend_refuses_an_option_that_it_lacks_by_name_before_it_reads_a_weight(read, backend):
    @dataclass(frozen=True)
    class Capped(AttentionSpec):
        soft_cap: float | None = None

    config = read()
    first = config.layers[0]
    odd = replace(first, mixer=Capped(**vars(first.mixer), soft_cap=30))
    with pytest.raises(KvtideError, match=f"the {backend} backend .* lacks soft_cap"):
        BACKENDS[backend](replace(config, layers=(first, odd)), None, 1)


def test_each_field_that_changes_keys_and_values_changes_the_identity(read):
    granite = {"model_type": "granitemoehybrid", "layer_types": ["attention"] * 3}
    rope = {"original_max_position_embeddings": 64}
    changes = [
        granite,
        *(granite | {f"{name}_multiplier": 2} for name in ("embedding", "attention", "residual")),
        *(granite | {name: 3} for name in ("num_local_experts", "num_experts_per_tok", "shared_intermediate_size")),
        granite | {"position_embedding_type": "rope"},
        *({"model_type": "qwen3_moe", "norm_topk_prob": flag} for flag in (False, True)),
        *({"model_type": "ministral3", "rope_parameters": rope | {"llama_4_scaling_beta": beta}} for beta in (0, 1, 2)),
        *(GRANITE, GEMMA_3, GEMMA_4, QWEN, NEMOTRON, GLM, {"model_type": "gpt_oss"}),
        *(GRANITE | change for change in ({"time_step_limit": [0, 1]}, {"mamba_n_groups": 2}, {"mamba_d_conv": 3})),
        *(GEMMA_3 | {name: 7} for name in ("sliding_window", "rope_local_base_freq", "query_pre_attn_scalar")),
        *(GEMMA_4 | change for change in ({"attention_k_eq_v": True}, {"hidden_size_per_layer_input": 0})),
        QWEN | {"partial_rotary_factor": 0.5},
        NEMOTRON | {"layer_norm_epsilon": 0.1},
        *(GLM | change for change in ({"rope_interleave": False}, {"routed_scaling_factor": 1}, {"n_group": 2})),
        {"model_type": "gpt_oss", "swiglu_limit": 3},
        *({"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": share}} for share in (0.5, 1)),
    ]
    assert len({json.dumps(read(**fields).identity()) for fields in changes}) == len(changes)


def test_the_identity_does_not_depend_on_how_layers_are_grouped(read):
    config = read(**GEMMA_3, sliding_window=100, rope_local_base_freq=1e6)
    short = replace(config, served_positions=50)
    assert len(config.groups) > len(short.groups)
    assert (config.identity(), config.features) == (short.identity(), short.features)


def test_gemma_states_its_context_after_rope_scaling(read):
    assert read(**GEMMA_3, rope_scaling={"rope_type": "linear", "factor": 8}).max_positions == 1000


def test_a_config_saved_on_windows_reads_the_same(read, tmp_path):
    clean = read()
    (tmp_path / "config.json").write_bytes(codecs.BOM_UTF8 + json.dumps(LLAMA, indent=2).replace("\n", "\r\n").encode())
    assert ModelConfig.read(tmp_path) == clean


def test_a_folder_without_a_config_is_named(tmp_path):
    with pytest.raises(KvtideError, match=r"has no config\.json"):
        ModelConfig.read(tmp_path)
