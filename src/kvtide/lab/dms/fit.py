"""The gates' starting point: a regression on how much each row mattered to the tokens that came later.

One backward pass gives a target for every row of every head, in one unit for all of them. Distillation from
"keep everything" takes thousands of steps to learn as much.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from kvtide.lab.dms.frozen import FrozenModel, Keeping
from kvtide.lab.dms.recipe import NUM_SINKS, Recipe

_DAMPING = 0.3  # of the inputs' mean variance: rare directions are learned slowly
_RIDGE = 0.03  # likewise
_SPREAD = 4.0  # the scores' standard deviation, against training noise of 1.8


class Start(NamedTuple):
    """score = (input - mean) @ basis @ weight + bias. The basis whitens the inputs, which conditions the training."""

    mean: Tensor  # [layers, 1, hidden]
    basis: Tensor  # [layers, hidden, hidden]
    weight: Tensor  # [layers, hidden, KV heads]
    bias: Tensor  # [layers, 1, KV heads]


def count_readers(recipe: Recipe, device: torch.device) -> Tensor:
    """For each row, how many scored tokens see it only if it is kept. An example's second half is scored."""
    rows = torch.arange(recipe.context, device=device)
    readers = (recipe.context - (rows + recipe.window).clamp(min=recipe.context // 2)).clamp(min=0)
    return torch.where(rows < NUM_SINKS, 0, readers).float()


def fit_start(model: FrozenModel, examples: Iterable[list[int]], recipe: Recipe) -> Start:
    group, readers = model.config.groups[0], count_readers(recipe, model.device)
    size, shares = model.config.hidden_size, (readers / readers.sum())[:, None]
    # Weighted sums of [input, target] and of its products with itself.
    means = torch.zeros(group.num_layers, 1, size + group.num_kv_heads, device=model.device)
    moments = means.mT @ means
    unit, count = None, 0
    for tokens in examples:
        inputs, effects = _measure_effects(model, tokens, recipe.window)
        effects = (effects / readers.clamp(min=1)).sqrt()
        if unit is None:
            unit = effects[..., readers > 0].mean().clamp(min=1e-20)
        # Small effects are all alike to us, and the few huge ones must not take over the fit.
        targets = (effects / unit).log1p()
        for layer, layer_inputs in enumerate(inputs):
            joined = torch.cat([layer_inputs.float(), targets[layer].T], 1)
            means[layer] += (joined * shares).sum(0)
            moments[layer] += (joined * shares).T @ joined
        count += 1
    means /= count
    covariance = moments / count - means.mT @ means
    variances, directions = torch.linalg.eigh(covariance[:, :size, :size])
    variances = variances.clamp(min=0)[..., None]  # [layers, hidden, 1]
    typical = variances.mean(1, keepdim=True).clamp(min=1e-20)
    weight = directions.mT @ covariance[:, :size, size:] / (variances + _RIDGE * typical)
    bias = means[..., size:] - means[..., size:].mean()
    spread = ((weight**2 * variances).sum(1, keepdim=True) + bias**2).mean().sqrt().clamp(min=1e-20)
    lengths = (variances + _DAMPING * typical).sqrt()
    return Start(
        means[..., :size], directions / lengths.mT, weight * lengths * _SPREAD / spread, bias * _SPREAD / spread
    )


def _measure_effects(model: FrozenModel, tokens: list[int], window: int) -> tuple[list[Tensor], Tensor]:
    """The gates' inputs, and for [layer, KV head, row] the loss's squared gradients, summed over the row's readers."""
    group, first = model.config.groups[0], len(tokens) // 2
    effects = torch.zeros(group.num_layers, group.num_kv_heads, len(tokens), device=model.device)

    def add(layer: int, gradient: Tensor) -> None:
        effects[layer, :, : gradient.shape[2]] += gradient.float().square().sum(1)

    whole = model.run(tokens, first, predicts=False)
    result = model.rerun(tokens, first, whole, Keeping(torch.zeros_like(effects, requires_grad=True), window, add))
    following = torch.tensor(tokens[first + 1 :], device=model.device)
    torch.autograd.backward(result.logprobs[:-1].gather(1, following[:, None]).sum())
    return whole.gate_inputs, effects
