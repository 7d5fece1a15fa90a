"""Ops that record the decoder into a native model instead of computing it."""

from typing import NamedTuple

import numpy as np

from kvtide.backends.cpu import _native
from kvtide.contract.step import Floats
from kvtide.models.weights import Attention, Linear, Mlp

FEATURES = frozenset({"attention", "window", "qk_norm", "qkv_bias", "output_bias", "mlp", "mlp_bias"})
ABSENT: Floats = np.empty(0, np.float32)
_NO_WINDOW = 2**31 - 1


class Value(NamedTuple):
    """A native value. A norm is only noted on it: the kernel that reads it applies that on the way."""

    number: int
    gain: Floats = ABSENT


class Recorder:
    def __init__(self, model: _native.Model) -> None:
        self._model = model
        self.gate_inputs: list[Value] = []  # for each layer

    def embed(self, table: int) -> Value:
        return Value(self._model.embed(table))

    def norm(self, x: Value, gain: Floats) -> Value:
        return Value(x.number, gain)

    def score_for_eviction(self, x: Value, layer: int) -> None:
        self.gate_inputs.append(x)

    def linear(self, x: Value, linear: Linear[int], residual: Value | None = None) -> Value:
        added = -1 if residual is None else residual.number
        return Value(self._model.linear(x.number, x.gain, linear.matrix, _or_absent(linear.bias), added))

    def attend(self, qkv: Value, attention: Attention[int]) -> Value:
        gains = _or_absent(attention.query_gain), _or_absent(attention.key_gain)
        return Value(self._model.attend(qkv.number, attention.layer, attention.spec.window or _NO_WINDOW, *gains))

    def mlp(self, x: Value, mlp: Mlp[int], residual: Value) -> Value:
        return self.linear(self.linear(x, mlp.gate_up), mlp.down, residual)  # gate_up was packed to apply SwiGLU

    def select(self, x: Value) -> Value:
        return Value(self._model.select(x.number))

    def head(self, x: Value, matrix: int) -> Value:
        self._model.head(x.number, x.gain, matrix)
        return Value(-1)  # the logits never leave the native step


def _or_absent(vector: Floats | None) -> Floats:
    return ABSENT if vector is None else vector
