"""SmolLM3: Llama with some layers that have no RoPE."""

from dataclasses import replace

from kvtide.models.families.common import attention, mlp, model, window
from kvtide.models.fields import Fields
from kvtide.models.layers import LayerSpec
from kvtide.models.spec import ModelSpec


def read(config: Fields) -> ModelSpec:
    fields = config.with_defaults(
        max_position_embeddings=32768, num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True
    )

    def layer(index: int) -> LayerSpec:
        if fields.get("no_rope_layers") is None:
            uses_rope = (index + 1) % fields.count("no_rope_layer_interval", 4)
        else:  # despite its name, the list has a 1 for a layer with RoPE
            uses_rope = fields.of_layer("no_rope_layers", index).count("no_rope_layers", least=0)
        rows = window(fields, index, by_default=fields.flag("use_sliding_window") and not uses_rope)
        mixer = attention(fields, bias=fields.flag("attention_bias"), window=rows)
        return LayerSpec(mixer if uses_rope else replace(mixer, rope=None), mlp(fields, bias=fields.flag("mlp_bias")))

    return model(fields, layer)
