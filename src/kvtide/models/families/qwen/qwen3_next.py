"""Qwen3-Next: as Qwen3.5 with experts, but its delta net's projections are stored in another order."""

from kvtide.models.families.common import mlp
from kvtide.models.families.qwen.qwen3_5_moe_text import gated_experts
from kvtide.models.families.qwen.qwen3_5_text import hybrid
from kvtide.models.families.qwen.qwen3_moe import is_sparse
from kvtide.models.fields import Fields
from kvtide.models.layers import ExpertsSpec, MlpSpec
from kvtide.models.spec import ModelSpec


def read(config: Fields) -> ModelSpec:
    fields = config.with_defaults(num_experts=512, num_experts_per_tok=10)

    def feed_forward(index: int) -> MlpSpec | ExpertsSpec:
        if fields.count("num_experts", least=0) and is_sparse(fields, index):
            return gated_experts(fields, renormalize=fields.flag("norm_topk_prob", True))
        return mlp(fields)

    return hybrid(fields, feed_forward, interleaved=True)
