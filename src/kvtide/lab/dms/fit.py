"""The gates' starting point: a regression on how much each row mattered to the tokens that came later.

One backward pass gives a target for every row of every head, in one unit for all of them. Distillation from
"keep everything" takes thousands of steps to learn as much.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kvtide.lab.dms.frozen import Cache, FrozenModel, Keeping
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


def count_readers(scored: range, window: int, device: torch.device) -> Tensor:
    """For each row, how many of these tokens see it only if it is kept."""
    rows = torch.arange(scored.stop, device=device)
    readers = (scored.stop - (rows + window).clamp(min=scored.start)).clamp(min=0)
    return torch.where(rows < NUM_SINKS, 0, readers).float()


class Fitter:
    def __init__(self, model: FrozenModel, recipe: Recipe) -> None:
        self._model, self._recipe = model, recipe
        self._readers = count_readers(range(recipe.spans[0].start, recipe.context), recipe.window, model.device)
        group = model.config.groups[0]
        means = torch.zeros(group.num_layers, 1, model.config.hidden_size + group.num_kv_heads, device=model.device)
        # Weighted sums of [input, target] and of its products with itself; the targets' unit; and the examples.
        self.state = {
            "means": means,
            "moments": means.mT @ means,
            "unit": means.new_zeros(1),
            "count": means.new_zeros(1),
        }

    @property
    def num_examples(self) -> int:
        return int(self.state["count"])

    def add(self, tokens: list[int]) -> None:
        state, readers = self.state, self._readers
        inputs, effects = self._measure_effects(tokens)
        effects, shares = (effects / readers.clamp(min=1)).sqrt(), (readers / readers.sum())[:, None]
        if not self.num_examples:
            state["unit"] += effects[..., readers > 0].mean().clamp(min=1e-20)
        # Small effects are all alike to us, and the few huge ones must not take over the fit.
        targets = (effects / state["unit"]).log1p()
        for layer, layer_inputs in enumerate(inputs):
            joined = torch.cat([layer_inputs.float(), targets[layer].T], 1)
            state["means"][layer] += (joined * shares).sum(0)
            state["moments"][layer] += (joined * shares).T @ joined
        state["count"] += 1

    def solve(self) -> Start:
        size, means = self._model.config.hidden_size, self.state["means"] / self.num_examples
        covariance = self.state["moments"] / self.num_examples - means.mT @ means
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

    def _measure_effects(self, tokens: list[int]) -> tuple[Tensor, Tensor]:
        """The gates' inputs, and for [layer, KV head, row] the loss's squared gradients, summed over its readers."""
        model, group, cache = self._model, self._model.config.groups[0], Cache(self._model, tokens)
        effects = torch.zeros(group.num_layers, group.num_kv_heads, len(tokens), device=model.device)
        keeping = Keeping(torch.zeros_like(effects, requires_grad=True), self._recipe.window, effects)
        for span in self._recipe.spans:
            following = torch.tensor(tokens[span.start + 1 : span.stop + 1], dtype=torch.long, device=model.device)
            torch.autograd.backward(model.run(cache, span, keeping).gather(1, following[:, None]).sum())
        return cache.gate_inputs, effects
