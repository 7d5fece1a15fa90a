"""Granite 4 whose layers are all attention: a shared MLP, perhaps beside experts, and perhaps no RoPE."""

from dataclasses import replace

from kvtide.models.families import granite, granitemoe
from kvtide.models.fields import Fields
from kvtide.models.layers import MlpSpec
from kvtide.models.spec import ModelSpec


def read(config: Fields) -> ModelSpec:
    fields = config.with_defaults(layer_types=config.get("layers_block_type"))
    for index in range(fields.count("num_hidden_layers")):
        fields.of_layer("layer_types", index).choice("layer_types", ("attention", "full_attention"))
    fields.choice("normalization_function", ("rmsnorm",), "rmsnorm")
    uses_rope = fields.choice("position_embedding_type", ("rope", "nope"), "nope") == "rope"
    mlp = MlpSpec(
        fields.count("shared_intermediate_size", 1024), ("shared_mlp.input_linear", "shared_mlp.output_linear")
    )
    has_experts = fields.count("num_local_experts", 8, least=0) > 0
    feed_forward = replace(granitemoe.read_experts(fields), shared_mlp=mlp) if has_experts else mlp
    return granite.multiplied(fields, feed_forward, uses_rope=uses_rope)
