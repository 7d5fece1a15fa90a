"""The frozen model in torch, differentiable in how much of each row is kept."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvtide.contract.step import Floats
from kvtide.models.checkpoints.safetensors import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode
from kvtide.models.rope import rope_frequencies
from kvtide.models.weights import load_weights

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
        self.config, self.device, self.dtype = config, device, dtype
        self._weights = load_weights(
            checkpoint, config, lambda matrix, _: torch.from_numpy(matrix.astype(np.float32)).to(device, dtype)
        )

    @torch.no_grad()
    def run(self, tokens: list[int], first_scored: int) -> Pass:
        """With every row kept."""
        return self._decode(_TorchOps(self, tokens, 0, first_scored))

    def rerun(self, tokens: list[int], first_scored: int, whole: Pass, keeping: Keeping) -> Pass:
        """The scored tokens alone. Those before them keep the rows of `whole`, as they mostly would under a budget."""
        return self._decode(_TorchOps(self, tokens, first_scored, first_scored, whole, keeping))

    def _decode(self, ops: "_TorchOps") -> Pass:
        ops.result.logprobs = decode(ops, self._weights).log_softmax(-1, dtype=torch.float32)
        return ops.result


class _TorchOps:
    """One sequence. The residual stream is float32; products run in the model's dtype."""

    def __init__(
        self,
        model: FrozenModel,
        tokens: list[int],
        first: int,
        first_scored: int,
        whole: Pass | None = None,
        keeping: Keeping | None = None,
    ) -> None:
        self.result = Pass()
        self._config, self._device, self._dtype = model.config, model.device, model.dtype
        self._tokens, self._first, self._first_scored = tokens[first:], first, first_scored
        self._whole, self._keeping = whole, keeping
        frequencies, factor = rope_frequencies(model.config)
        positions = torch.arange(len(tokens), device=model.device)
        angles = positions[first:, None, None] * self._tensor(frequencies)
        self._cos, self._sin = (angles.cos() * factor).to(model.dtype), (angles.sin() * factor).to(model.dtype)
        age = positions[:, None] - positions
        self._causal = torch.where(age < 0, -torch.inf, 0.0).to(model.dtype)
        self._is_gated = (age >= (keeping.window if keeping else 0)).to(model.dtype)

    def embed(self, table: Tensor) -> Tensor:
        return table[self._tokens].float()

    def norm(self, x: Tensor, gain: Floats) -> Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], self._tensor(gain), self._config.norm_eps).to(self._dtype)

    def gate(self, normalized: Tensor, layer: int) -> None:
        self.result.gate_inputs.append(normalized.detach())

    def linear(self, x: Tensor, matrix: Tensor, bias: Floats | None, residual: Tensor | None = None) -> Tensor:
        y = functional.linear(x, matrix, None if bias is None else self._tensor(bias).to(self._dtype))
        return y if residual is None else residual + y

    def rope(self, qkv: Tensor, query_gain: Floats | None, key_gain: Floats | None) -> Tensor:
        queries, keys, values = self._split_heads(qkv)
        return torch.cat([self._rotate(queries, query_gain), self._rotate(keys, key_gain), values], 1).flatten(1)

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        config = self._config
        queries, keys, values = (heads.transpose(0, 1).contiguous() for heads in self._split_heads(qkv))
        if self._whole:
            keys, values = (
                torch.cat([earlier[:, : self._first], new], 1)
                for earlier, new in zip(self._whole.rows[layer], (keys, values), strict=True)
            )
        self.result.rows.append((keys, values))
        queries = (queries * config.head_dim**-0.5).unflatten(0, (config.num_kv_heads, -1))
        log_keep = self._keeping.log_keep[layer].to(self._dtype) if self._keeping else None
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

    def gated(self, x: Tensor, gate_up: Tensor, bias: Floats | None) -> Tensor:
        gate, up = self.linear(x, gate_up, bias).chunk(2, -1)
        return functional.silu(gate) * up

    def select(self, x: Tensor) -> Tensor:
        return x[self._first_scored - self._first :]

    def head(self, x: Tensor, matrix: Tensor) -> Tensor:
        return self.linear(x, matrix, None)

    def _watch(self, terms: Tensor, layer: int) -> Tensor:
        if self._keeping and (on_gradient := self._keeping.on_gradient):
            terms.register_hook(lambda gradient: on_gradient(layer, gradient))  # type: ignore[no-untyped-call]
        return terms

    def _tensor(self, array: Floats) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _split_heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        config = self._config
        counts = [config.num_heads, config.num_kv_heads, config.num_kv_heads]
        return torch.split(qkv.view(len(qkv), -1, config.head_dim), counts, 1)

    def _rotate(self, heads: Tensor, gain: Floats | None) -> Tensor:
        first, second = (heads if gain is None else self.norm(heads, gain)).chunk(2, -1)
        return torch.cat([first * self._cos - second * self._sin, second * self._cos + first * self._sin], -1)
