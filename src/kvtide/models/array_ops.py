"""The decoder's operations in plain array arithmetic: their definition.

The reference backend, the channel statistics, calibration and DMS training all run these. Each overrides a
primitive only to give it a cache, watch it, differentiate it or run it in torch.
"""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kvtide.contract.step import Floats
from kvtide.models.layers import ExpertsSpec
from kvtide.models.rope import rope_frequencies
from kvtide.models.spec import ModelSpec
from kvtide.models.weights import Attention, Experts, Linear, Mlp

Array = Any  # NumPy's or torch's
Routed = list[tuple[int, Array, Array]]  # an expert, a mask of the tokens that chose it, and its results for them

FEATURES = frozenset(
    {"attention", "window", "no_rope", "qk_norm", "qkv_bias", "output_bias", "score_scale", "position_scaling"}
    | {"mlp", "mlp_bias", "experts", "shared_mlp", "embedding_scale", "residual_scale", "logit_scale"}
)
_ROWS_AT_ONCE = 2048  # of a matrix, widened: a wide copy of all weights might not fit in memory


class ArrayOps:
    def __init__(self, spec: ModelSpec, tokens: Array, positions: NDArray[Any], dtype: DTypeLike = np.float32) -> None:
        self.spec, self._tokens, self._positions, self._dtype = spec, tokens, positions, dtype
        frequencies, factor = rope_frequencies(spec)
        # The model was trained on float32 products. Beyond its length, their rounding would come to blur distances.
        positions = positions[:, None, None]
        exact = positions * frequencies.astype(np.float64)  # [tokens, 1, head_dim / 2]
        angles = np.where(positions < spec.max_positions, positions.astype(dtype) * frequencies, exact)
        cos, sin = (turn(angles).astype(dtype) * factor for turn in (np.cos, np.sin))
        self.cos: Array = np.concatenate([cos, cos], axis=-1)
        self.sin: Array = np.concatenate([-sin, sin], axis=-1)

    def embed(self, table: Any, scale: float) -> Array:
        return table.floats(self._dtype, self._tokens) * scale

    def norm(self, x: Array, gain: Floats) -> Array:
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.spec.norm_eps) * gain

    def score_for_eviction(self, x: Array, layer: int) -> None:
        pass

    def linear(self, x: Array, linear: Linear[Any], residual: Array | None = None) -> Array:
        y = self.multiply(x, linear)
        y = y if linear.scale == 1 else self.scale(y, linear.scale)
        return y if residual is None else self.add(y, residual)

    def attend(self, qkv: Array, attention: Attention[Any]) -> Array:
        spec = attention.spec
        ends = (0, spec.num_heads, spec.num_heads + spec.num_kv_heads, spec.num_heads + 2 * spec.num_kv_heads)
        shape = (len(qkv), ends[-1], spec.head_dim)
        queries, keys, values = (self.take(qkv, shape, np.s_[:, start:end]) for start, end in pairwise(ends))
        if attention.query_gain is not None and attention.key_gain is not None:
            queries, keys = self.norm(queries, attention.query_gain), self.norm(keys, attention.key_gain)
        self.before_rope(queries, keys, values, attention)
        if spec.rope:
            queries, keys = self.rotate(queries), self.rotate(keys)
        if spec.score_scale is not None:
            queries = self.scale(queries, spec.score_scale * math.sqrt(spec.head_dim))  # `mix` divides by that root
        if spec.position_scaling:
            beta, period = spec.position_scaling
            factors = 1 + beta * np.log1p(self._positions // period)
            queries = self.scale(queries, factors.astype(self._dtype)[:, None, None])
        return self.mix(queries, keys, values, attention)

    def mlp(self, x: Array, mlp: Mlp[Any], residual: Array | None) -> Array:
        return self.linear(self.swiglu(self.linear(x, mlp.gate_up)), mlp.down, residual)

    def experts(self, x: Array, experts: Experts[Any], residual: Array) -> Array:
        shares, routed = self.route(self.linear(x, Linear(experts.router)), experts.spec), []
        for expert in range(experts.spec.count):
            if (tokens := shares[:, expert] != 0).any():
                mlp = Mlp(Linear(experts.gate_up[expert]), Linear(experts.down[expert], scale=experts.scale))
                routed.append((expert, tokens, self.mlp(self.take(x, x.shape, tokens), mlp, None)))
        return self.combine(residual, shares, routed)

    def select(self, x: Array) -> Array:
        return x

    def head(self, x: Array, matrix: Any, scale: float) -> Array:
        return self.linear(x, Linear(matrix, scale=scale))

    def before_rope(self, queries: Array, keys: Array, values: Array, attention: Attention[Any]) -> None:
        pass

    def mix(self, queries: Array, keys: Array, values: Array, attention: Attention[Any]) -> Array:
        """Of one sequence, from [rows, heads, head_dim] to [tokens, heads * head_dim]. Queries are the last rows."""
        spec = attention.spec
        owners = enumerate(np.arange(spec.num_heads) * spec.num_kv_heads // spec.num_heads)
        return np.hstack([attention_weights(queries[:, q], keys[:, k], spec.window) @ values[:, k] for q, k in owners])

    def multiply(self, x: Array, linear: Linear[Any]) -> Array:
        count = linear.matrix.shape[0]
        step = count if linear.matrix.scheme == x.dtype.name else _ROWS_AT_ONCE
        runs = (slice(at, at + step) for at in range(0, count, step))
        y = np.concatenate([x @ linear.matrix.floats(self._dtype, rows).T for rows in runs], axis=1)
        return y if linear.bias is None else y + linear.bias

    def add(self, x: Array, y: Array) -> Array:
        return x + y

    def scale(self, x: Array, factor: Array) -> Array:
        return x * factor

    def route(self, logits: Array, spec: ExpertsSpec) -> Array:
        """Each expert's share in each token, which is 0 unless it is chosen."""
        is_chosen = np.argsort(-logits, kind="stable").argsort() < spec.top_k
        return softmax(np.where(is_chosen, logits, -np.inf)) if spec.renormalize else softmax(logits) * is_chosen

    def combine(self, residual: Array, shares: Array, routed: Routed) -> Array:
        total = residual + 0  # a copy
        for expert, tokens, y in routed:
            total[tokens] += shares[:, expert, None][tokens] * y
        return total

    def take(self, x: Array, shape: tuple[int, ...], index: Any) -> Array:
        """No element twice."""
        return x.reshape(shape)[index]

    def rotate(self, heads: Array) -> Array:
        return heads * self.cos + np.roll(heads, heads.shape[-1] // 2, -1) * self.sin

    def swiglu(self, both: Array) -> Array:
        x, up = np.split(both, 2, axis=1)
        with np.errstate(over="ignore"):  # an infinite denominator gives the right limit, 0
            return x / (1 + np.exp(-x)) * up


def attention_weights(queries: Array, keys: Array, window: int | None) -> Array:
    """Of queries [..., tokens, head_dim], which are the last of the rows, to keys [rows, head_dim]."""
    num_rows, head_dim = keys.shape
    age = np.arange(num_rows - queries.shape[-2], num_rows)[:, None] - np.arange(num_rows)  # [tokens, rows]
    scores = queries @ keys.T / math.sqrt(head_dim)
    return softmax(np.where((age < 0) | (age >= (window or num_rows)), -np.inf, scores))


def softmax(scores: Array) -> Array:
    weights = scores - scores.max(axis=-1, keepdims=True)
    weights[weights < -40] = -np.inf  # denormal numbers would slow every product with them many times over
    np.exp(weights, out=weights)
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights
