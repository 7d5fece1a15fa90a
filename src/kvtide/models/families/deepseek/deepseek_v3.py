"""DeepSeek-V3: latent attention, and after the first layers experts with a shared one."""

import math
from collections.abc import Callable
from dataclasses import replace

from kvtide.models.families.common import FUSED_EXPERTS, SEPARATE_EXPERTS, mlp, model, sigmoid_experts
from kvtide.models.fields import Fields
from kvtide.models.layers import AttentionSpec, LatentSpec, LayerSpec
from kvtide.models.rope import read_rope, rope_fields
from kvtide.models.spec import ModelSpec


def read(config: Fields) -> ModelSpec:
    fields = config.with_defaults(
        max_position_embeddings=4096,
        q_lora_rank=1536,
        qk_nope_head_dim=128,
        v_head_dim=128,
        moe_intermediate_size=2048,
        n_routed_experts=256,
        num_experts_per_tok=8,
        n_group=8,
        topk_group=4,
        routed_scaling_factor=2.5,
    )
    return latent_model(fields, lambda index: index >= fields.count("first_k_dense_replace", 3, least=0))


def latent_model(fields: Fields, has_experts: Callable[[int], bool]) -> ModelSpec:
    fields.choice("scoring_func", ("sigmoid",), "sigmoid")
    fields.choice("topk_method", ("noaux_tc",), "noaux_tc")
    if fields.count("moe_layer_freq", 1) != 1:
        raise fields.unsupported("moe_layer_freq", "use a model with experts in all of its later layers")
    mixer = _attention(fields)

    def layer(index: int) -> LayerSpec:
        if not has_experts(index):
            return LayerSpec(mixer, mlp(fields))
        routed = sigmoid_experts(fields, SEPARATE_EXPERTS, FUSED_EXPERTS)
        size = routed.size * fields.count("n_shared_experts", 1, least=0)
        return LayerSpec(mixer, replace(routed, shared_mlp=mlp(fields, "mlp.shared_experts", size) if size else None))

    return model(fields, layer)


def _attention(fields: Fields) -> AttentionSpec:
    rank, rope_dim = fields.count("kv_lora_rank", 512), fields.count("qk_rope_head_dim", 64)
    if rope_dim % 2:
        raise fields.invalid("qk_rope_head_dim", "even")
    if rank <= rope_dim or (rank + rope_dim) % 4:
        advice = "use a model in which it exceeds qk_rope_head_dim, and their sum is a multiple of 4"
        raise fields.unsupported("kv_lora_rank", advice)
    query_rank = fields.count("q_lora_rank") if fields.get("q_lora_rank") is not None else None
    sizes = fields.count("qk_nope_head_dim"), fields.count("v_head_dim")
    latent = LatentSpec(rank, rope_dim, *sizes, query_rank, fields.flag("rope_interleave", True))
    rope, scale = read_rope(fields, rope_dim), (latent.plain_dim + rope_dim) ** -0.5
    if rope.partial:
        raise rope_fields(fields).unsupported(
            "partial_rotary_factor", "use a model that rotates all of qk_rope_head_dim"
        )
    if (scaling := rope_fields(fields)).get("mscale_all_dim"):
        scale *= (1 + 0.1 * scaling.number("mscale_all_dim") * math.log(max(rope.factor, 1))) ** 2
    return AttentionSpec(
        fields.count("num_attention_heads"),
        1,
        (rank + rope_dim) // 2,
        replace(rope, partial=(rope_dim // 2, rope_dim)),
        qkv_bias=fields.flag("attention_bias"),
        output_bias=fields.flag("attention_bias"),
        score_scale=scale,
        latent=latent,
    )
