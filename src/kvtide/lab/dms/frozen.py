"""The frozen model in torch, differentiable in how much of each row is kept.

It runs a span of tokens at a time, on the cache of those before. So only the cache grows with the context.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint as recompute

from kvtide.contract.step import Floats
from kvtide.lab.dms.attention import Context, attend
from kvtide.lab.dms.scans import scan_in_chunks
from kvtide.models.array_ops import FEATURES, Array, ArrayOps, Curve, choose_experts
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode
from kvtide.models.layers import MlpSpec
from kvtide.models.operands import Attention, Convolution, Experts, Linear, Role, Scan
from kvtide.models.ops import require
from kvtide.models.weights import load_weights

_PREFILL_TOKENS = 512


@dataclass
class Keeping:
    """For the first group's layers, as in `Context`."""

    log_keep: Tensor  # [layers, KV heads, a span's tiles, rows up to its end]
    effects: Tensor | None = None  # in the same shape


class Cache:
    """What the model has computed of an example's first `length` tokens, with every row kept."""

    def __init__(self, model: "FrozenModel", tokens: list[int]) -> None:
        self.tokens, self.length = tokens, 0
        shape = model.config.groups[0].num_layers, len(tokens), model.config.hidden_size
        self.gate_inputs = torch.empty(shape, device=model.device, dtype=model.dtype)
        # By group and layer: keys and values, [2, KV heads, tokens, width].
        self.rows: dict[tuple[int, int], Tensor] = {}
        # By position, at both ends of the last span, and then by array.
        arrays = enumerate(model.config.cache.state_arrays)
        self.states = {0: {array: torch.zeros(*shape, device=model.device) for array, shape in arrays}}


class FrozenModel:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        def pack(weight: Weight, role: Role) -> Array:
            if role == "embedding":  # few of its rows are read
                return weight
            return torch.from_numpy(weight.floats(np.float32)).to(device, dtype)

        require(config, FEATURES, "train-dms")
        self.config, self.device, self.dtype = config, device, dtype
        self.weights = load_weights(checkpoint, config, pack)

    def prefill(self, cache: Cache, stop: int) -> None:
        while cache.length < stop:
            self._extend(cache, range(cache.length, min(stop, cache.length + _PREFILL_TOKENS)), None, 1)

    def run(self, cache: Cache, span: range, keeping: Keeping | None = None) -> Tensor:
        """Extend the cache over a span, and return its logprobs. A `keeping` must keep all: it is for the gradient."""
        self.prefill(cache, span.start)
        return self._extend(cache, span, keeping, len(span))

    def rerun(self, cache: Cache, span: range, keeping: Keeping) -> Tensor:
        """The last span again, under gates. Earlier rows stay as they are, as they mostly would under a budget."""
        return _TorchOps(self, cache, span, keeping, stores=False).run(len(span))

    def _extend(self, cache: Cache, span: range, keeping: Keeping | None, num_predictions: int) -> Tensor:
        cache.length, cache.states = span.stop, {span.start: cache.states[span.start], span.stop: {}}
        return _TorchOps(self, cache, span, keeping, stores=True).run(num_predictions)


class _TorchOps(ArrayOps):
    """One span. The residual stream and the scans are float32; products run in the model's dtype."""

    xp = torch

    def __init__(self, model: FrozenModel, cache: Cache, span: range, keeping: Keeping | None, *, stores: bool) -> None:
        super().__init__(model.config, cache.tokens[span.start : span.stop], np.array(span))
        self._model, self._cache, self._keeping, self._stores = model, cache, keeping, stores
        self._span = slice(span.start, span.stop)
        # Indexing instead would give each layer a gradient as large as that of all.
        self._log_keep = keeping.log_keep.unbind() if keeping else ()
        self._state, self._next_state = cache.states[span.start], cache.states[span.stop] if stores else {}
        self.turns = [
            (self.constant(cos).to(model.dtype), self.constant(sin).to(model.dtype)) for cos, sin in self.turns
        ]

    def run(self, num_predictions: int) -> Tensor:
        self._num_predictions = num_predictions
        logits: Tensor = decode(self, self._model.weights)
        return logits.log_softmax(-1, dtype=torch.float32)

    def embed(self, table: Tensor | Weight, scale: float) -> Tensor:
        if isinstance(table, Weight):
            return self.constant(super().embed(table, scale))
        return table[self._tokens].float() * scale

    def score_for_eviction(self, x: Tensor, layer: int) -> None:
        if self._stores:
            self._cache.gate_inputs[layer, self._span] = x.detach()

    def select(self, x: Tensor) -> Tensor:
        return x[-self._num_predictions :]

    def mix(self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention[Tensor]) -> Tensor:
        layer, spec, place = attention.layer, attention.spec, (attention.group, attention.layer)
        cache, span, keeping = self._cache, self._span, None if attention.group else self._keeping
        if spec.latent:
            keys = values = torch.cat([keys, values], -1)
        own = torch.stack([keys.transpose(0, 1), values.transpose(0, 1)])
        if place not in cache.rows:
            cache.rows[place] = own.new_empty(2, spec.num_kv_heads, len(cache.tokens), own.shape[-1])
        if self._stores:
            cache.rows[place][:, :, span] = own.detach()
        queries = (queries * spec.query_dim**-0.5).unflatten(1, (spec.num_kv_heads, -1)).transpose(0, 1).contiguous()
        context = Context(
            keys=cache.rows[place][0, :, : span.start],
            values=cache.rows[place][1, :, : span.start],
            sliding_window=spec.window,
            sinks=None if attention.sinks is None else self.constant(attention.sinks).to(own),
            effects=keeping.effects[layer] if keeping and keeping.effects is not None else None,
        )
        log_keep = self._log_keep[layer].to(own) if keeping else None
        return attend(queries, own[0], own[1], log_keep, context).transpose(0, 1).flatten(1)

    def convolve(self, x: Tensor, convolution: Convolution) -> Array:
        inputs = torch.cat([self._state[convolution.array][0], x])
        self._next_state[convolution.array] = inputs[None, len(x) :].detach().clone()
        y: Array = sum(tap * inputs[at : at + len(x)] for at, tap in enumerate(self.constant(convolution.weights)))
        y = y if convolution.bias is None else y + self.constant(convolution.bias)
        return y if convolution.squash == "identity" else self.squash(y, convolution.squash)

    def scan(self, qkv: Tensor, rates: Tensor, scan: Scan) -> Tensor:
        # It is run again in the backward pass, so that only one layer's chunks are held at a time.
        y: Tensor
        y, state = recompute(scan_in_chunks, qkv, rates.float(), scan, self._state[scan.array], use_reentrant=False)
        self._next_state[scan.array] = state.detach()
        return y

    def constant(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._model.device)

    def normalize(self, x: Tensor, gain: Floats, eps: float) -> Tensor:
        return (functional.rms_norm(x.float(), x.shape[-1:], eps=eps) * self.constant(gain)).to(self._model.dtype)

    def multiply(self, x: Tensor, linear: Linear[Tensor]) -> Tensor:
        x = x.to(linear.matrix)
        return functional.linear(x, linear.matrix, None if linear.bias is None else self.constant(linear.bias).to(x))

    def linear_by_head(self, x: Tensor, matrices: Tensor) -> Tensor:
        return torch.einsum("thi,hoi->tho", x.to(matrices).reshape(len(x), len(matrices), -1), matrices).flatten(1)

    def scale(self, x: Tensor, factor: Array) -> Tensor:
        return x * (self.constant(factor).to(x) if isinstance(factor, np.ndarray) else factor)

    def squash(self, x: Tensor, kind: Curve) -> Tensor:
        if kind == "gelu":
            return functional.gelu(x, approximate="tanh")
        return functional.silu(x) if kind == "silu" else x.sigmoid() if kind == "sigmoid" else x.tanh()

    def activate(self, both: Tensor, spec: MlpSpec) -> Array:
        if spec.activation not in ("swiglu", "geglu"):
            return super().activate(both, spec)
        gate, up = both.chunk(2, -1)
        return self.squash(gate, "silu" if spec.activation == "swiglu" else "gelu") * up

    def route(self, logits: Tensor, experts: Experts[Tensor]) -> Tensor:
        spec, logits = experts.spec, logits.float()
        is_chosen = self.constant(choose_experts(logits.detach().cpu().numpy(), experts))
        shares = (logits.sigmoid() if spec.sigmoid_scores else logits.softmax(-1)) * is_chosen
        return shares / (shares.sum(1, keepdim=True) + 1e-20) if spec.renormalize else shares

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), sin)
