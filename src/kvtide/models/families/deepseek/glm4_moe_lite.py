"""GLM-4.7-Flash: DeepSeek-V3 with other sizes, and a list of the layers that have experts."""

from kvtide.models.families.deepseek.deepseek_v3 import latent_model
from kvtide.models.fields import Fields
from kvtide.models.spec import ModelSpec


def read(config: Fields) -> ModelSpec:
    fields = config.with_defaults(
        max_position_embeddings=202752,
        rms_norm_eps=1e-5,
        q_lora_rank=768,
        qk_nope_head_dim=192,
        v_head_dim=256,
        moe_intermediate_size=1536,
        n_routed_experts=64,
        num_experts_per_tok=4,
        routed_scaling_factor=1.8,
    )

    def has_experts(index: int) -> bool:
        if fields.get("mlp_layer_types") is None:
            return index >= fields.count("first_k_dense_replace", 1, least=0)
        return fields.of_layer("mlp_layer_types", index).choice("mlp_layer_types", ("dense", "sparse")) == "sparse"

    return latent_model(fields, has_experts)
