"""gpt-oss: a window in every other layer, attention sinks, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from kvtide.models.families.common import attention, experts, model, slides
from kvtide.models.fields import Fields
from kvtide.models.layers import LayerSpec
from kvtide.models.spec import ModelSpec

_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
_EXPERTS = ("mlp.router.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")


def read(config: Fields) -> ModelSpec:
    fields = config.with_defaults(
        max_position_embeddings=131072,
        num_key_value_heads=8,
        head_dim=64,
        sliding_window=128,
        rms_norm_eps=1e-5,
        rope_theta=150_000,
        rope_parameters=_ROPE,
        num_experts_per_tok=4,
    )
    count = fields.count("num_experts", fields.count("num_local_experts", 128))  # either name serves
    routed = replace(
        experts(fields, count, fields.count("intermediate_size"), _EXPERTS),
        activation="clamped_swiglu",
        clamp=(fields.number("swiglu_alpha", 1.702), fields.number("swiglu_limit", 7)),
        expert_bias=True,
        interleaved=True,
    )

    def layer(index: int) -> LayerSpec:
        rows = fields.count("sliding_window") if slides(fields, index, by_default=index % 2 == 0) else None
        return LayerSpec(attention(fields, bias=fields.flag("attention_bias", True), window=rows, sinks=True), routed)

    return model(fields, layer)
