"""Hands a checkpoint's matrices to the native model, quantized if the user asks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from kvtide.backends.cpu import _native, weight_cache
from kvtide.backends.cpu.repacking import LAYOUT_VERSION, CodedMatrices, panel_scheme, repack
from kvtide.backends.cpu.smoothing import InputSizes, balancing_factors, random_signs
from kvtide.contract.step import Floats
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.operands import Role
from kvtide.support.host import return_free_memory

Matrix = Any  # its number in the native model, or a list with one for each expert or head

ABSENT: Floats = np.empty(0, np.float32)
# Raise this when quantized weights come out differently: blocks stored with the old ones must then miss.
QUANTIZER_VERSION = 1
CODES_VERSION = 1  # likewise, when products of a file's own codes do
_FORMATS = {"bfloat16": 0, "float16": 1, "float32": 2, "int8": 3, "int4": 4, "w8a8": 5}  # Format in kernels.h
_GATED = ("swiglu", "geglu", "clamped_swiglu")


class Packer:
    """Floats are packed at once. Matrices of codes get only their numbers, and their data together, from `finish`."""

    def __init__(self, model: _native.Model, quantization: str | None) -> None:
        self._model, self._quantization = model, quantization
        self._waiting: list[CodedMatrices] = []
        self._input_sizes = InputSizes() if quantization == "w8a8" else None

    def __call__(self, weight: Weight, role: Role) -> Matrix:
        if self._quantization and role != "exact":
            return self._quantize(self._quantization, weight, role)
        if not weight.is_quantized:
            return _pack_floats(self._model, weight, role)
        if role != "exact" and (scheme := panel_scheme(weight.scheme, weight.shape[-1])):
            self._waiting.append(added := CodedMatrices.add(self._model, weight, scheme, role in _GATED))
            return added.numbers if len(weight.shape) > 2 else added.numbers[0]
        if len(weight.shape) > 2:
            return [self(weight[at], role) for at in range(weight.shape[0])]
        if len(runs := _runs(weight, role)) == 1:
            return _pack_floats(self._model, weight, role)
        return self._model.join_matrices([self(run, "linear") for run in runs], role in _GATED)

    def finish(self, threads: int = 1, origin: Callable[[], str] | None = None) -> weight_cache.Copy | None:
        """`origin` names the checkpoint and the instruction set. Without it, nothing is cached."""
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return None
        size, make = sum(matrices.nbytes for matrices in waiting), partial(repack, self._model, waiting, threads)
        keys = [(matrices.weight.key, matrices.gated) for matrices in waiting]
        if origin and all(key for key, _ in keys):
            copy = weight_cache.cached(xxh3_128_hexdigest(repr((LAYOUT_VERSION, origin(), keys)).encode()), size, make)
        else:
            copy = weight_cache.in_memory(size, make)
        data = copy.data
        for matrices in waiting:
            matrices.place(self._model, data)
            data = data[matrices.nbytes :]
        return_free_memory()
        return copy

    def _quantize(self, target: str, weight: Weight, role: Role) -> Matrix:
        # The vocabulary's matrices lose far more than the layers' at four bits. And an embedding is read, not
        # multiplied, so smoothing would only add to the noise in its large channels.
        is_vocabulary, sizes = role in ("embedding", "head"), self._input_sizes
        target = "int8" if is_vocabulary and target == "int4" else target

        def smoothing(like: Weight, expert: int = 0) -> Floats:
            signs = random_signs(like.shape[1])
            if is_vocabulary:
                return signs
            return signs * balancing_factors(like) * (sizes.factors(role, like.shape[1], expert) if sizes else 1)

        if len(weight.shape) == 2:
            packed: Matrix = _add_matrix(self._model, weight, role, target, smoothing(weight))
        else:
            # A token is quantized once for all the experts that it goes to, so they must smooth it alike.
            shared = smoothing(weight.regroup(-1)) if role in (*_GATED, "relu2") else None
            packed = [
                _add_matrix(self._model, own, role, target, smoothing(own, at) if shared is None else shared)
                for at, own in enumerate(map(weight.__getitem__, range(weight.shape[0])))
            ]
        if sizes:
            sizes.note(weight, role)
        return packed


def pack(model: _native.Model, quantization: str | None, weight: Weight, role: Role) -> Matrix:
    """One matrix, ready for use."""
    packer = Packer(model, quantization)
    matrix = packer(weight, role)
    packer.finish()
    return matrix


def packed_bytes(weight: Weight, role: Role) -> int:
    """About what a matrix takes without `--quantization`. It reads nothing."""
    *rows, columns = weight.shape
    if role != "exact" and (scheme := panel_scheme(weight.scheme, columns)):
        return math.prod(rows) * scheme.row_bytes(columns)
    if len(runs := _runs(weight, role)) > 1:
        return sum(packed_bytes(run, role) for run in runs)
    return math.prod(weight.shape) * np.dtype(weight.float_type).itemsize


def _runs(weight: Weight, role: Role) -> list[Weight]:
    """A matrix whose inputs must not be rounded is kept as floats, and so is a table of several schemes."""
    return [weight] if role in ("exact", "embedding") else weight.runs()


def _pack_floats(model: _native.Model, weight: Weight, role: Role) -> Matrix:
    if role == "embedding":
        return model.add_table(weight.values.view(np.uint8), _FORMATS[weight.float_type])
    if len(weight.shape) == 2:
        return _add_matrix(model, weight, role, weight.float_type, ABSENT)
    return [_pack_floats(model, weight[at], role) for at in range(weight.shape[0])]


def _add_matrix(model: _native.Model, weight: Weight, role: Role, target: str, smoothing: Floats) -> int:
    rows = weight.values.view(np.uint8)
    return model.add_matrix(rows, _FORMATS[weight.float_type], role in _GATED, _FORMATS[target], smoothing)
