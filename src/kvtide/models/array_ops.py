"""The decoder's operations in plain array arithmetic: their definition.

The reference backend, the channel statistics, calibration and DMS training all run these. Each overrides a
primitive only to give it a cache, watch it, differentiate it or run it in torch. The primitives follow `select`.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kvtide.contract.step import Floats
from kvtide.models.groups import AttentionGroup
from kvtide.models.layers import MlpSpec
from kvtide.models.operands import Attention, Convolution, Experts, Linear, Mlp, Scan, Squash
from kvtide.models.rope import rope_frequencies
from kvtide.models.spec import ModelSpec

Curve = Literal["sigmoid", "silu", "gelu", "tanh"]
Array = Any  # NumPy's or torch's
Routed = list[tuple[int, Array, Array]]  # an expert, a mask of the tokens that chose it, and its results for them
Advance = Callable[[Array, int], tuple[Array, Array]]  # from a state and a token's index to the next state and a result

FEATURES = frozenset(
    {"attention", "window", "no_rope", "qk_norm", "qkv_bias", "output_bias", "score_scale", "position_scaling"}
    | {"mlp", "mlp_bias", "experts", "shared_mlp", "embedding_scale", "residual_scale", "logit_scale", "logit_cap"}
    | {"value_norm", "sinks", "keys_from", "latent", "delta_net", "mamba2", "short_convolution"}
    | {"activation", "clamp", "expert_bias", "sigmoid_scores", "expert_groups"}
)
_ROWS_AT_ONCE = 2048  # of a matrix, widened: a wide copy of all weights might not fit in memory


class ArrayOps:
    xp: Any = np  # or torch: the primitives that name it work in both

    def __init__(self, spec: ModelSpec, tokens: Array, positions: NDArray[Any], dtype: DTypeLike = np.float32) -> None:
        self.spec, self._tokens, self._positions, self._dtype = spec, tokens, positions, dtype
        self.turns: list[tuple[Array, Array]] = list(map(self._turns_of, spec.groups))  # for `rotate`
        self._shared: dict[tuple[int, int], tuple[Array, Array]] = {}

    def _turns_of(self, group: AttentionGroup) -> tuple[Array, Array]:
        frequencies, factor = rope_frequencies(group)
        # The model was trained on float32 products. Beyond its length, their rounding would come to blur distances.
        positions = self._positions[:, None, None]
        exact = positions * frequencies.astype(np.float64)  # [tokens, 1, head_dim / 2]
        angles = np.where(positions < self.spec.max_positions, positions.astype(self._dtype) * frequencies, exact)
        factors = np.where(frequencies, factor, 1).astype(self._dtype)
        cos, sin = (turn(angles).astype(self._dtype) * factors for turn in (np.cos, np.sin))
        return np.concatenate([cos, cos], axis=-1), np.concatenate([-sin, sin], axis=-1)

    def embed(self, table: Any, scale: float) -> Array:
        return table.floats(self._dtype, self._tokens) * scale

    def norm(self, x: Array, gain: Floats, width: int | None = None, eps: float | None = None) -> Array:
        if width is None:
            return self.normalize(x, gain, eps or self.spec.norm_eps)
        gains = gain.reshape(-1, width)
        return self.take(self.norm(self.take(x, (len(x), *gains.shape), ...), gains, None, eps), x.shape, ...)

    def score_for_eviction(self, x: Array, layer: int) -> None:
        pass

    def linear(self, x: Array, linear: Linear[Any], residual: Array | None = None) -> Array:
        y = self.multiply(x, linear)
        y = y if linear.scale == 1 else self.scale(y, linear.scale)
        return y if residual is None else self.sum(y, residual)

    def linear_by_head(self, x: Array, matrices: Any) -> Array:
        count, _, width = matrices.shape
        heads = (self.columns(x, head * width, (head + 1) * width) for head in range(count))
        return self.join([self.multiply(own, Linear(matrices[head])) for head, own in enumerate(heads)])

    def columns(self, x: Array, start: int, stop: int) -> Array:
        return self.take(x, x.shape, np.s_[..., start:stop])

    def add(self, x: Array, y: Array, scale: float = 1.0) -> Array:
        return self.sum(x, y) if scale == 1 else self.scale(self.sum(x, y), scale)

    def add_normalized(self, x: Array, y: Array, gain: Floats, scale: float = 1.0) -> Array:
        return self.add(x, self.norm(y, gain), scale)

    def gate(self, x: Array, by: Array, squash: Squash) -> Array:
        return self.product(x, by if squash == "identity" else self.squash(by, squash))

    def attend(self, qkv: Array, attention: Attention[Any]) -> Array:
        spec, place, turns = attention.spec, (attention.group, attention.layer), self.turns[attention.group]
        size, has_keys = spec.num_heads * spec.query_dim, spec.keys_from is None
        queries = self.take(self.columns(qkv, 0, size), (len(qkv), spec.num_heads, spec.query_dim), ...)
        if attention.query_gain is not None:
            queries = self.norm(queries, attention.query_gain)
        if has_keys:
            shape = (len(qkv), qkv.shape[1] // spec.head_dim, spec.head_dim)
            ends = (shape[1] - count * spec.num_kv_heads for count in (2, 1, 0))
            keys, values = (self.take(qkv, shape, np.s_[:, start:end]) for start, end in pairwise(ends))
            if attention.key_gain is not None:
                keys = self.norm(keys, attention.key_gain)
            if spec.value_norm:
                values = self.norm(values, np.ones(spec.head_dim, np.float32))
            if "keys_from" in self.spec.features:
                self._shared[place] = keys, values
        else:
            keys, values = self._shared[place]
        self.before_rope(queries, keys, values, attention)
        keys = self.rotate(keys, *turns) if spec.rope else keys
        if spec.rope and spec.latent:
            turning, rest = (self.columns(queries, at, at + spec.head_dim) for at in (0, spec.head_dim))
            queries = self.join([self.rotate(turning, *turns), rest])
        elif spec.rope:
            queries = self.rotate(queries, *turns)
        if spec.score_scale is not None:
            queries = self.scale(queries, spec.score_scale * math.sqrt(spec.query_dim))  # `mix` divides by that root
        if spec.position_scaling:
            beta, period = spec.position_scaling
            factors = 1 + beta * np.log1p(self._positions // period)
            queries = self.scale(queries, factors.astype(self._dtype)[:, None, None])
        return self.mix(queries, keys, values, attention)

    def mlp(self, x: Array, mlp: Mlp[Any], residual: Array | None) -> Array:
        return self.linear(self.activate(self.linear(x, mlp.gate_up), mlp.spec), mlp.down, residual)

    def experts(self, x: Array, routed_by: Array, experts: Experts[Any], residual: Array | None) -> Array:
        def own(linear: Linear[Any], expert: int, gain: float = 1.0) -> Linear[Any]:
            bias = None if linear.bias is None else linear.bias[expert]
            return Linear(linear.matrix[expert], bias, linear.scale * gain)

        spec, routed = experts.spec, []
        each = MlpSpec(spec.size, (), activation=spec.activation, clamp=spec.clamp)
        shares = self.route(self.linear(routed_by, experts.router), experts)
        for expert in range(spec.count):
            if (tokens := shares[:, expert] != 0).any():
                gain = 1.0 if experts.gains is None else float(experts.gains[expert])
                mlp = Mlp(each, own(experts.gate_up, expert), own(experts.down, expert, gain))
                routed.append((expert, tokens, self.mlp(self.take(x, x.shape, tokens), mlp, None)))
        return self.combine(
            self.constant(np.zeros(x.shape, self._dtype)) if residual is None else residual, shares, routed
        )

    def head(self, x: Array, matrix: Any, scale: float, cap: float | None) -> Array:
        logits = self.linear(x, Linear(matrix, scale=scale / (cap or 1)))
        return self.scale(self.squash(logits, "tanh"), cap) if cap else logits

    def select(self, x: Array) -> Array:
        return x

    def before_rope(self, queries: Array, keys: Array, values: Array, attention: Attention[Any]) -> None:
        """A layer without keys of its own gets those that it shares, here and in `mix`."""

    def mix(self, queries: Array, keys: Array, values: Array, attention: Attention[Any]) -> Array:
        """Of one sequence, from [rows, heads, width] to [tokens, heads * query_dim]. Queries are the last rows."""
        spec, mixed = attention.spec, []
        if spec.latent:
            keys = values = np.concatenate([keys, values], axis=-1)
        for head, own in enumerate(np.arange(spec.num_heads) * spec.num_kv_heads // spec.num_heads):
            sink = None if attention.sinks is None else attention.sinks[head]
            mixed.append(attention_weights(queries[:, head], keys[:, own], spec.window, sink) @ values[:, own])
        return np.hstack(mixed)

    def convolve(self, x: Array, convolution: Convolution) -> Array:
        weights = self.constant(convolution.weights)

        def advance(state: Array, token: int) -> tuple[Array, Array]:
            inputs = self.xp.concatenate([state[0], x[token : token + 1]])
            return inputs[None, 1:], (inputs * weights).sum(0)

        y = self.recur(convolution.array, len(x), advance)
        y = y if convolution.bias is None else y + self.constant(convolution.bias)
        return y if convolution.squash == "identity" else squashed(self.xp, y, convolution.squash)

    def scan(self, qkv: Array, rates: Array, scan: Scan) -> Array:
        xp, count, size = self.xp, len(qkv), scan.num_key_heads * scan.key_dim
        owners = [head * scan.num_key_heads // scan.num_heads for head in range(scan.num_heads)]
        queries, keys = (qkv[:, at : at + size].reshape(count, -1, 1, scan.key_dim)[:, owners] for at in (0, size))
        values = qkv[:, 2 * size :].reshape(count, scan.num_heads, 1, scan.value_dim)
        steps = xp.clip(softplus(xp, rates[:, : scan.num_heads] + self.constant(scan.step_bias)), *scan.step_limits)
        kept = xp.exp(steps * self.constant(scan.decay))[..., None, None]
        if scan.is_delta:
            queries, keys = (x / xp.sqrt((x * x).sum(-1)[..., None] + 1e-6) for x in (queries, keys))
            queries, steps = queries / math.sqrt(scan.key_dim), squashed(xp, rates[:, scan.num_heads :], "sigmoid")

        def advance(state: Array, token: int) -> tuple[Array, Array]:
            state = state * kept[token]
            news = values[token] - keys[token] @ state if scan.is_delta else values[token]
            state = state + keys[token].swapaxes(1, 2) * (steps[token, :, None, None] * news)
            return state, queries[token] @ state

        y = self.recur(scan.array, count, advance)
        return (y if scan.skip is None else y + self.constant(scan.skip)[:, None, None] * values).reshape(count, -1)

    def recur(self, array: int, num_tokens: int, advance: Advance) -> Array:
        """Each token's result, for one sequence from its start."""
        state, results = self.constant(np.zeros(self.spec.cache.state_arrays[array], self._dtype)), []
        for token in range(num_tokens):
            state, result = advance(state, token)
            results.append(result)
        return self.xp.stack(results)

    def constant(self, array: NDArray[Any]) -> Array:
        return array

    def normalize(self, x: Array, gain: Floats, eps: float) -> Array:
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * gain

    def multiply(self, x: Array, linear: Linear[Any]) -> Array:
        count = linear.matrix.shape[0]
        step = count if linear.matrix.scheme == x.dtype.name else _ROWS_AT_ONCE
        runs = (slice(at, at + step) for at in range(0, count, step))
        y = np.concatenate([x @ linear.matrix.floats(self._dtype, rows).T for rows in runs], axis=1)
        return y if linear.bias is None else y + linear.bias

    def sum(self, x: Array, y: Array) -> Array:
        return x + y

    def product(self, x: Array, y: Array) -> Array:
        """`y` may have one column."""
        return x * y

    def scale(self, x: Array, factor: Array) -> Array:
        return x * factor

    def join(self, parts: Sequence[Array]) -> Array:
        return self.xp.concatenate(list(parts), axis=-1)

    def squash(self, x: Array, kind: Curve) -> Array:
        return squashed(self.xp, x, kind)

    def activate(self, both: Array, spec: MlpSpec) -> Array:
        xp = self.xp
        if spec.activation == "relu2":
            return xp.clip(both, 0, None) ** 2
        gate, up = both[:, : spec.size], both[:, spec.size :]
        if spec.clamp:
            alpha, limit = spec.clamp
            gate = xp.clip(gate, None, limit)
            return gate * squashed(xp, alpha * gate, "sigmoid") * (xp.clip(up, -limit, limit) + 1)
        return squashed(xp, gate, "silu" if spec.activation == "swiglu" else "gelu") * up

    def route(self, logits: Array, experts: Experts[Any]) -> Array:
        """Each expert's share in each token, which is 0 unless it is chosen."""
        spec, is_chosen = experts.spec, choose_experts(logits, experts)
        if spec.sigmoid_scores:
            shares = squashed(np, logits, "sigmoid") * is_chosen
            return shares / (shares.sum(axis=1, keepdims=True) + 1e-20) if spec.renormalize else shares
        return softmax(np.where(is_chosen, logits, -np.inf)) if spec.renormalize else softmax(logits) * is_chosen

    def combine(self, residual: Array, shares: Array, routed: Routed) -> Array:
        total = residual + 0  # a copy
        for expert, tokens, y in routed:
            total[tokens] += shares[:, expert, None][tokens] * y
        return total

    def take(self, x: Array, shape: tuple[int, ...], index: Any) -> Array:
        """No element twice. The result is a new object."""
        return x.reshape(shape)[index]

    def rotate(self, heads: Array, cos: Array, sin: Array) -> Array:
        return heads * cos + self.xp.roll(heads, heads.shape[-1] // 2, -1) * sin


def squashed(xp: Any, x: Array, kind: Curve) -> Array:
    if kind == "tanh":
        return xp.tanh(x)
    if kind == "gelu":
        return x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
    # The clip keeps the denominator and its gradient finite, where the result is as good as 0.
    return (x if kind == "silu" else 1) / (1 + xp.exp(xp.clip(-x, None, 80)))


def softplus(xp: Any, x: Array) -> Array:
    return xp.logaddexp(x, xp.zeros_like(x))


def choose_experts(logits: Floats, experts: Experts[Any]) -> NDArray[np.bool_]:
    """[tokens, experts]."""

    def best(scores: Array, count: int) -> Array:
        return np.argsort(-scores, kind="stable").argsort() < count

    spec, scores = experts.spec, logits  # their softmax is in the same order
    if spec.sigmoid_scores or spec.expert_groups or experts.choice_bias is not None:
        scores = squashed(np, logits, "sigmoid") if spec.sigmoid_scores else softmax(logits)
        scores = scores if experts.choice_bias is None else scores + experts.choice_bias
    if spec.expert_groups:
        count, kept = spec.expert_groups
        runs = scores.reshape(len(scores), count, spec.count // count)
        is_open = best(np.sort(runs)[..., -2:].sum(axis=-1), kept)
        scores = np.where(is_open[..., None], runs, -np.inf).reshape(scores.shape)
    return np.asarray(best(scores, spec.top_k))


def attention_weights(
    queries: Array, keys: Array, window: int | None, sinks: Array | None = None, hidden: Array | bool = False
) -> Array:
    """Of queries [..., tokens, width], which are the last of the rows, to keys [rows, width].

    Sinks are [...]. `hidden` is [tokens, rows]: further rows that a token does not see.
    """
    num_rows, width = keys.shape
    age = np.arange(num_rows - queries.shape[-2], num_rows)[:, None] - np.arange(num_rows)  # [tokens, rows]
    scores = np.where(hidden | (age < 0) | (age >= (window or num_rows)), -np.inf, queries @ keys.T / math.sqrt(width))
    if sinks is None:
        return softmax(scores)
    column = np.broadcast_to(np.asarray(sinks)[..., None, None], (*scores.shape[:-1], 1))
    return softmax(np.concatenate([scores, column], axis=-1))[..., :-1]


def softmax(scores: Array) -> Array:
    weights = scores - scores.max(axis=-1, keepdims=True)
    weights[weights < -40] = -np.inf  # denormal numbers would slow every product with them many times over
    np.exp(weights, out=weights)
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights
