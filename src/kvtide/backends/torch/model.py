"""The decoder's operations on tensors. Only the batch changes from step to step, so a graph can replay them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvtide.backends.torch.batch import Batch
from kvtide.backends.torch.devices.base import Device
from kvtide.backends.torch.operands import (
    Epilogue,
    ExpertWeights,
    Heads,
    Norm,
    Rope,
    ScanVectors,
    Site,
    Skipping,
    Strips,
)
from kvtide.backends.torch.weights.loading import Packer
from kvtide.backends.torch.weights.packed import Matrix, Packed
from kvtide.contract.pages import Pages
from kvtide.contract.step import Floats
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.checkpoints.gguf.file import is_gguf
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode
from kvtide.models.operands import Attention, Convolution, Experts, Linear, Mlp, Scan, Squash
from kvtide.models.ops import require
from kvtide.models.rope import rope_frequencies
from kvtide.models.weights import Weights, load_weights

FEATURES = frozenset(
    {"attention", "window", "no_rope", "qk_norm", "qkv_bias", "output_bias", "score_scale", "position_scaling"}
    | {"value_norm", "sinks", "keys_from", "latent", "delta_net", "mamba2", "short_convolution"}
    | {"mlp", "mlp_bias", "activation", "clamp", "experts", "shared_mlp", "expert_bias", "sigmoid_scores"}
    | {"expert_groups", "embedding_scale", "residual_scale", "logit_scale", "logit_cap"}
)
AroundLayer = Callable[[int], AbstractContextManager[object]]  # entered while a layer of the first group uses the pool

# The fields whose vectors stay in float32, whatever the model's dtype.
_EXACT: dict[type, Sequence[str]] = {
    Attention: ("sinks",),
    Convolution: Convolution._fields,
    Scan: Scan._fields,
    Experts: ("router", "choice_bias", "gains"),
}


class Extras(NamedTuple):
    """What a pass does beyond the plain one."""

    around_layer: AroundLayer = nullcontext
    observed: Tensor | None = None  # filled: see `portable.attend`
    gate_logits: list[Tensor] | None = None  # extended by one [tokens, KV heads] a layer
    skipping: Callable[[int], Skipping] | None = None  # for each layer of the first group, if the batch has readers


def choose_dtype(name: str, checkpoint: Checkpoint, device: Device) -> torch.dtype:
    """On a GPU, `auto` keeps a float16 model as it is. Any other gets the type that cannot overflow."""
    if name == "auto":
        # A GGUF file's types are its converter's choice, and say nothing of the range that the model needs.
        is_half = checkpoint.dtype == np.float16 and not is_gguf(checkpoint.path)
        name = "float32" if not device.is_gpu else "float16" if is_half else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def read_weights(
    checkpoint: Checkpoint, config: ModelConfig, device: Device, dtype: torch.dtype, quantization: str | None = None
) -> Weights[Matrix]:
    """The host holds at most one matrix at a time."""
    require(config, FEATURES, "the torch backend")
    return load_weights(checkpoint, config, Packer(device.place, dtype, quantization))


class Model:
    def __init__(
        self, config: ModelConfig, weights: Weights[Matrix], device: Device, pages: Sequence[Pages] | None = None
    ) -> None:
        """Without `pages` the pool is in float16."""
        self.config, self.weights, self.device, place = config, weights, device, device.place
        self.dtype = weights.head.dtype
        self.weight_format = weights.head.weight_format if isinstance(weights.head, Packed) else "checkpoint"
        self.pages = pages or [Pages(group.layout) for group in config.groups]
        self.layout = config.cache.in_format(self.pages[0].layout.format)
        self.heads = [
            Heads(group, own, self.layout.block_bytes, place, device.num_programs, device.tiles.shared_bytes)
            for group, own in zip(config.groups, self.pages, strict=True)
        ]
        self.tilings = [heads.tiling for heads in self.heads]
        self.places = [torch.from_numpy(places).to(place) for places in self.layout.state.places]
        self.gates: tuple[Tensor, Tensor] | None = None
        parts = list(_leaves(weights))
        # The decoder hands gains and biases to the operations as the NumPy arrays that `weights` keeps alive.
        self.vectors = {
            id(part): torch.from_numpy(part.copy()).to(place, torch.float32 if is_exact else self.dtype)
            for part, is_exact in parts
            if isinstance(part, np.ndarray)
        }
        self.weight_bytes = sum({id(part): part.nbytes for part, _ in parts if isinstance(part, Matrix)}.values())
        self._ropes = {}  # groups often share one
        for group in config.groups:
            frequencies, factor = rope_frequencies(group)
            both = np.stack([frequencies, np.where(frequencies, factor, 1)], dtype=np.float32)
            self._ropes[group.rope, group.head_dim] = torch.from_numpy(both).to(place)

    def forward(self, batch: Batch[Tensor], pool: Tensor, out_of_range: Tensor, extras: Extras | None = None) -> Tensor:
        """The chosen tokens' input to the head, which the sampler applies to a few of them at a time.

        `out_of_range` is filled, as in `Site`.
        """
        return decode(_Ops(self, batch, pool, out_of_range.zero_(), extras or Extras()), self.weights)

    def turns(self, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The cosines and sines of each group."""
        trained = self.config.max_positions
        turns = {key: self.device.kernels.turns(positions, rope, trained) for key, rope in self._ropes.items()}
        return [turns[group.rope, group.head_dim] for group in self.config.groups]


class _Ops:
    def __init__(self, model: Model, batch: Batch[Tensor], pool: Tensor, out_of_range: Tensor, extras: Extras) -> None:
        self._model, self._batch, self._pool, self._extras = model, batch, pool, extras
        self._kernels, self._out_of_range = model.device.kernels, out_of_range
        self._turns = model.turns(batch.positions)

    def embed(self, table: Matrix, scale: float) -> Tensor:
        if isinstance(table, Packed):
            return _scaled(self._kernels.look_up(table, self._batch.tokens), scale)
        return _scaled(table.index_select(0, self._batch.tokens), scale)

    def norm(self, x: Tensor, gain: Floats, width: int | None = None, eps: float | None = None) -> Tensor:
        normalized: Tensor = self._kernels.normalize(x, self._norm(gain, width, eps))
        return normalized

    def add_normalized(self, x: Tensor, y: Tensor, gain: Floats, scale: float = 1.0) -> Tensor:
        total: Tensor = self._kernels.normalize(y, self._norm(gain), x, scale)
        return total

    def score_for_eviction(self, x: Tensor, layer: int) -> None:
        if self._extras.gate_logits is not None and self._model.gates:
            weights, biases = self._model.gates
            self._extras.gate_logits.append(self._kernels.score(x, weights[layer], biases[layer]))

    def linear(self, x: Tensor, linear: Linear[Matrix], residual: Tensor | None = None) -> Tensor:
        output = x.new_empty((x.shape[0], linear.matrix.shape[0])) if residual is None else _writable(residual, x)
        epilogue = Epilogue(self._vector(linear.bias), linear.scale, residual is not None)
        return self._model.device.multiply(x, linear.matrix, output, epilogue)

    def linear_by_head(self, x: Tensor, matrices: Matrix) -> Tensor:
        assert isinstance(matrices, Tensor)  # they are computed at load, as floats
        output = x.new_empty((len(x), len(matrices) * matrices.shape[1]))
        return self._model.device.multiply(x, matrices, output, Epilogue())

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([*parts], dim=1)

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        total: Tensor = self._kernels.add(x, y, scale)
        return total

    def gate(self, x: Tensor, by: Tensor, squash: Squash) -> Tensor:
        gated: Tensor = self._kernels.gate(x, by, squash)
        return gated

    def attend(self, qkv: Tensor, attention: Attention[Matrix]) -> Tensor:
        model, group, layer = self._model, attention.group, attention.layer
        query_gain, key_gain, sinks = map(self._vector, (attention.query_gain, attention.key_gain, attention.sinks))
        rope = Rope(*self._turns[group], query_gain, key_gain, model.config.norm_eps)
        extras = Extras() if group else self._extras
        skipping = extras.skipping(layer) if extras.skipping and model.config.attends_to_all(attention.spec) else None
        site = Site(model.heads[group], self._pool, group, layer, attention.spec, self._out_of_range, sinks, skipping)
        observed = extras.observed if attention.spec.keys_from is None else None
        with extras.around_layer(layer):
            mixed: Tensor = self._kernels.attend(qkv, rope, self._batch, site, observed)
        return mixed

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        vectors, strips = map(self._vector, (convolution.weights, convolution.bias)), self._strips(convolution.array)
        convolved: Tensor = self._kernels.convolve(x, *vectors, convolution.squash, self._batch, strips)
        return convolved

    def scan(self, qkv: Tensor, rates: Tensor, scan: Scan) -> Tensor:
        known = self._model.vectors
        vectors = ScanVectors(known[id(scan.decay)], known[id(scan.step_bias)], self._vector(scan.skip))
        scanned: Tensor = self._kernels.scan(qkv, rates, scan, vectors, self._batch, self._strips(scan.array))
        return scanned

    def mlp(self, x: Tensor, mlp: Mlp[Matrix], residual: Tensor | None) -> Tensor:
        inner = x.new_empty((x.shape[0], mlp.down.matrix.shape[1]))
        self._model.device.multiply(
            x, mlp.gate_up.matrix, inner, Epilogue(self._vector(mlp.gate_up.bias), 1, False, mlp.spec)
        )
        return self.linear(inner, mlp.down, residual)

    def experts(self, x: Tensor, routed_by: Tensor, experts: Experts[Matrix], residual: Tensor | None) -> Tensor:
        spec, router, gate_up, down, choice_bias, gains = experts
        device, logits = self._model.device, x.new_empty((len(x), spec.count), dtype=torch.float32)
        device.multiply(routed_by, router.matrix, logits, Epilogue(self._vector(router.bias), router.scale))
        # Only a graph has padding, and it selects all its rows.
        owners = self._batch.owners if len(x) == len(self._batch.owners) else self._batch.chosen
        routing = self._kernels.route(logits, owners, spec, self._vector(choice_bias), self._vector(gains))
        weights = ExpertWeights(
            gate_up.matrix, down.matrix, self._vector(gate_up.bias), self._vector(down.bias), down.scale
        )
        residual = x.new_zeros(x.shape) if residual is None else _writable(residual, x)
        tile = device.tiles.pick(weights, len(x), spec)
        total: Tensor = self._kernels.experts(x, routing, spec, weights, residual, tile)
        return total

    def select(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._batch.chosen)

    def head(self, x: Tensor, matrix: Matrix, scale: float, cap: float | None) -> Tensor:
        """The sampler applies the matrix and the cap."""
        return x if scale == 1 else x * scale

    def _vector(self, array: Floats | None) -> Tensor | None:
        return None if array is None else self._model.vectors[id(array)]

    def _norm(self, gain: Floats, width: int | None = None, eps: float | None = None) -> Norm:
        model = self._model
        return Norm(model.vectors[id(gain)], width or len(gain), model.config.norm_eps if eps is None else eps)

    def _strips(self, array: int) -> Strips:
        return Strips(self._pool, self._model.layout.block_bytes, self._model.places[array])


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x.mul_(scale)


def _writable(residual: Tensor, x: Tensor) -> Tensor:
    """A copy if it is the input as well, or part of a wider result."""
    is_shared = residual is x or residual.nbytes < residual.untyped_storage().nbytes()
    return residual.clone(memory_format=torch.contiguous_format) if is_shared else residual


def _leaves(tree: object, is_exact: bool = False) -> Iterator[tuple[object, bool]]:
    if not isinstance(tree, tuple | list):
        yield tree, is_exact
        return
    exact = [getattr(tree, name) for name in _EXACT.get(type(tree), ())]
    for part in tree:
        yield from _leaves(part, is_exact or any(part is each for each in exact))
