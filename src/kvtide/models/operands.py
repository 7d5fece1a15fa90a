"""What the decoder's operations are given beside activations. M is a backend's matrix."""

import math
from typing import Generic, Literal, NamedTuple, TypeVar

from kvtide.contract.step import Floats
from kvtide.models.layers import AttentionSpec, ExpertsSpec, MlpSpec

M = TypeVar("M")
Squash = Literal["identity", "sigmoid", "silu", "gelu"]  # gelu is always its tanh form

# What a matrix is for, which decides how a backend packs it. The first matrix of an MLP or of experts goes by its
# activation: it has gate and up rows, unless that is relu2. An output projects back to the stream. An exact one, such
# as a router, is never quantized.
Role = Literal["embedding", "head", "linear", "output", "exact", "swiglu", "geglu", "clamped_swiglu", "relu2"]


class Linear(NamedTuple, Generic[M]):
    """scale * (matrix @ x + bias)."""

    matrix: M
    bias: Floats | None = None
    scale: float = 1.0


class Attention(NamedTuple, Generic[M]):
    """`spec` says what is done between the projections."""

    group: int
    layer: int  # in the group: whose pages it writes and reads, or only reads if the spec has `keys_from`
    spec: AttentionSpec
    qkv: Linear[M]  # the rows of the queries, then of the keys and the values if it has its own
    output: Linear[M]
    query_gain: Floats | None = None  # [head_dim]
    key_gain: Floats | None = None
    sinks: Floats | None = None  # [heads]: one more score in each softmax, as it is, for a row whose value is 0


class Convolution(NamedTuple):
    """Causal, and of each channel by itself. Its state is [1, taps - 1, channels]: the last inputs, oldest first."""

    array: int  # of the state
    weights: Floats  # [taps, channels]; the last tap is the token's own
    bias: Floats | None
    squash: Literal["identity", "silu"]


class Scan(NamedTuple):
    """Mamba-2's recurrence, or the gated delta rule. Its state is [heads, key_dim, value_dim].

    A token's input is queries and keys, each [key heads, key_dim], then values, [heads, value_dim]. Head h reads key
    head h // (heads / key heads). Its rates are `a`, [heads], and for the delta rule then `b`. For each head:

        step = clip(softplus(a + step_bias), *step_limits)
        S = S * exp(step * decay)
        Mamba-2:     u = step * v
        delta rule:  k = k / sqrt(k . k + 1e-6), and q likewise, over sqrt(key_dim);  u = sigmoid(b) * (v - k @ S)
        S = S + outer(k, u)
        y = q @ S + skip * v
    """

    array: int  # of the state
    is_delta: bool
    num_key_heads: int
    key_dim: int
    num_heads: int
    value_dim: int
    decay: Floats  # [heads], negative
    step_bias: Floats  # [heads]
    skip: Floats | None = None  # [heads]
    step_limits: tuple[float, float] = (0.0, math.inf)


class Mlp(NamedTuple, Generic[M]):
    """down(activation(up(x))), as the spec defines it."""

    spec: MlpSpec
    gate_up: Linear[M]  # the gate's rows, if it has one, then up's
    down: Linear[M]


class Experts(NamedTuple, Generic[M]):
    """scale * the sum, over the chosen experts, of share * gain * mlp(x). The spec says how shares come about."""

    spec: ExpertsSpec
    router: Linear[M]
    gate_up: Linear[M]  # as in Mlp, for each expert: its bias is [experts, rows]
    down: Linear[M]  # likewise; it has the scale
    choice_bias: Floats | None = None  # [experts]
    gains: Floats | None = None  # [experts]
