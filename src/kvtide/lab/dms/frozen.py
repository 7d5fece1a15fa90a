"""The frozen model in torch, differentiable in how much of each row is kept."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvtide.contract.step import Floats
from kvtide.models.array_ops import FEATURES, Array, ArrayOps
from kvtide.models.checkpoints.safetensors import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode, require
from kvtide.models.layers import ExpertsSpec
from kvtide.models.weights import Attention, Linear, load_weights

_QUERIES = 128  # at a time: their scores stay in the processor's cache, and those above the diagonal are skipped


@dataclass
class Keeping:
    log_keep: Tensor  # [layers, KV heads, tokens]: added to a row's attention scores once it has left the window
    window: int
    # Called in the backward pass with a layer and the gradient of those terms, [KV heads, some queries, first rows].
    on_gradient: Callable[[int, Tensor], None] | None = None


@dataclass
class Pass:
    logprobs: Tensor = field(init=False)  # [scored tokens, vocabulary]
    gate_inputs: list[Tensor] = field(default_factory=list)  # for each layer, [tokens, hidden]
    rows: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # likewise keys and values, [KV heads, tokens, dim]


class FrozenModel:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        require(config, FEATURES, "train-dms")
        self.config, self.device, self.dtype = config, device, dtype
        self.weights = load_weights(
            checkpoint, config, lambda weight, _: torch.from_numpy(weight.floats(np.float32)).to(device, dtype)
        )

    @torch.no_grad()
    def run(self, tokens: list[int], first_scored: int) -> Pass:
        """With every row kept."""
        return _TorchOps(self, tokens, first_scored, None, None).run()

    def rerun(self, tokens: list[int], first_scored: int, whole: Pass, keeping: Keeping) -> Pass:
        """The scored tokens alone. Those before them keep the rows of `whole`, as they mostly would under a budget."""
        return _TorchOps(self, tokens, first_scored, whole, keeping).run()


class _TorchOps(ArrayOps):
    """One sequence. The residual stream is float32; products run in the model's dtype."""

    def __init__(
        self, model: FrozenModel, tokens: list[int], scored: int, whole: Pass | None, keeping: Keeping | None
    ) -> None:
        self._first, self._first_scored = scored if whole else 0, scored
        super().__init__(model.config, tokens[self._first :], np.arange(self._first, len(tokens)))
        self._model, self._whole, self._keeping, self.result = model, whole, keeping, Pass()
        self.cos, self.sin = (self._tensor(turns).to(model.dtype) for turns in (self.cos, self.sin))
        positions = torch.arange(len(tokens), device=model.device)
        age = positions[:, None] - positions
        self._causal = torch.where(age < 0, -torch.inf, 0.0).to(model.dtype)
        self._is_gated = (age >= (keeping.window if keeping else 0)).to(model.dtype)

    def run(self) -> Pass:
        self.result.logprobs = decode(self, self._model.weights).log_softmax(-1, dtype=torch.float32)
        return self.result

    def embed(self, table: Tensor, scale: float) -> Tensor:
        return table[self._tokens].float() * scale

    def norm(self, x: Tensor, gain: Floats) -> Tensor:
        normalized = functional.rms_norm(x.float(), x.shape[-1:], self._tensor(gain), self.spec.norm_eps)
        return normalized.to(self._model.dtype)

    def score_for_eviction(self, x: Tensor, layer: int) -> None:
        self.result.gate_inputs.append(x.detach())

    def multiply(self, x: Tensor, linear: Linear[Tensor]) -> Tensor:
        return functional.linear(x, linear.matrix, None if linear.bias is None else self._tensor(linear.bias).to(x))

    def scale(self, x: Tensor, factor: Array) -> Tensor:
        return x * (factor if isinstance(factor, float) else self._tensor(factor).to(x))

    def route(self, logits: Tensor, spec: ExpertsSpec) -> Tensor:
        is_chosen = logits.argsort(descending=True, stable=True).argsort() < spec.top_k
        counted = logits.where(is_chosen, -torch.inf) if spec.renormalize else logits
        return counted.softmax(-1, dtype=torch.float32) * is_chosen

    def rotate(self, heads: Tensor) -> Tensor:
        return torch.addcmul(heads * self.cos, heads.roll(heads.shape[-1] // 2, -1), self.sin)

    def mix(self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention[Tensor]) -> Tensor:
        layer, spec = attention.layer, attention.spec
        queries, keys, values = (heads.transpose(0, 1).contiguous() for heads in (queries, keys, values))
        if self._whole:
            keys, values = (
                torch.cat([earlier[:, : self._first], new], 1)
                for earlier, new in zip(self._whole.rows[layer], (keys, values), strict=True)
            )
        self.result.rows.append((keys, values))
        queries = (queries * spec.head_dim**-0.5).unflatten(0, (spec.num_kv_heads, -1))
        log_keep = self._keeping.log_keep[layer].to(queries) if self._keeping else None
        mixed, end = [], self._first
        for chunk in queries.split(_QUERIES, 2):  # [KV heads, group, queries, head_dim]
            start, end = end, end + chunk.shape[2]
            bias = self._causal[start:end, :end]
            if log_keep is not None:
                bias = self._watch(log_keep[:, None, :end].expand(-1, end - start, -1), layer)
                bias = torch.addcmul(self._causal[start:end, :end], bias, self._is_gated[start:end, :end])[:, None]
            scores = (chunk.flatten(1, 2) @ keys[:, :end].mT).unflatten(1, chunk.shape[1:3]) + bias
            mixed.append((scores.softmax(-1).flatten(1, 2) @ values[:, :end]).view(chunk.shape))
        return torch.cat(mixed, 2).permute(2, 0, 1, 3).flatten(1)

    def swiglu(self, both: Tensor) -> Tensor:
        x, up = both.chunk(2, -1)
        return functional.silu(x) * up

    def select(self, x: Tensor) -> Tensor:
        return x[self._first_scored - self._first :]

    def _watch(self, terms: Tensor, layer: int) -> Tensor:
        if self._keeping and (on_gradient := self._keeping.on_gradient):
            terms.register_hook(lambda gradient: on_gradient(layer, gradient))  # type: ignore[no-untyped-call]
        return terms

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._model.device)
