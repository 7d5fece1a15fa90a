"""The decoder's operations on tensors. Only the plan changes from step to step, so a graph can replay them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvtide.backends.torch.device import Device
from kvtide.backends.torch.heads import Heads, Rope, Site
from kvtide.backends.torch.plan import Plan
from kvtide.contract.pages import Pages
from kvtide.contract.step import Floats
from kvtide.models.checkpoints.safetensors import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode
from kvtide.models.rope import rope_frequencies
from kvtide.models.weights import Weights, load_weights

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

    def send(matrix: np.ndarray, role: str) -> Tensor:
        stored = torch.from_numpy(matrix.view(np.uint8)).view(getattr(torch, matrix.dtype.name))
        return stored.to(device.place).to(dtype)

    return load_weights(checkpoint, config, send)


class Model:
    def __init__(self, config: ModelConfig, weights: Weights[Tensor], device: Device, pages: Pages) -> None:
        self.config, self.weights, self.device = config, weights, device
        self.heads = Heads(pages, config.num_heads, device.place)
        self.tiling = self.heads.shape.tiling(device.num_programs)
        self.gates: tuple[Tensor, Tensor] | None = None
        parts = [weights.embedding, weights.head, weights.final_gain]
        parts += [getattr(layer, field.name) for layer in weights.layers for field in fields(layer)]
        # The decoder hands gains and biases to the operations as the NumPy arrays that `weights` keeps alive.
        self.vectors = {
            id(part): torch.tensor(part, dtype=weights.head.dtype, device=device.place)
            for part in parts
            if isinstance(part, np.ndarray)
        }
        self.weight_bytes = sum({id(part): part.nbytes for part in parts if isinstance(part, Tensor)}.values())
        frequencies, self._rope_factor = rope_frequencies(config)
        self._frequencies = torch.from_numpy(frequencies).to(device.place)

    def forward(self, plan: Plan[Tensor], pool: Tensor, out_of_range: Tensor, extras: Extras | None = None) -> Tensor:
        """The chosen tokens' input to the head, which the sampler applies to a few of them at a time.

        `out_of_range` is filled, as in `Site`.
        """
        return decode(_Ops(self, plan, pool, out_of_range.zero_(), extras or Extras()), self.weights)

    def turns(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        # The model was trained on float32 products. Beyond its length, their rounding would come to blur distances.
        exact = positions[:, None].double() * self._frequencies
        angles = torch.where(positions[:, None] < self.config.max_positions, exact.float().double(), exact)
        return angles.cos().float() * self._rope_factor, angles.sin().float() * self._rope_factor


class _Ops:
    def __init__(self, model: Model, plan: Plan[Tensor], pool: Tensor, out_of_range: Tensor, extras: Extras) -> None:
        self._model, self._plan, self._pool, self._extras = model, plan, pool, extras
        self._out_of_range = out_of_range
        self._rope = Rope(*model.turns(plan.positions), None, None, model.config.norm_eps)

    def embed(self, table: Tensor) -> Tensor:
        return table.index_select(0, self._plan.tokens)

    def norm(self, x: Tensor, gain: Floats) -> Tensor:
        return functional.rms_norm(x, gain.shape, self._vector(gain), self._model.config.norm_eps)

    def gate(self, x: Tensor, layer: int) -> None:
        if self._extras.gate_logits is not None and self._model.gates:
            weights, biases = self._model.gates
            self._extras.gate_logits.append(functional.linear(x.float(), weights[layer], biases[layer]))

    def linear(self, x: Tensor, matrix: Tensor, bias: Floats | None, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return functional.linear(x, matrix, self._vector(bias))
        # In place, which spares a copy: the decoder never reads a residual again.
        residual.addmm_(x, matrix.T)
        return residual if bias is None else residual.add_(self._model.vectors[id(bias)])

    def rope(self, qkv: Tensor, query_gain: Floats | None, key_gain: Floats | None) -> Tensor:
        """Left to `attend`, which turns the heads as it stores them."""
        self._rope = self._rope._replace(query_gain=self._vector(query_gain), key_gain=self._vector(key_gain))
        return qkv

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        model = self._model
        site = Site(model.heads, self._pool, layer, model.config.windows[layer], self._out_of_range)
        with self._extras.around_layer(layer):
            mixed: Tensor = model.device.kernels.attend(qkv, self._rope, self._plan, site, self._extras.observed)
        return mixed

    def gated(self, x: Tensor, gate_up: Tensor, bias: Floats | None) -> Tensor:
        gate, up = self.linear(x, gate_up, bias).chunk(2, dim=1)
        return functional.silu(gate).mul_(up)

    def select(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._plan.chosen)

    def head(self, x: Tensor, matrix: Tensor) -> Tensor:
        return x

    def _vector(self, array: Floats | None) -> Tensor | None:
        return None if array is None else self._model.vectors[id(array)]
