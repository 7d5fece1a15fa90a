"""The fields that all families spell alike. `options` are those of the spec that is returned."""

from collections.abc import Callable
from typing import Any

from kvtide.models.fields import Fields
from kvtide.models.layers import AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec
from kvtide.models.rope import read_rope
from kvtide.models.spec import ModelSpec

FUSED_EXPERTS = ("mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")  # as transformers holds them


def model(fields: Fields, layer: Callable[[int], LayerSpec], **options: float) -> ModelSpec:
    """`layer` is given each layer's index."""
    rope = read_rope(fields)
    stretched = rope.kind in ("linear", "yarn")  # a llama3 config states its scaled context
    max_positions = rope.original_positions * rope.factor if stretched else fields.count("max_position_embeddings")
    return ModelSpec(
        vocab_size=fields.count("vocab_size"),
        hidden_size=fields.count("hidden_size"),
        layers=tuple(map(layer, range(fields.count("num_hidden_layers")))),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        max_positions=round(min(max_positions, 2**31 - 1)),
        tied_embeddings=fields.flag("tie_word_embeddings"),
        **options,
    )


def attention(fields: Fields, *, bias: bool = False, **options: Any) -> AttentionSpec:
    """`bias` is that of all four projections."""
    num_heads = fields.count("num_attention_heads")
    num_kv_heads = fields.count("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise fields.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({num_heads})")
    head_dim = fields.count("head_dim", fields.count("hidden_size") // num_heads)
    if head_dim % 2:
        raise fields.invalid("head_dim", "even")
    usual: dict[str, Any] = {"rope": read_rope(fields), "qkv_bias": bias, "output_bias": bias}
    return AttentionSpec(num_heads, num_kv_heads, head_dim, **usual | options)


def mlp(fields: Fields, *, bias: bool = False) -> MlpSpec:
    return MlpSpec(fields.count("intermediate_size"), ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"), bias)


def experts(
    fields: Fields, count: int, size: int, *spellings: tuple[str, ...], renormalize: bool = True
) -> ExpertsSpec:
    if (top_k := fields.count("num_experts_per_tok")) > count:
        raise fields.invalid("num_experts_per_tok", f"at most the number of experts ({count})")
    return ExpertsSpec(count, top_k, size, renormalize, spellings)


def sliding_window(fields: Fields) -> int | None:
    return None if fields.get("sliding_window") is None else fields.count("sliding_window")


def window(fields: Fields, index: int, *, is_enabled: bool = True, slides: bool = True) -> int | None:
    """`slides` tells whether this layer has the window if the config has no `layer_types`."""
    if fields.get("layer_types") is not None:
        kind = fields.of_layer("layer_types", index).choice("layer_types", ("full_attention", "sliding_attention"))
        slides = kind == "sliding_attention"
    return sliding_window(fields) if is_enabled and slides else None
