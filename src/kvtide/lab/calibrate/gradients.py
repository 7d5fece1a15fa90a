"""How much each cached number matters to the text that follows: the decoder, run forwards and backwards in NumPy."""

import math
from collections.abc import Callable

import numpy as np

from kvtide.contract.step import Floats
from kvtide.models.checkpoints.safetensors import Tensor
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode
from kvtide.models.rope import rope_frequencies
from kvtide.models.weights import Weights


def cache_gradients(
    config: ModelConfig, weights: Weights[Tensor], cached: Floats, following: list[int], rng: np.random.Generator
) -> Floats:
    """A random vector in the shape of `cached`, [layers, KV heads, 2, rows, head_dim], whose covariance is the Fisher
    information of the predictions after each following token.

    A small error `e` in the cache so costs those predictions a KL divergence of E[(gradients · e)²] / 2 in all.
    """
    tape = _Tape(config, cached, following)
    logits = decode(tape, weights)
    logits.gradient = _draw_logit_gradients(logits.value, rng)
    return tape.run_backwards()


def _draw_logit_gradients(logits: Floats, rng: np.random.Generator) -> Floats:
    """Their covariance is diag(p) - p pᵀ, as that of a drawn token's gradient is, but no rare token makes them huge."""
    chances = _softmax(logits)
    noise = np.sqrt(chances)
    noise *= 2 * rng.integers(2, size=chances.shape, dtype=np.int8) - 1
    noise -= chances * noise.sum(axis=1, keepdims=True)
    return noise


class _Node:
    def __init__(self, value: Floats) -> None:
        self.value = value
        self.gradient = np.zeros_like(value)


class _Tape:
    """The decoder's Ops. Each notes how to pass a gradient back to its input."""

    def __init__(self, config: ModelConfig, cached: Floats, tokens: list[int]) -> None:
        self._config = config
        self._cached = cached
        self._tokens = tokens
        self._gradients = np.zeros_like(cached)
        self._steps: list[tuple[_Node, _Node, Callable[[Floats], Floats]]] = []
        self._positions = cached.shape[3] + np.arange(len(tokens))
        frequencies, factor = rope_frequencies(config)
        angles = self._positions.astype(np.float32)[:, None, None] * frequencies
        self._cos, self._sin = np.cos(angles) * factor, np.sin(angles) * factor

    def run_backwards(self) -> Floats:
        while self._steps:
            source, result, backward = self._steps.pop()
            source.gradient += backward(result.gradient)
        return self._gradients

    def embed(self, table: Tensor) -> _Node:
        return _Node(table[self._tokens].astype(np.float32))

    def norm(self, x: _Node, gain: Floats) -> _Node:
        scale = 1 / np.sqrt(np.mean(x.value**2, axis=-1, keepdims=True) + self._config.norm_eps)
        unit = x.value * scale
        return self._note(
            x, unit * gain, lambda g: scale * (g * gain - unit * np.mean(g * gain * unit, -1, keepdims=True))
        )

    def linear(self, x: _Node, matrix: Tensor, bias: Floats | None, residual: _Node | None = None) -> _Node:
        # Widened anew each time: a float32 copy of all weights might not fit in memory.
        y = self._note(x, x.value @ matrix.astype(np.float32).T, lambda g: g @ matrix.astype(np.float32))
        if bias is not None:
            y.value += bias
        if residual is not None:
            y.value += residual.value
            self._steps.append((residual, y, lambda g: g))
        return y

    def rope(self, qkv: _Node, query_gain: Floats | None, key_gain: Floats | None) -> _Node:
        config = self._config
        heads = qkv.value.reshape(len(self._tokens), -1, config.head_dim)
        result = _Node(heads.copy())
        spans = slice(config.num_heads), slice(config.num_heads, config.num_heads + config.num_kv_heads)
        values = slice(spans[1].stop, None)
        for span, gain in (*zip(spans, (query_gain, key_gain), strict=True), (values, None)):
            part = self._note(qkv, heads[:, span], lambda g, span=span: _placed(g, heads, span))  # type: ignore[misc]
            if gain is not None:
                part = self.norm(part, gain)
            if span is not values:
                part = self._note(part, self._turn(part.value, 1), lambda g: self._turn(g, -1))
            result.value[:, span] = part.value
            self._steps.append((part, result, lambda g, span=span: g[:, span]))  # type: ignore[misc]
        return result

    def attend(self, qkv: _Node, layer: int) -> _Node:
        config = self._config
        num_tokens, num_cached, scale = len(self._tokens), self._cached.shape[3], 1 / math.sqrt(config.head_dim)
        group = config.num_heads // config.num_kv_heads
        age = self._positions[:, None] - np.arange(num_cached + num_tokens)
        mask = np.where((age < 0) | (age >= (config.windows[layer] or math.inf)), -np.inf, 0).astype(np.float32)

        def operands(head: int) -> tuple[Floats, Floats, Floats, Floats, list[int]]:
            """Made again on the way back, because every head's attention weights together would take gigabytes."""
            own = [config.num_heads + half * config.num_kv_heads + head // group for half in range(2)]
            keys, values = np.concatenate([self._cached[layer, head // group], qkv.value[:, own].swapaxes(0, 1)], 1)
            queries = qkv.value[:, head] * scale
            return queries, keys, values, _softmax(queries @ keys.T + mask), own

        mixed = np.empty((num_tokens, config.num_heads, config.head_dim), np.float32)
        for head in range(config.num_heads):
            _, _, values, weights, _ = operands(head)
            mixed[:, head] = weights @ values

        def backward(gradient: Floats) -> Floats:
            of_qkv = np.zeros_like(qkv.value)
            for head, of_mixed in enumerate(gradient.reshape(mixed.shape).swapaxes(0, 1)):
                queries, keys, values, weights, own = operands(head)
                of_scores = of_mixed @ values.T
                of_scores -= np.sum(of_mixed * mixed[:, head], axis=1, keepdims=True)
                of_scores *= weights
                of_qkv[:, head] = of_scores @ keys * scale
                for half, of_rows in enumerate((of_scores.T @ queries, weights.T @ of_mixed)):
                    self._gradients[layer, head // group, half] += of_rows[:num_cached]
                    of_qkv[:, own[half]] += of_rows[num_cached:]
            return of_qkv

        return self._note(qkv, mixed.reshape(num_tokens, -1), backward)

    def gated(self, x: _Node, gate_up: Tensor, bias: Floats | None) -> _Node:
        both = self.linear(x, gate_up, bias)
        gate, up = np.split(both.value, 2, axis=1)
        share = (1 + np.tanh(gate / 2)) / 2  # the sigmoid, without its overflow
        return self._note(
            both, gate * share * up, lambda g: np.hstack([g * up * share * (1 + gate * (1 - share)), g * gate * share])
        )

    def gate(self, x: _Node, layer: int) -> None:
        """No row is evicted here."""

    def select(self, x: _Node) -> _Node:
        return x

    def head(self, x: _Node, matrix: Tensor) -> _Node:
        return self.linear(x, matrix, None)

    def _note(self, source: _Node, value: Floats, backward: Callable[[Floats], Floats]) -> _Node:
        result = _Node(value)
        self._steps.append((source, result, backward))
        return result

    def _turn(self, heads: Floats, direction: int) -> Floats:
        (first, second), sin = np.split(heads, 2, axis=-1), direction * self._sin
        return np.concatenate([first * self._cos - second * sin, second * self._cos + first * sin], axis=-1)


def _placed(part: Floats, like: Floats, span: slice) -> Floats:
    whole = np.zeros_like(like)
    whole[:, span] = part
    return whole.reshape(len(whole), -1)


def _softmax(scores: Floats) -> Floats:
    weights: Floats = scores - scores.max(axis=1, keepdims=True)
    np.maximum(weights, -40, out=weights)  # denormal numbers would slow every product with them many times over
    np.exp(weights, out=weights)
    weights /= weights.sum(axis=1, keepdims=True)
    return weights
