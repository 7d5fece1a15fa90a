"""How much each cached number matters to the text that follows: the decoder, run forwards and backwards in NumPy."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvtide.contract.step import Floats
from kvtide.models.array_ops import Array, ArrayOps, Routed, attention_weights, softmax
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.decoder import decode
from kvtide.models.layers import ExpertsSpec
from kvtide.models.spec import ModelSpec
from kvtide.models.weights import Attention, Linear, Weights

Backward = Callable[[Array], Sequence[Array]]  # from the gradient of a result to those of its sources


def cache_gradients(weights: Weights[Weight], cached: Floats, following: list[int], rng: np.random.Generator) -> Floats:
    """A random vector in the shape of `cached`, [layers, KV heads, 2, rows, head_dim], whose covariance is the Fisher
    information of the predictions after each following token.

    A small error `e` in the cache so costs those predictions a KL divergence of E[(gradients · e)²] / 2 in all.
    """
    tape = _Tape(weights.spec, cached, following)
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

    def __init__(self, spec: ModelSpec, cached: Floats, tokens: list[int]) -> None:
        super().__init__(spec, tokens, cached.shape[3] + np.arange(len(tokens)))
        self._cached, self._of_cached = cached, np.zeros_like(cached)
        self._steps: list[tuple[Array, tuple[Array, ...], Backward]] = []

    def run_backwards(self, logits: Floats, gradient: Floats) -> Floats:
        found = {id(logits): gradient}  # the steps keep their arrays alive, so no two of them have one id
        while self._steps:
            result, sources, backward = self._steps.pop()
            for source, part in zip(sources, backward(found.pop(id(result))), strict=True):
                found[id(source)] = found.get(id(source), 0) + part
        return self._of_cached

    def norm(self, x: Array, gain: Floats) -> Array:
        scale = 1 / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.spec.norm_eps)

        def backward(g: Array) -> list[Array]:
            return [scale * (g * gain - x * scale**2 * np.mean(g * gain * x, axis=-1, keepdims=True))]

        return self._note(super().norm(x, gain), backward, x)

    def multiply(self, x: Array, linear: Linear[Weight]) -> Array:
        return self._note(super().multiply(x, linear), lambda g: [g @ linear.matrix.floats(np.float32)], x)

    def add(self, x: Array, y: Array) -> Array:
        return self._note(x + y, lambda g: [g, g], x, y)

    def scale(self, x: Array, factor: Array) -> Array:
        return self._note(x * factor, lambda g: [g * factor], x)

    def route(self, logits: Array, spec: ExpertsSpec) -> Array:
        """A small error changes the shares, but not who is chosen."""
        shares = super().route(logits, spec)
        chances = shares if spec.renormalize else softmax(logits)
        return self._note(shares, lambda g: [g * shares - chances * np.sum(g * shares, axis=1, keepdims=True)], logits)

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

    def rotate(self, heads: Array) -> Array:
        half = heads.shape[-1] // 2
        return self._note(super().rotate(heads), lambda g: [g * self.cos + np.roll(g * self.sin, half, -1)], heads)

    def swiglu(self, both: Array) -> Array:
        x, up = np.split(both, 2, axis=1)
        share = (1 + np.tanh(x / 2)) / 2  # the sigmoid, without its overflow
        return self._note(
            super().swiglu(both), lambda g: [np.hstack([g * up * share * (1 + x * (1 - share)), g * x * share])], both
        )

    def mix(self, queries: Array, keys: Array, values: Array, attention: Attention[Weight]) -> Array:
        spec, num_cached = attention.spec, self._cached.shape[3]
        # [KV heads, 2, rows, head_dim]
        rows = np.concatenate([self._cached[attention.layer], np.transpose([keys, values], (2, 0, 1, 3))], axis=2)
        mixed = super().mix(queries, rows[:, 0].swapaxes(0, 1), rows[:, 1].swapaxes(0, 1), attention)

        def backward(g: Array) -> list[Array]:
            of_queries, of_rows = np.empty_like(queries), np.zeros_like(rows)
            for head, of_mixed in enumerate(g.reshape(queries.shape).swapaxes(0, 1)):
                own = head * spec.num_kv_heads // spec.num_heads
                # Made again, because every head's weights together would take gigabytes.
                weights = attention_weights(queries[:, head], rows[own, 0], spec.window)
                of_scores = of_mixed @ rows[own, 1].T
                of_scores -= np.sum(of_mixed * mixed.reshape(queries.shape)[:, head], axis=1, keepdims=True)
                of_scores *= weights / math.sqrt(spec.head_dim)
                of_queries[:, head] = of_scores @ rows[own, 0]
                of_rows[own] += of_scores.T @ queries[:, head], weights.T @ of_mixed
            self._of_cached[attention.layer] = of_rows[:, :, :num_cached]
            return [of_queries, *of_rows[:, :, num_cached:].transpose(1, 2, 0, 3)]

        return self._note(mixed, backward, queries, keys, values)

    def _note(self, result: Array, backward: Backward, *sources: Array) -> Array:
        self._steps.append((result, sources, backward))
        return result
