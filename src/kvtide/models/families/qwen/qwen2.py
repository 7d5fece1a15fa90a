"""Qwen2 and Qwen2.5: biases on queries, keys and values, and perhaps a window in the later layers."""

from kvtide.models.families.common import attention, mlp, model, window
from kvtide.models.fields import Fields
from kvtide.models.layers import LayerSpec
from kvtide.models.spec import ModelSpec


def read(config: Fields, **options: bool) -> ModelSpec:
    """`options` are the attention's, for a family that differs only in them."""
    fields = config.with_defaults(max_position_embeddings=32768, num_key_value_heads=32, sliding_window=4096)
    is_enabled, first = fields.flag("use_sliding_window"), fields.count("max_window_layers", 28, least=0)

    def layer(index: int) -> LayerSpec:
        rows = window(fields, index, is_enabled=is_enabled, by_default=index >= first)
        return LayerSpec(attention(fields, window=rows, **options or {"qkv_bias": True}), mlp(fields))

    return model(fields, layer)
