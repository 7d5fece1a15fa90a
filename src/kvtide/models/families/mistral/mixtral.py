"""Mixtral: Mistral with experts."""

from kvtide.models.families.common import FUSED_EXPERTS, attention, experts, model, sliding_window
from kvtide.models.fields import Fields
from kvtide.models.layers import LayerSpec
from kvtide.models.spec import ModelSpec

_PUBLISHED = (
    "block_sparse_moe.gate.weight",
    *(f"block_sparse_moe.experts.{{}}.{name}.weight" for name in ("w1", "w3", "w2")),
)


def read(config: Fields) -> ModelSpec:
    fields = config.with_defaults(
        max_position_embeddings=131072, num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6, num_experts_per_tok=2
    )
    count = fields.count("num_experts", fields.count("num_local_experts", 8))  # either name serves
    routed = experts(fields, count, fields.count("intermediate_size"), _PUBLISHED, FUSED_EXPERTS)
    return model(fields, lambda _: LayerSpec(attention(fields, window=sliding_window(fields)), routed))
