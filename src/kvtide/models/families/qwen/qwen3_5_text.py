"""Qwen3.5: a gated delta net in three layers of four, and gated attention with partial RoPE in the fourth."""

from collections.abc import Callable

from kvtide.models.families.common import attention, mlp, model
from kvtide.models.fields import Fields
from kvtide.models.layers import ExpertsSpec, LayerSpec, MlpSpec, RecurrenceSpec
from kvtide.models.spec import ModelSpec


def read(config: Fields) -> ModelSpec:
    return hybrid(config.with_defaults(num_key_value_heads=4), lambda _: mlp(config))


def hybrid(
    config: Fields, feed_forward: Callable[[int], MlpSpec | ExpertsSpec], *, interleaved: bool = False
) -> ModelSpec:
    """Its RoPE has sections for an image's rows and columns. In text they all turn by the token's position."""
    fields = config.with_defaults(
        max_position_embeddings=32768, num_key_value_heads=2, head_dim=256, partial_rotary_factor=0.25
    )
    fields.choice("output_gate_type", ("silu", "swish"), "silu")
    if not fields.flag("attn_output_gate", True):
        raise fields.unsupported("attn_output_gate", "use a model with gated attention")
    full = attention(fields, bias=fields.flag("attention_bias"), partial_rope=True, qk_norm=True, output_gate=True)
    linear = RecurrenceSpec(
        "delta_net",
        taps=fields.count("linear_conv_kernel_dim", 4, least=2),
        num_heads=fields.count("linear_num_value_heads", 32),
        value_dim=fields.count("linear_value_head_dim", 128),
        num_key_heads=fields.count("linear_num_key_heads", 16),
        key_dim=fields.count("linear_key_head_dim", 128),
        interleaved=interleaved,
    )
    if linear.num_heads % linear.num_key_heads:
        raise fields.invalid("linear_num_key_heads", f"a divisor of linear_num_value_heads ({linear.num_heads})")

    def layer(index: int) -> LayerSpec:
        is_full = (index + 1) % fields.count("full_attention_interval", 4) == 0
        if fields.get("layer_types") is not None:
            kind = fields.of_layer("layer_types", index).choice("layer_types", ("full_attention", "linear_attention"))
            is_full = kind == "full_attention"
        return LayerSpec(full if is_full else linear, feed_forward(index))

    return model(fields, layer, gain_offset=1.0)
