"""Granite: Llama with multipliers on the embeddings, the attention scores, the residuals and the logits."""

from collections.abc import Mapping
from dataclasses import replace

from kvtide.models.families.common import attention, mlp, model
from kvtide.models.fields import Fields
from kvtide.models.layers import ExpertsSpec, LayerSpec, MlpSpec, RecurrenceSpec, WeightNames
from kvtide.models.spec import ModelSpec


def read(config: Fields) -> ModelSpec:
    return multiplied(config, mlp(config, bias=config.flag("mlp_bias")))


def multiplied(
    config: Fields,
    feed_forward: MlpSpec | ExpertsSpec,
    *,
    uses_rope: bool = True,
    recurrences: Mapping[int, RecurrenceSpec] | None = None,
) -> ModelSpec:
    """What all Granite families share. The layers that are not in `recurrences` attend."""
    fields = config.with_defaults(max_position_embeddings=2048)
    scale = fields.number("attention_multiplier", 1)
    mixer = attention(fields, bias=fields.flag("attention_bias"), score_scale=scale)
    layer = LayerSpec(
        mixer if uses_rope else replace(mixer, rope=None), feed_forward, fields.number("residual_multiplier", 1)
    )
    return model(
        fields,
        lambda index: replace(layer, mixer=(recurrences or {}).get(index, layer.mixer)),
        names=WeightNames(recurrence="mamba"),
        embedding_scale=fields.number("embedding_multiplier", 1),
        logit_scale=1 / fields.number("logits_scaling", 1),
    )
