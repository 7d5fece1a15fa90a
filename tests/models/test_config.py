import codecs
import json
import re
from dataclasses import dataclass, replace

import pytest

from kvtide.models.config import ModelConfig
from kvtide.models.layers import AttentionSpec, RopeSpec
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


@pytest.fixture
def read(tmp_path):
    def read(**fields):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | fields))
        return ModelConfig.read(tmp_path)

    return read


def test_absent_and_null_fields_take_their_defaults(read):
    config = read()
    assert (config.num_kv_heads, config.head_dim, config.rope.theta, config.windows) == (8, 8, 10_000, (None,) * 3)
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
    assert read(num_key_value_heads=2, **fields).windows == windows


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
        ({"quantization_config": {"quant_method": "awq"}}, "use the model's bf16, f16 or f32 checkpoint"),
        ({"hidden_size": "64"}, 'hidden_size must be a whole number of at least 1, but is "64"'),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be a whole number of at least 1, but is 0"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must be a divisor of num_attention_heads (8)"),
        ({"head_dim": 7}, "head_dim must be even"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"layer_types": ["full_attention"]}, "one entry for each of the 3 layers"),
        ({"layer_types": ["linear_attention"] * 3}, 'layer_types "linear_attention" is not supported'),
        ({"eos_token_id": "</s>"}, "eos_token_id must be a token id"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention", "mamba", "attention"]}, 'layer_types "mamba"'),
        ({"model_type": "granitemoehybrid"}, "layer_types must be a list"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok must be at most the number of exp"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling must be a number above 0"),
        ({"model_type": "mistral3", "text_config": {"model_type": "gpt2"}}, 'model_type "gpt2" is not supported'),
        ({"model_type": "mistral3", "quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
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
    odd = replace(first, mixer=Capped(**vars(first.mixer) | {"rope": RopeSpec(theta=5.0)}, soft_cap=30))
    with pytest.raises(KvtideError, match=f"the {backend} backend .* lacks rope that differs between layers, soft_cap"):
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
    ]
    assert len({json.dumps(read(**fields).identity()) for fields in changes}) == len(changes)


def test_a_config_saved_on_windows_reads_the_same(read, tmp_path):
    clean = read()
    (tmp_path / "config.json").write_bytes(codecs.BOM_UTF8 + json.dumps(LLAMA, indent=2).replace("\n", "\r\n").encode())
    assert ModelConfig.read(tmp_path) == clean


def test_a_folder_without_a_config_is_named(tmp_path):
    with pytest.raises(KvtideError, match=r"has no config\.json"):
        ModelConfig.read(tmp_path)
