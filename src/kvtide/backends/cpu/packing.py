"""Hands a checkpoint's matrices to the native model, quantized if the user asks."""

from typing import Any

import numpy as np

from kvtide.backends.cpu import _native
from kvtide.backends.cpu.smoothing import balancing_factors, random_signs
from kvtide.contract.step import Floats
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.operands import Role

Matrix = Any  # its number in the native model, or a list with one for each expert or head

ABSENT: Floats = np.empty(0, np.float32)
# Raise this when quantized weights come out differently: blocks stored with the old ones must then miss.
QUANTIZER_VERSION = 1
_FORMATS = {"bfloat16": 0, "float16": 1, "float32": 2, "int8": 3, "int4": 4}  # Format in kernels.h
_GATED = ("swiglu", "geglu", "clamped_swiglu")


def pack(model: _native.Model, quantization: str | None, weight: Weight, role: Role) -> Matrix:
    if role == "embedding" and not quantization:
        return model.add_table(weight.values.view(np.uint8), _FORMATS[weight.scheme])
    # The vocabulary's matrices lose far more than the layers' at four bits. And an embedding is read, not multiplied,
    # so smoothing would only add to the noise in its large channels.
    is_vocabulary = role in ("embedding", "head")
    target = weight.scheme if role == "exact" or not quantization else "int8" if is_vocabulary else quantization

    def smoothing(like: Weight) -> Floats:
        if target == weight.scheme:
            return ABSENT
        return random_signs(like.shape[1]) * (1 if is_vocabulary else balancing_factors(like))

    def add(matrix: Weight, factors: Floats) -> int:
        rows = matrix.values.view(np.uint8)
        return model.add_matrix(rows, _FORMATS[matrix.scheme], role in _GATED, _FORMATS[target], factors)

    if len(weight.shape) == 2:
        return add(weight, smoothing(weight))
    # A token is quantized once for all the experts that it goes to, so they must smooth it alike.
    shared = smoothing(weight.regroup(-1)) if role in (*_GATED, "relu2") else None
    matrices = (weight[at] for at in range(weight.shape[0]))
    return [add(matrix, smoothing(matrix) if shared is None else shared) for matrix in matrices]
