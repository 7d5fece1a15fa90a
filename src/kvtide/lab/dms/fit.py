"""The gates' starting point: a regression on how much each row mattered to the tokens that came later.

One backward pass gives a target for every row of every head, in one unit for all of them. Distillation from
"keep everything" takes thousands of steps to learn as much.

A row's effect is taken to be its own size times a power of its age, and each head has its own power.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kvtide.lab.dms.attention import TILE
from kvtide.lab.dms.frozen import Cache, FrozenModel, Keeping
from kvtide.lab.dms.recipe import NUM_SINKS, Recipe

_DAMPING = 0.3  # of the inputs' mean variance: rare directions are learned slowly
_RIDGE = 0.2  # likewise
_SPREAD = 4.0  # the scores' standard deviation, against training noise of 1.8
_FLATTENING = 0.45  # the target and the regression leave about this much of a difference in the log of an effect


class Start(NamedTuple):
    """score = (input - mean) @ basis @ weight + bias - decay * `Ages.logs`.

    The basis whitens the inputs, which conditions the training.
    """

    mean: Tensor  # [layers, 1, hidden]
    basis: Tensor  # [layers, hidden, hidden]
    weight: Tensor  # [layers, hidden, KV heads]
    bias: Tensor  # [layers, 1, KV heads]
    decay: Tensor  # [layers, KV heads]


class Ages(NamedTuple):
    """Of the rows, at the start of each tile of a span: [tiles, rows]."""

    logs: Tensor  # 0 at the recipe's typical age, so that a change of decay leaves a head about as many rows
    is_gated: Tensor

    @classmethod
    def within(cls, span: range, recipe: Recipe, device: torch.device) -> "Ages":
        rows = torch.arange(span.stop, device=device)
        ages = rows[span.start :: TILE, None] - rows
        return cls((ages.clamp(min=1) / recipe.typical_age).log(), (ages > recipe.window) & (rows >= NUM_SINKS))


class Fitter:
    def __init__(self, model: FrozenModel, recipe: Recipe) -> None:
        self._model, self._recipe = model, recipe
        group = model.config.groups[0]
        means = torch.zeros(group.num_layers, 1, model.config.hidden_size + group.num_kv_heads, device=model.device)
        octaves = recipe.context.bit_length()
        self.state = {
            # Weighted sums of [input, target] and of its products with itself; the targets' unit; and the examples.
            "means": means,
            "moments": means.mT @ means,
            "unit": means.new_zeros(1),
            "count": means.new_zeros(1),
            # For each octave of age: the sum of the effects' roots, and the number of terms and their logs of age.
            "roots": means.new_zeros(group.num_layers, group.num_kv_heads, octaves),
            "terms": means.new_zeros(2, octaves),
        }

    @property
    def num_examples(self) -> int:
        return int(self.state["count"])

    def add(self, tokens: list[int]) -> None:
        state = self.state
        inputs, effects = self._measure_effects(tokens)
        powers, exposures, readers = self._powers()[..., None, None], torch.zeros_like(effects), effects[0, 0] * 0
        for span in self._recipe.spans:
            ages = Ages.within(span, self._recipe, effects.device)
            exposures[..., : span.stop] += ((-2 * powers * ages.logs).exp() * ages.is_gated).sum(2)
            readers[: span.stop] += ages.is_gated.sum(0)
        sizes, shares = (effects / exposures.clamp(min=1e-20)).sqrt(), (readers / readers.sum())[:, None]
        if not self.num_examples:
            state["unit"] += 2 * sizes[..., readers > 0].mean().clamp(min=1e-20)
        # Small effects are all alike to us, and the few huge ones must not take over the fit.
        targets = (sizes / state["unit"]).log1p()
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
        scale = _SPREAD / ((weight**2 * variances).sum(1, keepdim=True) + bias**2).mean().sqrt().clamp(min=1e-20)
        lengths, decay = (variances + _DAMPING * typical).sqrt(), _FLATTENING * self._powers()
        return Start(means[..., :size], directions / lengths.mT, weight * lengths * scale, bias * scale, decay * scale)

    def _powers(self) -> Tensor:
        """[layers, KV heads]: of the age, by which the root of an effect falls."""
        counts, logs = self.state["terms"]
        is_seen = counts > 0
        logs, roots = (logs / counts)[is_seen], (self.state["roots"] / counts)[..., is_seen]
        logs = logs - logs.mean()
        return torch.matmul(roots.clamp(min=1e-30).log(), -logs / (logs @ logs).clamp(min=1e-6))

    def _measure_effects(self, tokens: list[int]) -> tuple[Tensor, Tensor]:
        """The gates' inputs, and for [layer, KV head, row] the loss's squared gradients, summed over its readers."""
        model, recipe, cache = self._model, self._recipe, Cache(self._model, tokens)
        heads = self.state["roots"].shape[:2]
        totals = torch.zeros(*heads, len(tokens), device=model.device)
        for span in recipe.spans:
            logs, is_gated = Ages.within(span, recipe, model.device)
            effects = logs.new_zeros(*heads, *logs.shape)
            logprobs = model.run(cache, span, Keeping(torch.zeros_like(effects, requires_grad=True), effects))
            following = torch.tensor(tokens[span.start + 1 : span.stop + 1], dtype=torch.long, device=model.device)
            torch.autograd.backward(logprobs.gather(1, following[:, None]).sum())
            totals[..., : span.stop] += (effects * is_gated).sum(2)
            logs = logs[is_gated]
            octaves = ((logs + math.log(recipe.typical_age)) / math.log(2)).long()
            self.state["roots"].index_add_(2, octaves, effects[..., is_gated].sqrt())
            self.state["terms"].index_add_(1, octaves, torch.stack([torch.ones_like(logs), logs]))
        return cache.gate_inputs, totals
