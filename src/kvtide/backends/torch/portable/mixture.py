"""A mixture of experts, an expert at a time."""

import math
from functools import reduce

import torch
from torch import Tensor

from kvtide.backends.torch.operands import ExpertWeights, Routing
from kvtide.backends.torch.portable.activations import activate
from kvtide.backends.torch.portable.products import product
from kvtide.backends.torch.tiles import Tile
from kvtide.models.layers import ExpertsSpec


def route(
    logits: Tensor, owners: Tensor, spec: ExpertsSpec, choice_bias: Tensor | None = None, gains: Tensor | None = None
) -> Routing:
    """Choose as the spec says, by float32 `logits`, and the lowest among equals. `owners` is negative for padding."""
    logits = logits.masked_fill(owners[:, None] < 0, 0)
    scores = logits.sigmoid() if spec.sigmoid_scores else logits.softmax(dim=1)
    # Where the order is all that counts, the logits give it without the ties that rounding makes.
    merits = scores + choice_bias if choice_bias is not None else scores if spec.expert_groups else logits
    if spec.expert_groups:
        runs = merits.unflatten(1, (spec.expert_groups[0], -1))
        ranks = _best_first(runs.topk(min(2, runs.shape[2])).values.sum(dim=2)).argsort(dim=1)
        merits = runs.masked_fill(ranks[..., None] >= spec.expert_groups[1], -math.inf).flatten(1)
    choices = _best_first(merits)[:, : spec.top_k]
    weights = scores.gather(1, choices)
    if spec.renormalize and spec.sigmoid_scores:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    elif spec.renormalize:
        weights = logits.gather(1, choices).softmax(dim=1)
    weights = weights if gains is None else weights * gains[choices]
    return Routing(choices.int().masked_fill_(owners[:, None] < 0, -1), weights)


def experts(
    x: Tensor, routing: Routing, spec: ExpertsSpec, weights: ExpertWeights, residual: Tensor, tile: Tile
) -> Tensor:
    """Add the scale times the weighted sum of each token's experts, best first, to `residual` in place."""
    outputs = routing.weights.new_zeros((*routing.choices.shape, weights.downs.shape[1]))
    for expert in sorted({*routing.choices.flatten().tolist()} - {-1}):
        tokens, ranks = torch.nonzero(routing.choices == expert, as_tuple=True)
        first, second = (None if x is None else x[expert] for x in (weights.gate_up_biases, weights.down_biases))
        inner = activate(product(x[tokens], weights.gate_ups, expert, first), spec).to(x.dtype)
        output = product(inner, weights.downs, expert, second).to(x.dtype)
        outputs[tokens, ranks] = routing.weights[tokens, ranks, None] * output
    return residual.add_(reduce(torch.add, outputs.unbind(1)), alpha=weights.scale)


def _best_first(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)
