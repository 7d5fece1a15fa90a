"""Granite 4: perhaps Mamba-2 in most layers, a shared MLP, perhaps beside experts, and perhaps no RoPE."""

from dataclasses import replace

from kvtide.models.families.common import mamba2
from kvtide.models.families.granite import granite, granitemoe
from kvtide.models.fields import Fields
from kvtide.models.layers import MlpSpec, RecurrenceSpec
from kvtide.models.spec import ModelSpec

_MAMBA = ("mamba", "linear_attention")


def read(config: Fields) -> ModelSpec:
    fields = config.with_defaults(layer_types=config.get("layers_block_type"))
    recurrences = {
        index: _mamba(fields)
        for index in range(fields.count("num_hidden_layers"))
        if fields.of_layer("layer_types", index).choice("layer_types", ("attention", "full_attention", *_MAMBA))
        in _MAMBA
    }
    fields.choice("normalization_function", ("rmsnorm",), "rmsnorm")
    uses_rope = fields.choice("position_embedding_type", ("rope", "nope"), "nope") == "rope"
    mlp = MlpSpec(
        fields.count("shared_intermediate_size", 1024), ("shared_mlp.input_linear", "shared_mlp.output_linear")
    )
    has_experts = fields.count("num_local_experts", 8, least=0) > 0
    feed_forward = replace(granitemoe.read_experts(fields), shared_mlp=mlp) if has_experts else mlp
    return granite.multiplied(fields, feed_forward, uses_rope=uses_rope, recurrences=recurrences)


def _mamba(config: Fields) -> RecurrenceSpec:
    fields = config.with_defaults(mamba_n_groups=1, mamba_d_conv=4)
    size, heads = fields.count("mamba_expand", 2) * fields.count("hidden_size"), fields.count("mamba_n_heads", 128)
    if size % heads:
        raise fields.invalid("mamba_n_heads", f"a divisor of mamba_expand * hidden_size ({size})")
    if fields.get("mamba_d_head") not in (None, "auto", size // heads):
        raise fields.invalid("mamba_d_head", f"mamba_expand * hidden_size / mamba_n_heads ({size // heads})")
    spec = mamba2(fields, heads, size // heads, fields.count("mamba_d_state", 256), "mamba_n_groups", "mamba_d_conv")
    return replace(
        spec, projection_bias=fields.flag("mamba_proj_bias"), convolution_bias=fields.flag("mamba_conv_bias", True)
    )
