"""The fields that all families spell alike. `options` are those of the spec that is returned."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvtide.models.fields import Fields
from kvtide.models.layers import AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec, RecurrenceSpec
from kvtide.models.rope import read_rope, read_scaling
from kvtide.models.spec import ModelSpec

FUSED_EXPERTS = ("mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")  # as transformers holds them
SEPARATE_EXPERTS = ("mlp.gate.weight", *(f"mlp.experts.{{}}.{name}_proj.weight" for name in ("gate", "up", "down")))


def unwrap(config: Fields, text_type: str, is_tied: bool) -> Fields:
    """The text model's fields. The head belongs to the wrapper, and so does the choice to tie it."""
    text = config.within("text_config").with_defaults(model_type=text_type)
    return text.replacing(
        tie_word_embeddings=config.flag("tie_word_embeddings", is_tied or text.flag("tie_word_embeddings")),
    )


def model(fields: Fields, layer: Callable[[int], LayerSpec], **options: Any) -> ModelSpec:
    """`layer` is given each layer's index."""
    fields.choice("hidden_act", ("silu", "swish"), "silu")
    if fields.get("per_layer_config"):
        raise fields.unsupported("per_layer_config", "use a model whose layers all have one shape")
    if not fields.flag("is_causal", True):
        raise fields.unsupported("is_causal", "use a model with causal attention")
    rope = read_scaling(fields)
    stretched = rope.kind in ("linear", "yarn")  # a llama3 config states its scaled context
    max_positions = rope.original_positions * rope.factor if stretched else fields.count("max_position_embeddings")
    usual: dict[str, Any] = {
        "norm_eps": fields.number("rms_norm_eps", 1e-6),
        "tied_embeddings": fields.flag("tie_word_embeddings"),
    }
    return ModelSpec(
        vocab_size=fields.count("vocab_size"),
        hidden_size=fields.count("hidden_size"),
        layers=tuple(map(layer, range(fields.count("num_hidden_layers")))),
        max_positions=round(min(max_positions, 2**31 - 1)),
        **usual | options,
    )


def attention(fields: Fields, *, bias: bool = False, partial_rope: bool = False, **options: Any) -> AttentionSpec:
    """`bias` is that of all four projections."""
    num_heads = fields.count("num_attention_heads")
    num_kv_heads = fields.count("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise fields.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({num_heads})")
    head_dim = fields.count("head_dim", fields.count("hidden_size") // num_heads)
    if head_dim % 2:
        raise fields.invalid("head_dim", "even")
    rope = read_rope(fields, head_dim, may_be_partial=partial_rope)
    usual: dict[str, Any] = {"rope": rope, "qkv_bias": bias, "output_bias": bias}
    return AttentionSpec(num_heads, num_kv_heads, head_dim, **usual | options)


def mamba2(
    fields: Fields, heads: int, head_dim: int, state_size: int, groups_name: str, taps_name: str
) -> RecurrenceSpec:
    if heads % (groups := fields.count(groups_name)):
        raise fields.invalid(groups_name, f"a divisor of the number of Mamba heads ({heads})")
    limits = fields.get("time_step_limit", [0, math.inf])
    if isinstance(limits, list):
        limits = [
            math.inf if limit == {"__float__": "Infinity"} else limit for limit in limits
        ]  # transformers' spelling
    match limits:
        case [int() | float() as low, int() | float() as high] if 0 <= low <= high:
            taps, step_limits = fields.count(taps_name, least=2), (float(low), float(high))
            return RecurrenceSpec("mamba2", taps, heads, head_dim, groups, state_size, step_limits=step_limits)
    raise fields.invalid("time_step_limit", "the least step and the greatest")


def mlp(fields: Fields, prefix: str = "mlp", size: int | None = None, *, bias: bool = False) -> MlpSpec:
    names = tuple(f"{prefix}.{name}_proj" for name in ("gate", "up", "down"))
    return MlpSpec(size or fields.count("intermediate_size"), names, bias)


def experts(
    fields: Fields,
    count: int,
    size: int,
    *spellings: tuple[str, ...],
    renormalize: bool = True,
    top_k_name: str = "num_experts_per_tok",
) -> ExpertsSpec:
    if (top_k := fields.count(top_k_name)) > count:
        raise fields.invalid(top_k_name, f"at most the number of experts ({count})")
    return ExpertsSpec(count, top_k, size, renormalize, spellings)


def sigmoid_experts(fields: Fields, *spellings: tuple[str, ...]) -> ExpertsSpec:
    """With DeepSeek-V3's router."""
    count, size = fields.count("n_routed_experts"), fields.count("moe_intermediate_size")
    routed = experts(fields, count, size, *spellings, renormalize=fields.flag("norm_topk_prob", True))
    groups, kept = fields.count("n_group", 1), fields.count("topk_group", 1)
    if count % groups or (kept < groups and count < 2 * groups):
        raise fields.invalid("n_group", f"a divisor of n_routed_experts ({count}) that leaves two or more in a group")
    if kept > groups or kept * count // groups < routed.top_k:
        raise fields.invalid("topk_group", "at most n_group, and enough to hold num_experts_per_tok experts")
    return replace(
        routed,
        sigmoid_scores=True,
        expert_groups=(groups, kept) if kept < groups else None,
        routed_scale=fields.number("routed_scaling_factor", 1),
    )


def sliding_window(fields: Fields) -> int | None:
    return None if fields.get("sliding_window") is None else fields.count("sliding_window")


def slides(fields: Fields, index: int, by_default: bool) -> bool:
    """Whether this layer has the window. The default serves a config without `layer_types`."""
    if fields.get("layer_types") is None:
        return by_default
    kind = fields.of_layer("layer_types", index).choice("layer_types", ("full_attention", "sliding_attention"))
    return kind == "sliding_attention"


def window(fields: Fields, index: int, *, is_enabled: bool = True, by_default: bool = True) -> int | None:
    return sliding_window(fields) if slides(fields, index, by_default) and is_enabled else None
