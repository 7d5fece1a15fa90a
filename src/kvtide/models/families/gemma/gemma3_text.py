"""Gemma 3: windows in most layers, a RoPE for each kind of layer, and norms before and after each part."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvtide.models.families.common import attention, mlp, model, slides
from kvtide.models.fields import Fields
from kvtide.models.layers import LayerSpec, MlpSpec, WeightNames
from kvtide.models.spec import ModelSpec

DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_NAMES = WeightNames(
    mixer_norms=("input_layernorm", "post_attention_layernorm"),
    feed_forward_norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)


def read(config: Fields) -> ModelSpec:
    fields = config.with_defaults(**DEFAULTS, vocab_size=262208, num_hidden_layers=26, sliding_window=4096)
    if fields.flag("use_bidirectional_attention"):
        raise fields.unsupported("use_bidirectional_attention", "use a model with causal attention")
    if fields.get("attn_logit_softcapping"):
        raise fields.unsupported("attn_logit_softcapping", "use a model that does not cap its attention scores")
    ropes = fields.within("rope_parameters")
    full = {"rope_theta": fields.get("rope_theta", 1e6)} | ropes.table("full_attention") | fields.table("rope_scaling")
    sliding = {"rope_theta": fields.get("rope_local_base_freq", 1e4)} | ropes.table("sliding_attention")

    def layer(index: int) -> LayerSpec:
        is_sliding = slides(fields, index, (index + 1) % fields.count("sliding_window_pattern", 6) > 0)
        mixer = attention(
            fields.replacing(rope_parameters=sliding if is_sliding else full, rope_scaling=None),
            bias=fields.flag("attention_bias"),
            window=fields.count("sliding_window") if is_sliding else None,
            qk_norm=True,
            score_scale=fields.number("query_pre_attn_scalar", 256) ** -0.5,
        )
        return LayerSpec(mixer, geglu(fields), post_norms=True)

    return gemma(fields, layer, gain_offset=1.0)


def geglu(fields: Fields) -> MlpSpec:
    fields.choice("hidden_activation", ("gelu_pytorch_tanh",), "gelu_pytorch_tanh")
    return replace(mlp(fields), activation="geglu")


def gemma(fields: Fields, layer: Callable[[int], LayerSpec], **options: Any) -> ModelSpec:
    """What Gemma 3 and 4 share. Their configs state the context after RoPE scaling."""
    return model(
        fields.replacing(hidden_act=None, rope_parameters=None, rope_scaling=None),
        layer,
        embedding_scale=math.sqrt(fields.count("hidden_size")),
        logit_cap=fields.number("final_logit_softcapping") if fields.get("final_logit_softcapping") else None,
        names=_NAMES,
        **options,
    )
