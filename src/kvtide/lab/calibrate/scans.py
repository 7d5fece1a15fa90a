"""The gradients of a scan, as `Scan` defines it."""

import math

import numpy as np

from kvtide.contract.step import Floats
from kvtide.models.array_ops import Array, softplus, squashed
from kvtide.models.operands import Scan

_RUN = 16  # tokens whose states are held at once; a state takes megabytes


def scan_gradients(qkv: Floats, rates: Floats, scan: Scan, state: Floats, gradient: Floats) -> list[Array]:
    """Those of `qkv` and of `rates`, from that of the result. `state` is the one before the first token."""
    count, heads, size = len(qkv), scan.num_heads, scan.num_key_heads * scan.key_dim
    both = qkv[:, : 2 * size].reshape(count, 2, scan.num_key_heads, scan.key_dim)  # queries and keys
    values, gradient = (x.reshape(count, heads, scan.value_dim) for x in (qkv[:, 2 * size :], gradient))
    shifted = rates[:, :heads] + scan.step_bias
    free = softplus(np, shifted)
    steps = strengths = free.clip(*scan.step_limits)
    if scan.is_delta:
        lengths = np.sqrt(np.square(both).sum(axis=-1, keepdims=True) + 1e-6)
        both, gradient = both / lengths, gradient / math.sqrt(scan.key_dim)
        strengths = squashed(np, rates[:, heads:], "sigmoid")
    queries, keys = np.repeat(both, heads // scan.num_key_heads, axis=2).swapaxes(0, 1)
    kept = np.exp(steps * scan.decay)[..., None, None]

    def advance(state: Floats, token: int) -> tuple[Floats, Floats, Floats]:
        """The state after its decay, what the token has to add, and the state after that."""
        decayed = state * kept[token]
        news = values[token] - _row(keys[token], decayed) if scan.is_delta else values[token]
        return decayed, news, decayed + _outer(keys[token], strengths[token, :, None] * news)

    starts = []
    for token in range(count):
        if token % _RUN == 0:
            starts.append(state)
        state = advance(state, token)[2]

    of_both = np.empty((count, 2, heads, scan.key_dim), np.float32)
    of_values, of_strengths, of_exponents = np.empty_like(values), np.empty_like(steps), np.empty_like(steps)
    of_state = np.zeros_like(state)
    for first in reversed(range(0, count, _RUN)):
        state, trail = starts.pop(), []
        for token in range(first, min(first + _RUN, count)):
            decayed, news, state = advance(state, token)
            trail.append((token, decayed, news, state))
        for token, decayed, news, after in reversed(trail):
            of_state += _outer(queries[token], gradient[token])
            of_added = _row(keys[token], of_state)
            of_strengths[token] = (of_added * news).sum(axis=-1)
            of_values[token] = of_news = strengths[token, :, None] * of_added
            of_both[token] = _column(after, gradient[token]), _column(of_state, strengths[token, :, None] * news)
            if scan.is_delta:
                of_both[token, 1] -= _column(decayed, of_news)
                of_state -= _outer(keys[token], of_news)
            of_exponents[token] = np.einsum("hkv,hkv->h", of_state, decayed)
            of_state *= kept[token]

    of_inputs = of_both.reshape(count, 2, scan.num_key_heads, -1, scan.key_dim).sum(axis=3)
    of_steps = of_exponents * scan.decay + (0 if scan.is_delta else of_strengths)
    of_rates = of_steps * (steps == free) * squashed(np, shifted, "sigmoid")
    if scan.is_delta:
        of_inputs = (of_inputs - both * (of_inputs * both).sum(axis=-1, keepdims=True)) / lengths
        of_rates = np.hstack([of_rates, of_strengths * strengths * (1 - strengths)])
    if scan.skip is not None:
        of_values += scan.skip[:, None] * gradient
    return [np.hstack([of_inputs.reshape(count, -1), of_values.reshape(count, -1)]), of_rates]


def _row(vectors: Floats, matrices: Floats) -> Floats:
    """Each head's vector times its matrix."""
    return (vectors[:, None] @ matrices)[:, 0]


def _column(matrices: Floats, vectors: Floats) -> Floats:
    return (matrices @ vectors[..., None])[..., 0]


def _outer(keys: Floats, values: Floats) -> Floats:
    return keys[..., None] * values[:, None]
