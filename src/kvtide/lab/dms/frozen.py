"""The frozen model in torch, differentiable in how much of each row is kept."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint as recompute

from kvtide.contract.step import Floats
from kvtide.lab.dms.scans import scan_in_chunks
from kvtide.models.array_ops import FEATURES, Array, ArrayOps, Curve, choose_experts
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode
from kvtide.models.layers import AttentionSpec, MlpSpec
from kvtide.models.operands import Attention, Convolution, Experts, Linear, Role, Scan
from kvtide.models.ops import require
from kvtide.models.weights import load_weights

_QUERIES = 128  # at a time: their scores stay in the processor's cache, and those above the diagonal are skipped


@dataclass
class Keeping:
    log_keep: (
        Tensor  # [layers, KV heads, tokens] of the first group: added to a row's scores once it has left the window
    )
    window: int
    # Called in the backward pass with a layer and the gradient of those terms, [KV heads, some queries, first rows].
    on_gradient: Callable[[int, Tensor], None] | None = None


@dataclass
class Pass:
    logprobs: Tensor = field(init=False)  # [scored tokens, vocabulary]
    gate_inputs: list[Tensor] = field(default_factory=list)  # for each layer of the first group, [tokens, hidden]
    # By group and layer: keys and values, [KV heads, tokens, head_dim].
    rows: dict[tuple[int, int], tuple[Tensor, Tensor]] = field(default_factory=dict)
    state: dict[int, Tensor] = field(default_factory=dict)  # by array: as it is before the first scored token


class FrozenModel:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        def pack(weight: Weight, role: Role) -> Array:
            if role == "embedding":  # few of its rows are read
                return weight
            return torch.from_numpy(weight.floats(np.float32)).to(device, dtype)

        require(config, FEATURES, "train-dms")
        self.config, self.device, self.dtype = config, device, dtype
        self.weights = load_weights(checkpoint, config, pack)

    @torch.no_grad()
    def run(self, tokens: list[int], first_scored: int, *, predicts: bool = True) -> Pass:
        """With every row kept."""
        return _TorchOps(self, tokens, first_scored, None, None).run(len(tokens) - first_scored if predicts else 1)

    def rerun(self, tokens: list[int], first_scored: int, whole: Pass, keeping: Keeping) -> Pass:
        """The scored tokens alone. Those before them keep the rows of `whole`, as they mostly would under a budget."""
        return _TorchOps(self, tokens, first_scored, whole, keeping).run(len(tokens) - first_scored)


class _TorchOps(ArrayOps):
    """One sequence. The residual stream and the scans are float32; products run in the model's dtype."""

    xp = torch

    def __init__(
        self, model: FrozenModel, tokens: list[int], scored: int, whole: Pass | None, keeping: Keeping | None
    ) -> None:
        self._first, self._first_scored = scored if whole else 0, scored
        super().__init__(model.config, tokens[self._first :], np.arange(self._first, len(tokens)))
        self._model, self._whole, self._keeping, self.result = model, whole, keeping, Pass()
        self.turns = [
            (self.constant(cos).to(model.dtype), self.constant(sin).to(model.dtype)) for cos, sin in self.turns
        ]
        positions = torch.arange(len(tokens), device=model.device)
        age = positions[:, None] - positions
        self._masks = {
            window: torch.where((age < 0) | (age >= (window or len(tokens))), -torch.inf, 0.0).to(model.dtype)
            for window in {layer.mixer.window for layer in self.spec.layers if isinstance(layer.mixer, AttentionSpec)}
        }
        self._is_gated = (age >= (keeping.window if keeping else 0)).to(model.dtype)

    def run(self, num_predictions: int) -> Pass:
        self._num_predictions = num_predictions
        self.result.logprobs = decode(self, self._model.weights).log_softmax(-1, dtype=torch.float32)
        return self.result

    def embed(self, table: Tensor | Weight, scale: float) -> Tensor:
        if isinstance(table, Weight):
            return self.constant(super().embed(table, scale))
        return table[self._tokens].float() * scale

    def score_for_eviction(self, x: Tensor, layer: int) -> None:
        self.result.gate_inputs.append(x.detach())

    def select(self, x: Tensor) -> Tensor:
        return x[-self._num_predictions :]

    def mix(self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention[Tensor]) -> Tensor:
        layer, spec, place = attention.layer, attention.spec, (attention.group, attention.layer)
        queries, keys, values = (heads.transpose(0, 1).contiguous() for heads in (queries, keys, values))
        if self._whole:
            keys, values = (
                torch.cat([earlier[:, : self._first], new], 1)
                for earlier, new in zip(self._whole.rows[place], (keys, values), strict=True)
            )
        self.result.rows[place] = keys, values
        if spec.latent:
            keys = values = torch.cat([keys, values], -1)
        queries = (queries * spec.query_dim**-0.5).unflatten(0, (spec.num_kv_heads, -1))
        log_keep = self._keeping.log_keep[layer].to(queries) if self._keeping and not attention.group else None
        mixed, end = [], self._first
        for chunk in queries.split(_QUERIES, 2):  # [KV heads, group, queries, query_dim]
            start, end = end, end + chunk.shape[2]
            bias = self._masks[spec.window][start:end, :end]
            if log_keep is not None:
                terms = self._watch(log_keep[:, None, :end].expand(-1, end - start, -1), layer)
                bias = torch.addcmul(bias, terms, self._is_gated[start:end, :end])[:, None]
            scores = (chunk.flatten(1, 2) @ keys[:, :end].mT).unflatten(1, chunk.shape[1:3]) + bias
            if attention.sinks is not None:
                sinks = self.constant(attention.sinks).to(scores).view(*chunk.shape[:2], 1, 1)
                scores = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], -1)
            mixed.append((scores.softmax(-1)[..., :end].flatten(1, 2) @ values[:, :end]).view(chunk.shape))
        return torch.cat(mixed, 2).permute(2, 0, 1, 3).flatten(1)

    def convolve(self, x: Tensor, convolution: Convolution) -> Array:
        inputs, cut = torch.cat([self._first_state(convolution.array)[0], x]), self._first_scored
        if not self._whole:
            self.result.state[convolution.array] = inputs[None, cut : cut + len(inputs) - len(x)].clone()
        y: Array = sum(tap * inputs[at : at + len(x)] for at, tap in enumerate(self.constant(convolution.weights)))
        y = y if convolution.bias is None else y + self.constant(convolution.bias)
        return y if convolution.squash == "identity" else self.squash(y, convolution.squash)

    def scan(self, qkv: Tensor, rates: Tensor, scan: Scan) -> Tensor:
        rates, state, cut = rates.float(), self._first_state(scan.array), self._first_scored
        if self._whole:
            # It is run again in the backward pass, so that only one layer's chunks are held at a time.
            y: Tensor = recompute(scan_in_chunks, qkv, rates, scan, state, use_reentrant=False)[0]
            return y
        early, self.result.state[scan.array] = scan_in_chunks(qkv[:cut], rates[:cut], scan, state)
        return torch.cat([early, scan_in_chunks(qkv[cut:], rates[cut:], scan, self.result.state[scan.array])[0]])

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

    def _first_state(self, array: int) -> Tensor:
        if self._whole:
            return self._whole.state[array]
        return torch.zeros(*self.spec.cache.state_arrays[array], device=self._model.device)

    def _watch(self, terms: Tensor, layer: int) -> Tensor:
        if self._keeping and (on_gradient := self._keeping.on_gradient):
            terms.register_hook(lambda gradient: on_gradient(layer, gradient))  # type: ignore[no-untyped-call]
        return terms
