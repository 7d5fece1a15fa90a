"""A model's shape and settings, read as transformers reads them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kvtide.contract.layout import BlockLayout
from kvtide.models.fields import Fields
from kvtide.support.errors import KvtideError
from kvtide.support.files import read_json

# What a config means when it leaves a field out. An explicit null is not the same: it turns a window off.
_FAMILY_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
}


@dataclass(frozen=True)
class RopeConfig:
    kind: str = "default"  # or linear, llama3, yarn
    theta: float = 10_000.0
    factor: float = 1.0  # how much the slowest channels are slowed
    original_positions: int = 0  # the context before scaling
    # llama3 and YaRN slow down the channels that turn fewer than `slow_turns` times within the original context,
    # keep those that turn more than `fast_turns` times, and blend the rest.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    truncate: bool = False  # YaRN: the blend starts and ends on whole channels
    attention_factor: float = 1.0  # YaRN: multiplies cos and sin


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int  # the usable context, RoPE scaling included
    windows: tuple[int | None, ...]  # for each layer: a token sees this many of the last rows, its own included
    rope: RopeConfig
    eos_token_ids: frozenset[int]
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool

    @property
    def layout(self) -> BlockLayout:
        return BlockLayout(self.num_layers, self.num_kv_heads, self.head_dim)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        if not path.is_file():
            raise KvtideError(f"{folder} has no config.json; give a model folder in the Hugging Face format")
        values = read_json(path)
        family = Fields(values, path).choice("model_type", tuple(_FAMILY_DEFAULTS))
        fields = Fields(_FAMILY_DEFAULTS[family] | values, path)
        _refuse_unsupported(fields)

        vocab_size, hidden_size = fields.count("vocab_size"), fields.count("hidden_size")
        num_layers, num_heads = fields.count("num_hidden_layers"), fields.count("num_attention_heads")
        num_kv_heads = fields.count("num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise fields.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({num_heads})")
        head_dim = fields.count("head_dim", hidden_size // num_heads)
        if head_dim % 2:
            raise fields.invalid("head_dim", "even")
        rope = _read_rope(fields)
        stretched = rope.kind in ("linear", "yarn")  # a llama3 config states its scaled context
        max_positions = rope.original_positions * rope.factor if stretched else fields.count("max_position_embeddings")
        attention_bias = family in ("llama", "qwen3") and fields.flag("attention_bias")
        return cls(
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            intermediate_size=fields.count("intermediate_size"),
            num_layers=num_layers,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            norm_eps=fields.number("rms_norm_eps", 1e-6),
            max_positions=round(min(max_positions, 2**31 - 1)),
            windows=_read_windows(fields, family, num_layers),
            rope=rope,
            eos_token_ids=_read_eos(fields, vocab_size),
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=family == "llama" and fields.flag("mlp_bias"),
            qk_norm=family == "qwen3",
            tied_embeddings=fields.flag("tie_word_embeddings"),
        )


def _refuse_unsupported(fields: Fields) -> None:
    names = fields.get("architectures", [])
    if not isinstance(names, list) or not all(str(name).endswith("ForCausalLM") for name in names):
        raise fields.unsupported("architectures", "use a text generation (ForCausalLM) model")
    fields.choice("hidden_act", ("silu", "swish"), "silu")
    if fields.get("quantization_config"):
        raise fields.unsupported("quantization_config", "use the model's bf16, f16 or f32 checkpoint")
    if fields.get("per_layer_config"):
        raise fields.unsupported("per_layer_config", "use a model whose layers all have one shape")
    if not fields.flag("is_causal", True):
        raise fields.unsupported("is_causal", "use a model with causal attention")


def _read_rope(config: Fields) -> RopeConfig:
    """Old configs have `rope_scaling` beside `rope_theta`; new ones hold both in `rope_parameters`."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    table = config.table(key)
    if any(isinstance(value, dict) for value in table.values()):
        raise config.unsupported(key, "use a model with the same RoPE settings in every layer")
    inherited = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    fields = Fields(inherited | {"rope_type": table.get("type")} | table, config.path)
    if fields.get("partial_rotary_factor", 1) != 1:
        raise fields.unsupported("partial_rotary_factor", "use a model that rotates whole heads")

    kind = fields.choice("rope_type", ("default", "linear", "llama3", "yarn"), "default")
    theta = fields.number("rope_theta", 10_000, above=1)
    stated = config.count("max_position_embeddings")
    if kind == "default":
        return RopeConfig(kind, theta, original_positions=stated)
    if kind == "linear":
        return RopeConfig(kind, theta, fields.number("factor"), stated)
    name = "original_max_position_embeddings"
    original = config.count(name, fields.count(name, stated))
    if kind == "llama3":
        slow = fields.number("low_freq_factor")
        fast = fields.number("high_freq_factor", above=slow)
        return RopeConfig(kind, theta, fields.number("factor"), original, slow, fast)
    factor = fields.number("factor", stated / original)
    return RopeConfig(
        kind,
        theta,
        factor,
        original,
        slow_turns=fields.number("beta_slow", 1),
        fast_turns=fields.number("beta_fast", 32),
        truncate=fields.flag("truncate", True),
        attention_factor=fields.number("attention_factor", _yarn_attention_factor(fields, factor)),
    )


def _yarn_attention_factor(fields: Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if fields.get("mscale") and fields.get("mscale_all_dim"):
        return (1 + growth * fields.number("mscale")) / (1 + growth * fields.number("mscale_all_dim"))
    return 1 + growth


def _read_windows(fields: Fields, family: str, num_layers: int) -> tuple[int | None, ...]:
    enabled = family == "mistral" or (family != "llama" and fields.flag("use_sliding_window"))
    window = fields.count("sliding_window") if enabled and fields.get("sliding_window") is not None else None
    kinds = fields.get("layer_types")
    if kinds is None:
        first = 0 if family == "mistral" else fields.count("max_window_layers", 28, least=0)
        return tuple(window if layer >= first else None for layer in range(num_layers))
    if not isinstance(kinds, list) or len(kinds) != num_layers:
        raise fields.invalid("layer_types", f"a list with one entry for each of the {num_layers} layers")
    for kind in kinds:
        Fields({"layer_types": kind}, fields.path).choice("layer_types", ("full_attention", "sliding_attention"))
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _read_eos(config: Fields, vocab_size: int) -> frozenset[int]:
    sources = [config]
    if (path := config.path.with_name("generation_config.json")).is_file():
        sources.append(Fields(read_json(path), path))
    found: set[int] = set()
    for fields in sources:
        value = fields.get("eos_token_id", [])
        tokens = value if isinstance(value, list) else [value]
        if any(type(token) not in (int, float) or token % 1 for token in tokens):
            raise fields.invalid("eos_token_id", "a token id or a list of them")
        # Some configs write -1, or an id that the model cannot produce, to mean "none".
        found.update(int(token) for token in tokens if 0 <= token < vocab_size)
    return frozenset(found)
