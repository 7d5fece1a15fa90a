"""Qwen3.5 with experts, and a shared one behind a gate."""

from dataclasses import replace

from kvtide.models.families.common import FUSED_EXPERTS, SEPARATE_EXPERTS, experts, mlp
from kvtide.models.families.qwen.qwen3_5_text import hybrid
from kvtide.models.fields import Fields
from kvtide.models.layers import ExpertsSpec
from kvtide.models.spec import ModelSpec


def read(config: Fields) -> ModelSpec:
    routed = gated_experts(config.with_defaults(num_experts=256, num_experts_per_tok=8), renormalize=True)
    return hybrid(config, lambda _: routed)


def gated_experts(fields: Fields, *, renormalize: bool) -> ExpertsSpec:
    count, size = fields.count("num_experts"), fields.count("moe_intermediate_size", 512)
    routed = experts(fields, count, size, SEPARATE_EXPERTS, FUSED_EXPERTS, renormalize=renormalize)
    shared = mlp(fields, "mlp.shared_expert", fields.count("shared_expert_intermediate_size", 512))
    return replace(routed, shared_mlp=shared, shared_gate=True)
