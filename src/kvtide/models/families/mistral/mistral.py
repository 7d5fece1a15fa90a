"""Mistral: a sliding window."""

from kvtide.models.families.common import attention, mlp, model, window
from kvtide.models.fields import Fields
from kvtide.models.layers import LayerSpec
from kvtide.models.spec import ModelSpec


def read(config: Fields) -> ModelSpec:
    fields = config.with_defaults(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    return model(fields, lambda index: LayerSpec(attention(fields, window=window(fields, index)), mlp(fields)))
