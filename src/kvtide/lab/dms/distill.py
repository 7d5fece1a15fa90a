"""Distillation: the gated model learns to predict what the whole one does.

As in the paper, a gate is relaxed with Gumbel noise, and the log of its keep probability is added to the attention
scores of rows that have left the window. Three things differ. A score falls as its row ages. The threshold is solved
for at each step so that the wanted share is kept, which needs no penalty to tune and lets each step have another ratio.
And the gates read the whole model's activations, since the threshold needs the scores of all layers before the first
is gated.
"""

import math
import random

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kvtide.contract.step import Floats
from kvtide.lab.dms.fit import Ages, Start
from kvtide.lab.dms.frozen import Cache, FrozenModel, Keeping
from kvtide.lab.dms.recipe import Recipe
from kvtide.models.gates import Gates
from kvtide.support.errors import KvtideError

_TEMPERATURE = 0.5
# Times the learning rate: one bias must move a score as far as hundreds of weights together.
_RATES = {"weight": 1, "bias": 10, "decay": 5}
_WARM_UP = 8  # steps
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Distiller:
    def __init__(self, model: FrozenModel, start: Start, recipe: Recipe) -> None:
        self._model, self._start, self._recipe = model, start, recipe
        self._learned = {name: getattr(start, name).clone().requires_grad_() for name in _RATES}
        self._optimizer = torch.optim.Adam([{"params": [tensor]} for tensor in self._learned.values()], eps=1e-12)
        self._cache = Cache(model, [])

    def step(self, index: int, tokens: list[int]) -> tuple[float, float]:
        """Return the step's ratio and its KL. Successive steps on one example go through its spans."""
        recipe, span = self._recipe, self._recipe.spans[index % len(self._recipe.spans)]
        if (self._cache.tokens, self._cache.length) != (tokens, span.start):
            self._cache = Cache(self._model, tokens)
        rng = random.Random(f"step {recipe.seed} {index}")
        ratio = max(1.25, recipe.ratio * 2 ** rng.uniform(-1, 1))
        teacher = self._model.run(self._cache, span)
        scores = self._score(self._cache.gate_inputs[:, : span.stop])
        noise = np.random.default_rng(rng.getrandbits(64)).logistic(size=scores.shape)
        ages = Ages.within(span, recipe, scores.device)
        aged = scores[:, :, None] - self._learned["decay"][..., None, None] * ages.logs
        threshold = self._threshold(aged[:, :, -1, ages.is_gated[-1]], span, ratio)
        logits = aged + (torch.from_numpy(noise).to(scores) - threshold)[:, :, None]
        log_keep = functional.logsigmoid(logits / _TEMPERATURE) * ages.is_gated
        student = self._model.rerun(self._cache, span, Keeping(log_keep))
        loss = functional.kl_div(student, teacher, reduction="batchmean", log_target=True)
        if not loss.isfinite():
            raise KvtideError(f"the loss is {loss.item()} at step {index + 1}; lower --learning-rate")
        self._optimizer.zero_grad()
        # The root evens out the steps: those at high ratios would otherwise drown the rest.
        torch.autograd.backward((loss.clamp(min=0) + 1e-4).sqrt())
        rate = recipe.learning_rate * min(1, (index + 1) / _WARM_UP) * math.cos(math.pi / 2 * index / recipe.steps)
        for group, factor in zip(self._optimizer.param_groups, _RATES.values(), strict=True):
            group["lr"] = rate * factor
        self._optimizer.step()
        return ratio, loss.item()

    def export(self, model: str, notes: dict[str, str]) -> Gates:
        (weight, bias), decay = self._unfold(), self._learned["decay"]
        bias = bias[:, 0] + decay * math.log(self._recipe.typical_age)
        return Gates(_array(weight.mT), _array(bias), self._recipe.window, model, notes, _array(decay))

    def save(self) -> dict[str, Floats]:
        state = {name: _array(tensor) for name, tensor in self._learned.items()}
        for name, tensor in self._learned.items():
            state |= {f"{name}.{moment}": _array(self._optimizer.state[tensor][moment]) for moment in _MOMENTS}
        return state

    @torch.no_grad()
    def restore(self, state: dict[str, NDArray[np.float32]]) -> None:
        saved = self._optimizer.state_dict()
        for index, (name, tensor) in enumerate(self._learned.items()):
            if name in state:
                tensor.copy_(torch.from_numpy(state[name]))
                saved["state"][index] = {moment: torch.tensor(state[f"{name}.{moment}"]) for moment in _MOMENTS}
        self._optimizer.load_state_dict(saved)

    def _unfold(self) -> tuple[Tensor, Tensor]:
        weight = self._start.basis @ self._learned["weight"]
        return weight, self._learned["bias"] - self._start.mean @ weight

    def _score(self, inputs: Tensor) -> Tensor:
        """[layers, KV heads, tokens]."""
        weight, bias = self._unfold()
        return torch.baddbmm(bias, inputs.float(), weight).mT

    def _threshold(self, scores: Tensor, span: range, ratio: float) -> Tensor:
        """Where the last tile's expected rows are one in `ratio`. `scores` are of those that it may drop."""
        fixed, num_gated = scores.detach(), scores.shape[-1]
        wanted = max(0.01, (span.stop / ratio - (span.stop - num_gated)) / num_gated)
        low, high = fixed.min() - 20, fixed.max() + 20
        for _ in range(24):
            middle = (low + high) / 2
            keeps_more = (fixed - middle).sigmoid().mean() > wanted
            low, high = torch.where(keeps_more, middle, low), torch.where(keeps_more, high, middle)
        # Raising a score raises the threshold for all the others. That is the price of a row.
        slopes = (fixed - low).sigmoid() * (low - fixed).sigmoid()
        return low + ((scores - fixed) * slopes).sum() / slopes.sum()


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().float().cpu().numpy()
