"""How much each cached number matters to the text that follows: the decoder, run forwards and backwards in NumPy."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from kvtide.contract.step import Floats
from kvtide.lab.calibrate.scans import scan_gradients
from kvtide.models.array_ops import Advance, Array, ArrayOps, Curve, Routed, attention_weights, softmax, squashed
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.decoder import decode
from kvtide.models.layers import MlpSpec
from kvtide.models.operands import Attention, Convolution, Experts, Linear, Scan
from kvtide.models.spec import ModelSpec
from kvtide.models.weights import Weights

Backward = Callable[[Array], Sequence[Array]]  # from the gradient of a result to those of its sources


def cache_gradients(
    weights: Weights[Weight], cached: list[Floats], state: list[Floats], following: list[int], rng: np.random.Generator
) -> list[Floats]:
    """A random vector in the shape of `cached`, [layers, KV heads, 2, rows, head_dim] for each group, whose covariance
    is the Fisher information of the predictions after each following token.

    A small error `e` in the cache so costs those predictions a KL divergence of E[(gradients · e)²] / 2 in all. The
    recurrent `state` after the cached rows has no error, since it is stored exactly.
    """
    tape = _Tape(weights.spec, cached, state, following)
    logits = decode(tape, weights)
    return tape.run_backwards(logits, _draw_logit_gradients(logits, rng))


def _draw_logit_gradients(logits: Floats, rng: np.random.Generator) -> Floats:
    """Their covariance is diag(p) - p pᵀ, as that of a drawn token's gradient is, but no rare token makes them huge."""
    chances = softmax(logits)
    noise: Floats = np.sqrt(chances)
    noise *= 2 * rng.integers(2, size=chances.shape, dtype=np.int8) - 1
    noise -= chances * noise.sum(axis=1, keepdims=True)
    return noise


class _Tape(ArrayOps):
    """Each primitive notes how to pass a gradient back to its sources."""

    def __init__(self, spec: ModelSpec, cached: list[Floats], state: list[Floats], tokens: list[int]) -> None:
        super().__init__(spec, tokens, cached[0].shape[3] + np.arange(len(tokens)))
        self._cached, self._state, self._of_cached = cached, state, [np.zeros_like(rows) for rows in cached]
        # By the id of a result that depends on the cache. It is kept alive, so that no other array gets its id.
        self._steps: dict[int, tuple[Array, tuple[Array, ...], Backward]] = {}

    def run_backwards(self, logits: Floats, gradient: Floats) -> list[Floats]:
        found = {id(logits): gradient}
        while self._steps:
            name, (_, sources, backward) = self._steps.popitem()
            if name in found:
                for source, part in zip(sources, backward(found.pop(name)), strict=True):
                    if id(source) in self._steps:
                        found[id(source)] = found.get(id(source), 0) + part
        return self._of_cached

    def normalize(self, x: Array, gain: Floats, eps: float) -> Array:
        scale = 1 / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)

        def backward(g: Array) -> list[Array]:
            return [scale * (g * gain - x * scale**2 * np.mean(g * gain * x, axis=-1, keepdims=True))]

        return self._note(super().normalize(x, gain, eps), backward, x)

    def multiply(self, x: Array, linear: Linear[Weight]) -> Array:
        return self._note(super().multiply(x, linear), lambda g: [g @ linear.matrix.floats(np.float32)], x)

    def linear_by_head(self, x: Array, matrices: Weight) -> Array:
        """As one step: each head's own would pass back a gradient as wide as all heads."""

        def apply(rows: Array, wide: Array) -> Array:
            return (
                (rows.reshape(len(rows), *wide.shape[:2]).swapaxes(0, 1) @ wide).swapaxes(0, 1).reshape(len(rows), -1)
            )

        y = apply(x, matrices.floats(np.float32).swapaxes(1, 2))
        return self._note(y, lambda g: [apply(g, matrices.floats(np.float32))], x)

    def sum(self, x: Array, y: Array) -> Array:
        return self._note(x + y, lambda g: [g, g], x, y)

    def product(self, x: Array, y: Array) -> Array:
        return self._note(x * y, lambda g: [g * y, (g * x).reshape(*y.shape, -1).sum(axis=-1)], x, y)

    def scale(self, x: Array, factor: Array) -> Array:
        return self._note(x * factor, lambda g: [g * factor], x)

    def join(self, parts: Sequence[Array]) -> Array:
        ends = np.cumsum([part.shape[-1] for part in parts[:-1]], dtype=int)
        return self._note(super().join(parts), lambda g: np.split(g, ends, axis=-1), *parts)

    def squash(self, x: Array, kind: Curve) -> Array:
        return self._note(super().squash(x, kind), lambda g: [g * _slope(x, kind)], x)

    def activate(self, both: Array, spec: MlpSpec) -> Array:
        def backward(g: Array) -> list[Array]:
            if spec.activation == "relu2":
                return [2 * g * both.clip(0)]
            gate, up = np.split(both, 2, axis=1)
            kind: Curve = "gelu" if spec.activation == "geglu" else "silu"
            alpha, limit = spec.clamp or (1, math.inf)
            x, factor = alpha * gate.clip(None, limit), up.clip(-limit, limit) + bool(spec.clamp)
            of_gate, of_up = g * factor * _slope(x, kind), g * squashed(np, x, kind) / alpha
            return [np.hstack([of_gate * (gate < limit), of_up * (np.abs(up) < limit)])]

        return self._note(super().activate(both, spec), backward, both)

    def route(self, logits: Array, experts: Experts[Weight]) -> Array:
        """A small error changes the shares, but not who is chosen."""
        spec, shares = experts.spec, super().route(logits, experts)

        def backward(g: Array) -> list[Array]:
            mean = np.sum(g * shares, axis=1, keepdims=True)
            if spec.sigmoid_scores:
                return [(g - mean * spec.renormalize) * shares * squashed(np, -logits, "sigmoid")]
            return [g * shares - mean * (shares if spec.renormalize else softmax(logits))]

        return self._note(shares, backward, logits)

    def combine(self, residual: Array, shares: Array, routed: Routed) -> Array:
        def backward(g: Array) -> list[Array]:
            of_shares = np.zeros_like(shares)
            for expert, tokens, y in routed:
                of_shares[tokens, expert] = np.sum(g[tokens] * y, axis=1)
            return [g, of_shares, *(g[tokens] * shares[tokens, expert, None] for expert, tokens, _ in routed)]

        total = super().combine(residual, shares, routed)
        return self._note(total, backward, residual, shares, *(y for _, _, y in routed))

    def take(self, x: Array, shape: tuple[int, ...], index: Any) -> Array:
        def backward(g: Array) -> list[Array]:
            whole = np.zeros(shape, np.float32)
            whole[index] = g
            return [whole.reshape(x.shape)]

        return self._note(super().take(x, shape, index), backward, x)

    def rotate(self, heads: Array, cos: Array, sin: Array) -> Array:
        half = heads.shape[-1] // 2
        return self._note(super().rotate(heads, cos, sin), lambda g: [g * cos + np.roll(g * sin, half, -1)], heads)

    def mix(self, queries: Array, keys: Array, values: Array, attention: Attention[Weight]) -> Array:
        spec, cached = attention.spec, self._cached[attention.group][attention.layer]

        def all_rows() -> Array:
            """[KV heads, 2, rows, head_dim]. Like the weights it is made again, because all would take gigabytes."""
            return np.concatenate([cached, np.transpose([keys, values], (2, 0, 1, 3))], axis=2)

        all_keys, all_values = all_rows().transpose(1, 2, 0, 3)
        mixed = super().mix(queries, all_keys, all_values, attention)

        def backward(g: Array) -> list[Array]:
            rows = all_rows()
            if spec.latent:  # the whole row is the key, and the value too
                rows = np.stack([np.concatenate([rows[:, 0], rows[:, 1]], axis=-1)] * 2, axis=1)
            of_queries, of_rows = np.empty_like(queries), np.zeros_like(rows)
            for head, of_mixed in enumerate(g.reshape(queries.shape).swapaxes(0, 1)):
                own = head * spec.num_kv_heads // spec.num_heads
                sink = None if attention.sinks is None else attention.sinks[head]
                weights = attention_weights(queries[:, head], rows[own, 0], spec.window, sink)
                of_scores = of_mixed @ rows[own, 1].T
                of_scores -= np.sum(of_mixed * mixed.reshape(queries.shape)[:, head], axis=1, keepdims=True)
                of_scores *= weights / math.sqrt(spec.query_dim)
                of_queries[:, head] = of_scores @ rows[own, 0]
                of_rows[own] += of_scores.T @ queries[:, head], weights.T @ of_mixed
            if spec.latent:
                of_rows = np.stack(np.split(of_rows.sum(axis=1), 2, axis=-1), axis=1)
            of_cached, of_new = np.split(of_rows, [cached.shape[2]], axis=2)
            self._of_cached[attention.group][attention.layer] += of_cached
            return [of_queries, *of_new.transpose(1, 2, 0, 3)]

        self._steps[id(mixed)] = mixed, (queries, keys, values), backward
        return mixed

    def convolve(self, x: Array, convolution: Convolution) -> Array:
        def backward(g: Array) -> list[Array]:
            padded = np.pad(g, [(0, len(convolution.weights)), (0, 0)])
            return [sum(tap * padded[age : age + len(g)] for age, tap in enumerate(convolution.weights[::-1]))]

        y = self._note(super().convolve(x, convolution._replace(squash="identity")), backward, x)
        return y if convolution.squash == "identity" else self.squash(y, convolution.squash)

    def scan(self, qkv: Array, rates: Array, scan: Scan) -> Array:
        backward = partial(scan_gradients, qkv, rates, scan, self._state[scan.array])
        return self._note(super().scan(qkv, rates, scan), backward, qkv, rates)

    def recur(self, array: int, num_tokens: int, advance: Advance) -> Array:
        state, results = self._state[array], []
        for token in range(num_tokens):
            state, result = advance(state, token)
            results.append(result)
        return np.stack(results)

    def _note(self, result: Array, backward: Backward, *sources: Array) -> Array:
        if any(id(source) in self._steps for source in sources):
            self._steps[id(result)] = result, sources, backward
        return result


def _slope(x: Array, kind: Curve) -> Array:
    if kind == "tanh":
        return 1 - np.square(np.tanh(x))
    # silu and gelu are each x * sigmoid(inner).
    inner, inner_slope = x, 1
    if kind == "gelu":
        inner, inner_slope = (
            math.sqrt(8 / math.pi) * each for each in (x + 0.044715 * x * x * x, 1 + 0.134145 * x * x)
        )
    share = squashed(np, inner, "sigmoid")
    return share * (1 - share) if kind == "sigmoid" else share * (1 + x * (1 - share) * inner_slope)
