"""Ops that record the decoder into a native model instead of computing it."""

from typing import NamedTuple

import numpy as np

from kvtide.backends.cpu import _native
from kvtide.contract.step import Floats
from kvtide.models.config import ModelConfig

ABSENT: Floats = np.empty(0, np.float32)
_NO_WINDOW = 2**31 - 1


class Value(NamedTuple):
    """A native value. Norms and RoPE are only noted on it: the kernel that reads it applies them on the way."""

    number: int
    gain: Floats = ABSENT
    query_gain: Floats = ABSENT
    key_gain: Floats = ABSENT


class Recorder:
    def __init__(self, model: _native.Model, config: ModelConfig) -> None:
        self._model = model
        self._config = config
        self.gate_inputs: list[Value] = []  # for each layer

    def embed(self, table: int) -> Value:
        return Value(self._model.embed(table))

    def norm(self, x: Value, gain: Floats) -> Value:
        return Value(x.number, gain)

    def gate(self, x: Value, layer: int) -> None:
        self.gate_inputs.append(x)

    def linear(self, x: Value, matrix: int, bias: Floats | None, residual: Value | None = None) -> Value:
        added = -1 if residual is None else residual.number
        return Value(self._model.linear(x.number, x.gain, matrix, _or_absent(bias), added))

    def rope(self, qkv: Value, query_gain: Floats | None, key_gain: Floats | None) -> Value:
        return Value(qkv.number, query_gain=_or_absent(query_gain), key_gain=_or_absent(key_gain))

    def attend(self, qkv: Value, layer: int) -> Value:
        window = min(self._config.windows[layer] or _NO_WINDOW, _NO_WINDOW)
        return Value(self._model.attend(qkv.number, layer, window, qkv.query_gain, qkv.key_gain))

    def gated(self, x: Value, gate_up: int, bias: Floats | None) -> Value:
        return self.linear(x, gate_up, bias)  # the matrix was packed as a gated one

    def select(self, x: Value) -> Value:
        return Value(self._model.select(x.number))

    def head(self, x: Value, matrix: int) -> Value:
        self._model.head(x.number, x.gain, matrix)
        return Value(-1)  # the logits never leave the native step


def _or_absent(vector: Floats | None) -> Floats:
    return ABSENT if vector is None else vector
