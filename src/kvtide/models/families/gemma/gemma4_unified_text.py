"""Gemma 4 12B, whose type differs for how it takes in images. It has neither per-layer inputs nor experts."""

from kvtide.models.families.gemma import gemma4_text
from kvtide.models.fields import Fields
from kvtide.models.spec import ModelSpec


def read(config: Fields) -> ModelSpec:
    fields = config.with_defaults(max_position_embeddings=262144, sliding_window=1024)
    return gemma4_text.read(fields.replacing(hidden_size_per_layer_input=0, enable_moe_block=False))
