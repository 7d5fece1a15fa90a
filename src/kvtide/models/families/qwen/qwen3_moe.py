"""Qwen3 with experts, in all layers or in some."""

from kvtide.models.families.common import (
    FUSED_EXPERTS,
    SEPARATE_EXPERTS,
    attention,
    experts,
    mlp,
    model,
    sliding_window,
)
from kvtide.models.fields import Fields
from kvtide.models.layers import LayerSpec
from kvtide.models.spec import ModelSpec


def read(config: Fields) -> ModelSpec:
    fields = config.with_defaults(
        max_position_embeddings=32768, num_key_value_heads=4, sliding_window=4096, num_experts_per_tok=8
    )
    window = sliding_window(fields) if fields.flag("use_sliding_window") else None
    mixer = attention(fields, bias=fields.flag("attention_bias"), qk_norm=True, window=window)
    count = fields.count("num_experts", fields.count("num_local_experts", 128, least=0), least=0)  # either name serves

    def layer(index: int) -> LayerSpec:
        if not count or not is_sparse(fields, index):
            return LayerSpec(mixer, mlp(fields))
        size, renormalize = fields.count("moe_intermediate_size", 768), fields.flag("norm_topk_prob")
        return LayerSpec(mixer, experts(fields, count, size, SEPARATE_EXPERTS, FUSED_EXPERTS, renormalize=renormalize))

    return model(fields, layer)


def is_sparse(fields: Fields, index: int) -> bool:
    return index not in fields.indices("mlp_only_layers") and (index + 1) % fields.count("decoder_sparse_step", 1) == 0
