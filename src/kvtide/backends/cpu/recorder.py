"""Ops that record the decoder into a native model instead of computing it."""

from typing import Any, NamedTuple

import numpy as np

from kvtide.backends.cpu import _native
from kvtide.backends.cpu.attention import ATTENTION_FEATURES, record_attention
from kvtide.contract.step import Floats
from kvtide.models.operands import Attention, Experts, Linear, Mlp

FEATURES = ATTENTION_FEATURES | frozenset(
    {"mlp", "mlp_bias", "experts", "shared_mlp", "embedding_scale", "residual_scale", "logit_scale"}
)
ABSENT: Floats = np.empty(0, np.float32)

Matrix = Any  # its number in the native model, or a list with one for each expert


class Value(NamedTuple):
    """A native value. A norm is only noted on it: the kernel that reads it applies that on the way."""

    number: int
    gain: Floats = ABSENT


class Recorder:
    def __init__(self, model: _native.Model) -> None:
        self._model = model
        self.gate_inputs: list[Value] = []  # for each layer

    def embed(self, table: Matrix, scale: float) -> Value:
        return Value(self._model.embed(table, scale))

    def norm(self, x: Value, gain: Floats) -> Value:
        return Value(x.number, gain)

    def score_for_eviction(self, x: Value, layer: int) -> None:
        self.gate_inputs.append(x)

    def linear(self, x: Value, linear: Linear[Matrix], residual: Value | None = None) -> Value:
        added = -1 if residual is None else residual.number
        return Value(self._model.linear(x.number, x.gain, linear.matrix, _or_absent(linear.bias), added, linear.scale))

    def attend(self, qkv: Value, attention: Attention[Matrix]) -> Value:
        return Value(record_attention(self._model, qkv.number, attention))

    def mlp(self, x: Value, mlp: Mlp[Matrix], residual: Value) -> Value:
        return self.linear(self.linear(x, mlp.gate_up), mlp.down, residual)  # gate_up was packed to apply SwiGLU

    def experts(self, x: Value, experts: Experts[Matrix], residual: Value) -> Value:
        matrices = experts.router, experts.gate_up, experts.down
        routing = experts.spec.top_k, experts.spec.renormalize
        return Value(self._model.experts(x.number, x.gain, *matrices, *routing, residual.number, experts.scale))

    def select(self, x: Value) -> Value:
        return Value(self._model.select(x.number))

    def head(self, x: Value, matrix: Matrix, scale: float) -> Value:
        self._model.head(x.number, x.gain, matrix, scale)
        return Value(-1)  # the logits never leave the native step


def _or_absent(vector: Floats | None) -> Floats:
    return ABSENT if vector is None else vector
