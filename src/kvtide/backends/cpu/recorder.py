"""Ops that record the decoder into a native model instead of computing it."""

from collections.abc import Sequence
from typing import NamedTuple

from kvtide.backends.cpu import _native
from kvtide.backends.cpu.attention import ATTENTION_FEATURES, record_attention
from kvtide.backends.cpu.packing import ABSENT, Matrix
from kvtide.contract.state import StateLayout
from kvtide.contract.step import Floats
from kvtide.models.layers import ExpertsSpec, MlpSpec
from kvtide.models.operands import Attention, Convolution, Experts, Linear, Mlp, Scan, Squash

FEATURES = ATTENTION_FEATURES | frozenset(
    {"mlp", "mlp_bias", "activation", "clamp", "delta_net", "mamba2", "short_convolution"}
    | {"experts", "shared_mlp", "expert_bias", "sigmoid_scores", "expert_groups"}
    | {"embedding_scale", "residual_scale", "logit_scale", "logit_cap"}
)
# As in kernels.h.
_SQUASHES = {"identity": 0, "sigmoid": 1, "silu": 2, "gelu": 3}
_ACTIVATIONS = {"swiglu": 1, "geglu": 2, "clamped_swiglu": 3, "relu2": 4}


class Value(NamedTuple):
    """A native value. A plain norm is only noted on it: a product that reads it applies that on the way."""

    number: int
    gain: Floats = ABSENT


class Recorder:
    def __init__(self, model: _native.Model, norm_eps: float, state: StateLayout) -> None:
        self._model, self._norm_eps, self._state = model, norm_eps, state
        self.gate_inputs: list[Value] = []  # for each layer of the first group

    def embed(self, table: Matrix, scale: float) -> Value:
        return Value(self._model.embed(table, scale))

    def norm(self, x: Value, gain: Floats, width: int | None = None, eps: float | None = None) -> Value:
        options = width or len(gain), self._norm_eps if eps is None else eps
        if options == (len(gain), self._norm_eps):
            return Value(self._computed(x), gain)
        return Value(self._model.norm(self._computed(x), gain, *options))

    def score_for_eviction(self, x: Value, layer: int) -> None:
        self.gate_inputs.append(x)

    def linear(self, x: Value, linear: Linear[Matrix], residual: Value | None = None) -> Value:
        added = self._residual(residual)
        return Value(self._model.linear(*x, linear.matrix, _or_absent(linear.bias), added, linear.scale))

    def linear_by_head(self, x: Value, matrices: Matrix) -> Value:
        return Value(self._model.linear_by_head(self._computed(x), matrices))

    def columns(self, x: Value, start: int, stop: int) -> Value:
        return Value(self._model.columns(self._computed(x), start, stop))

    def join(self, parts: Sequence[Value]) -> Value:
        return Value(self._model.join([self._computed(part) for part in parts]))

    def add(self, x: Value, y: Value, scale: float = 1.0) -> Value:
        return Value(self._model.add(self._computed(x), self._computed(y), scale))

    def add_normalized(self, x: Value, y: Value, gain: Floats, scale: float = 1.0) -> Value:
        return self.add(x, self.norm(y, gain), scale)

    def gate(self, x: Value, by: Value, squash: Squash) -> Value:
        return Value(self._model.gate(self._computed(x), self._computed(by), _SQUASHES[squash]))

    def attend(self, qkv: Value, attention: Attention[Matrix]) -> Value:
        return Value(record_attention(self._model, self._computed(qkv), attention))

    def convolve(self, x: Value, convolution: Convolution) -> Value:
        array, weights, bias, squash = convolution
        places = self._state.places[array]
        return Value(self._model.convolve(self._computed(x), places, weights, _or_absent(bias), _SQUASHES[squash]))

    def scan(self, qkv: Value, rates: Value, scan: Scan) -> Value:
        inputs = self._computed(qkv), self._computed(rates), self._state.places[scan.array]
        sizes = scan.num_key_heads, scan.key_dim, scan.num_heads, scan.value_dim
        vectors = scan.decay, scan.step_bias, _or_absent(scan.skip)
        return Value(self._model.scan(*inputs, scan.is_delta, sizes, *vectors, scan.step_limits))

    def mlp(self, x: Value, mlp: Mlp[Matrix], residual: Value | None) -> Value:
        matrix, bias, scale = mlp.gate_up
        inner = self._model.linear(*x, matrix, _or_absent(bias), -1, scale, _activation(mlp.spec))
        return self.linear(Value(inner), mlp.down, residual)

    def experts(self, x: Value, routed_by: Value, experts: Experts[Matrix], residual: Value | None) -> Value:
        spec, router = experts.spec, experts.router._replace(matrix=[experts.router.matrix])
        number = self._model.experts(
            x,
            routed_by,
            _projection(router),
            _projection(experts.gate_up),
            _projection(experts.down),
            _activation(spec),
            (spec.top_k, spec.renormalize, spec.sigmoid_scores, *(spec.expert_groups or (1, 1))),
            _or_absent(experts.choice_bias),
            _or_absent(experts.gains),
            self._residual(residual),
        )
        return Value(number)

    def select(self, x: Value) -> Value:
        return Value(self._model.select(x.number), x.gain)

    def head(self, x: Value, matrix: Matrix, scale: float, cap: float | None) -> Value:
        self._model.head(*x, matrix, scale, cap)
        return Value(-1)  # the logits never leave the native step

    def _computed(self, x: Value) -> int:
        return self._model.norm(*x, len(x.gain), self._norm_eps) if len(x.gain) else x.number

    def _residual(self, x: Value | None) -> int:
        return -1 if x is None else self._computed(x)


def _activation(spec: MlpSpec | ExpertsSpec) -> tuple[int, float, float]:
    return _ACTIVATIONS[spec.activation], *(spec.clamp or (0.0, 0.0))


def _projection(linear: Linear[Matrix]) -> tuple[Sequence[int], Floats, float]:
    return linear.matrix, _or_absent(linear.bias), linear.scale


def _or_absent(vector: Floats | None) -> Floats:
    return ABSENT if vector is None else vector
