"""The decoder's operations on tensors. Only the batch changes from step to step, so a graph can replay them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvtide.backends.torch.batch import Batch
from kvtide.backends.torch.devices.base import Device
from kvtide.backends.torch.heads import Heads, Rope, Site
from kvtide.contract.pages import Pages
from kvtide.contract.step import Floats
from kvtide.models.checkpoints.safetensors import Checkpoint
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode, require
from kvtide.models.rope import rope_frequencies
from kvtide.models.weights import Attention, Experts, Linear, Mlp, Weights, load_weights

FEATURES = frozenset(
    {"attention", "window", "no_rope", "qk_norm", "qkv_bias", "output_bias", "score_scale", "position_scaling"}
    | {"mlp", "mlp_bias", "experts", "shared_mlp", "embedding_scale", "residual_scale", "logit_scale"}
)
AroundLayer = Callable[[int], AbstractContextManager[object]]  # entered while a layer uses the pool


class Extras(NamedTuple):
    """What a pass does beyond the plain one."""

    around_layer: AroundLayer = nullcontext
    observed: Tensor | None = None  # filled: see `portable.attend`
    gate_logits: list[Tensor] | None = None  # extended by one [tokens, KV heads] a layer


def choose_dtype(name: str, checkpoint: Checkpoint, config: ModelConfig, device: Device) -> torch.dtype:
    """On a GPU, `auto` keeps float16 weights as they are. Any others get the type that cannot overflow."""
    if name == "auto":
        is_half = checkpoint.tensor("model.norm.weight", (config.hidden_size,)).dtype == np.float16
        name = "float32" if not device.is_gpu else "float16" if is_half else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def read_weights(checkpoint: Checkpoint, config: ModelConfig, device: Device, dtype: torch.dtype) -> Weights[Tensor]:
    """The host holds one matrix at a time."""
    require(config, FEATURES, "the torch backend")

    def send(weight: Weight, role: str) -> Tensor:
        stored = torch.from_numpy(weight.values.view(np.uint8)).view(getattr(torch, weight.scheme))
        return stored.to(device.place).to(dtype)

    return load_weights(checkpoint, config, send)


class Model:
    def __init__(self, config: ModelConfig, weights: Weights[Tensor], device: Device, pages: Pages) -> None:
        self.config, self.weights, self.device = config, weights, device
        self.heads = Heads(pages, config.num_heads, device.place)
        self.tiling = self.heads.shape.tiling(device.num_programs)
        self.gates: tuple[Tensor, Tensor] | None = None
        parts = list(_leaves(weights))
        # The decoder hands gains and biases to the operations as the NumPy arrays that `weights` keeps alive.
        self.vectors = {
            id(part): torch.tensor(part, dtype=weights.head.dtype, device=device.place)
            for part in parts
            if isinstance(part, np.ndarray)
        }
        self.weight_bytes = sum({id(part): part.nbytes for part in parts if isinstance(part, Tensor)}.values())
        frequencies, self._rope_factor = rope_frequencies(config)
        self._frequencies = torch.from_numpy(frequencies).to(device.place)

    def forward(self, batch: Batch[Tensor], pool: Tensor, out_of_range: Tensor, extras: Extras | None = None) -> Tensor:
        """The chosen tokens' input to the head, which the sampler applies to a few of them at a time.

        `out_of_range` is filled, as in `Site`.
        """
        return decode(_Ops(self, batch, pool, out_of_range.zero_(), extras or Extras()), self.weights)

    def turns(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        # The model was trained on float32 products. Beyond its length, their rounding would come to blur distances.
        exact = positions[:, None].double() * self._frequencies
        angles = torch.where(positions[:, None] < self.config.max_positions, exact.float().double(), exact)
        return angles.cos().float() * self._rope_factor, angles.sin().float() * self._rope_factor


class _Ops:
    def __init__(self, model: Model, batch: Batch[Tensor], pool: Tensor, out_of_range: Tensor, extras: Extras) -> None:
        self._model, self._batch, self._pool, self._extras = model, batch, pool, extras
        self._out_of_range, self._has_selected = out_of_range, False
        self._turns = model.turns(batch.positions)

    def embed(self, table: Tensor, scale: float) -> Tensor:
        return _scaled(table.index_select(0, self._batch.tokens), scale)

    def norm(self, x: Tensor, gain: Floats) -> Tensor:
        return functional.rms_norm(x, gain.shape, self._vector(gain), self._model.config.norm_eps)

    def score_for_eviction(self, x: Tensor, layer: int) -> None:
        if self._extras.gate_logits is not None and self._model.gates:
            weights, biases = self._model.gates
            self._extras.gate_logits.append(functional.linear(x.float(), weights[layer], biases[layer]))

    def linear(self, x: Tensor, linear: Linear[Tensor], residual: Tensor | None = None) -> Tensor:
        bias = self._vector(linear.bias)
        if residual is None:
            return _scaled(functional.linear(x, linear.matrix, bias), linear.scale)
        residual.addmm_(x, linear.matrix.T, alpha=linear.scale)
        return residual if bias is None else residual.add_(bias, alpha=linear.scale)

    def attend(self, qkv: Tensor, attention: Attention[Tensor]) -> Tensor:
        model, layer, spec = self._model, attention.layer, attention.spec
        gains = self._vector(attention.query_gain), self._vector(attention.key_gain)
        rope = Rope(*self._turns, *gains, model.config.norm_eps)
        options = spec.rope is not None, spec.score_scale, spec.position_scaling
        site = Site(model.heads, self._pool, layer, spec.window, self._out_of_range, *options)
        with self._extras.around_layer(layer):
            mixed: Tensor = model.device.kernels.attend(qkv, rope, self._batch, site, self._extras.observed)
        return mixed

    def mlp(self, x: Tensor, mlp: Mlp[Tensor], residual: Tensor) -> Tensor:
        hidden, up = self.linear(x, mlp.gate_up).chunk(2, dim=1)
        return self.linear(functional.silu(hidden).mul_(up), mlp.down, residual)

    def experts(self, x: Tensor, experts: Experts[Tensor], residual: Tensor) -> Tensor:
        device, spec, owners = self._model.device, experts.spec, self._batch.owners
        owners = owners.index_select(0, self._batch.chosen) if self._has_selected else owners
        routing = device.kernels.route(device.logits(x, experts.router), owners, spec.top_k, spec.renormalize)
        total: Tensor = device.kernels.experts(x, routing, experts.gate_up, experts.down, residual, experts.scale)
        return total

    def select(self, x: Tensor) -> Tensor:
        self._has_selected = True
        return x.index_select(0, self._batch.chosen)

    def head(self, x: Tensor, matrix: Tensor, scale: float) -> Tensor:
        return _scaled(x, scale)

    def _vector(self, array: Floats | None) -> Tensor | None:
        return None if array is None else self._model.vectors[id(array)]


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x.mul_(scale)


def _leaves(tree: tuple[object, ...]) -> Iterator[object]:
    for part in tree:
        yield from _leaves(part) if isinstance(part, tuple) else [part]
