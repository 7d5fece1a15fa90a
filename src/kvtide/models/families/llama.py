"""Llama, and the many models that call themselves so, such as SmolLM2."""

from kvtide.models.families.common import attention, mlp, model, window
from kvtide.models.fields import Fields
from kvtide.models.layers import LayerSpec
from kvtide.models.spec import ModelSpec


def read(config: Fields) -> ModelSpec:
    fields = config.with_defaults(max_position_embeddings=2048)

    def layer(index: int) -> LayerSpec:
        mixer = attention(fields, bias=fields.flag("attention_bias"), window=window(fields, index, is_enabled=False))
        return LayerSpec(mixer, mlp(fields, bias=fields.flag("mlp_bias")))

    return model(fields, layer)
