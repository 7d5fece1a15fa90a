"""Ministral 3: Mistral whose queries grow with their position."""

from kvtide.models.families.common import attention, mlp, model, sliding_window
from kvtide.models.fields import Fields
from kvtide.models.layers import LayerSpec
from kvtide.models.spec import ModelSpec

_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


def read(config: Fields) -> ModelSpec:
    rope = config.table("rope_scaling") or config.table("rope_parameters") or _ROPE
    fields = config.replacing(rope_parameters=rope).with_defaults(
        max_position_embeddings=262144, num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5
    )
    scaling, position_scaling = Fields(rope, config.path), None
    if scaling.get("llama_4_scaling_beta"):
        position_scaling = scaling.number("llama_4_scaling_beta"), scaling.count("original_max_position_embeddings")
    mixer = attention(fields, window=sliding_window(fields), position_scaling=position_scaling)
    return model(fields, lambda _: LayerSpec(mixer, mlp(fields)))
