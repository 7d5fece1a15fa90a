"""Granite with experts."""

from kvtide.models.families.common import experts
from kvtide.models.families.granite import granite
from kvtide.models.fields import Fields
from kvtide.models.layers import ExpertsSpec
from kvtide.models.spec import ModelSpec

_PUBLISHED = ("router.layer.weight", "input_linear.weight", "output_linear.weight")
_IN_TRANSFORMERS = ("router.weight", "experts.gate_up_proj", "experts.down_proj")


def read(config: Fields) -> ModelSpec:
    return granite.multiplied(config, read_experts(config))


def read_experts(config: Fields) -> ExpertsSpec:
    fields = config.with_defaults(num_local_experts=8, num_experts_per_tok=2)
    spellings = (tuple(f"block_sparse_moe.{name}" for name in names) for names in (_PUBLISHED, _IN_TRANSFORMERS))
    return experts(fields, fields.count("num_local_experts"), fields.count("intermediate_size"), *spellings)
