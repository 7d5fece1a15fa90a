"""LFM2: short convolutions between gates, and a few layers of attention."""

from kvtide.models.families.common import attention, model
from kvtide.models.fields import Fields
from kvtide.models.layers import LayerSpec, MlpSpec, RecurrenceSpec, WeightNames
from kvtide.models.spec import ModelSpec

_NAMES = WeightNames(
    final_norm="embedding_norm",
    mixer_norms=("operator_norm",),
    feed_forward_norms=("ffn_norm",),
    attention_output="out_proj",
    head_norm="{}_layernorm",
    recurrence="conv",
)


def read(config: Fields) -> ModelSpec:
    fields = config.with_defaults(
        max_position_embeddings=128000, num_key_value_heads=8, rope_theta=1e6, block_ffn_dim_multiplier=1
    )
    taps, has_bias = fields.count("conv_L_cache", 3, least=2), fields.flag("conv_bias")
    convolution = RecurrenceSpec("short_convolution", taps, 1, fields.count("hidden_size"), 1, 0, has_bias, has_bias)
    mlp = MlpSpec(_mlp_size(fields), ("feed_forward.w1", "feed_forward.w3", "feed_forward.w2"))

    def layer(index: int) -> LayerSpec:
        if fields.get("layer_types") is None:
            attends = fields.get("full_attn_idxs") is None or index in fields.indices("full_attn_idxs")
        else:
            attends = fields.of_layer("layer_types", index).choice("layer_types", ("conv", "full_attention")) != "conv"
        return LayerSpec(attention(fields, qk_norm=True) if attends else convolution, mlp)

    is_tied = fields.flag("tie_embedding", fields.flag("tie_word_embeddings", True))
    return model(fields, layer, norm_eps=fields.number("norm_eps", 1e-5), tied_embeddings=is_tied, names=_NAMES)


def _mlp_size(fields: Fields) -> int:
    size = fields.count("block_ff_dim", fields.count("intermediate_size", 12288))
    if not fields.flag("block_auto_adjust_ff_dim", True):
        return size
    if fields.get("block_ffn_dim_multiplier") is None:
        return 2 * size // 3
    unit = fields.count("block_multiple_of", 256)
    return -(-int(2 * size // 3 * fields.number("block_ffn_dim_multiplier")) // unit) * unit
