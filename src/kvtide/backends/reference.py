"""The decoder in plain NumPy and float32: the standard that faster backends are tested against."""

import math

import numpy as np
from numpy.typing import NDArray

from kvtide.backends.base import HostPool
from kvtide.backends.reference_sampling import sample
from kvtide.layout import BLOCK_TOKENS, blocks_for
from kvtide.models.checkpoint import Checkpoint, Tensor
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode
from kvtide.models.rope import rope_frequencies
from kvtide.models.weights import Role, load_weights
from kvtide.step import Floats, Step, StepResult

Halves = NDArray[np.float16]

_HALF_MAX = float(np.finfo(np.float16).max)


class ReferenceBackend(HostPool):
    weight_format = "checkpoint"

    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, num_blocks: int) -> None:
        super().__init__(config.layout, num_blocks)
        self._config = config
        self.weight_bytes = 0
        self._weights = load_weights(checkpoint, config, self._widen)

    def run(self, step: Step) -> StepResult:
        logits = decode(_NumpyOps(self._config, self.pool, step), self._weights)
        return sample(logits, step.draws, step.edits)

    def _widen(self, matrix: Tensor, role: Role) -> Floats:
        wide = matrix.astype(np.float32, copy=False)
        self.weight_bytes += wide.nbytes
        return wide


class _NumpyOps:
    def __init__(self, config: ModelConfig, pool: Halves, step: Step) -> None:
        self._config = config
        self._step = step
        pages = pool.shape[:3]  # blocks, layers, KV heads
        # Both are views of the pool, as [*pages, BLOCK_TOKENS, head_dim].
        self._keys = pool[..., 0, :].reshape(*pages, config.head_dim, BLOCK_TOKENS).swapaxes(-1, -2)
        self._values = pool[..., 1, :].reshape(*pages, BLOCK_TOKENS, config.head_dim)
        frequencies, factor = rope_frequencies(config)
        angles = step.positions.astype(np.float32)[:, None, None] * frequencies  # [tokens, 1, head_dim / 2]
        self._cos, self._sin = np.cos(angles) * factor, np.sin(angles) * factor

    def embed(self, table: Floats) -> Floats:
        return table[self._step.tokens]

    def norm(self, x: Floats, gain: Floats) -> Floats:
        rms: Floats = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self._config.norm_eps)
        return x / rms * gain

    def linear(self, x: Floats, matrix: Floats, bias: Floats | None, residual: Floats | None = None) -> Floats:
        y = x @ matrix.T
        if bias is not None:
            y += bias
        if residual is not None:
            y += residual
        return y

    def rope(self, qkv: Floats, query_gain: Floats | None, key_gain: Floats | None) -> Floats:
        queries, keys, values = self._split_heads(qkv)
        heads = [self._rotate(queries, query_gain), self._rotate(keys, key_gain), values]
        return np.concatenate(heads, axis=1).reshape(qkv.shape)

    def attend(self, qkv: Floats, layer: int) -> Floats:
        step = self._step
        queries, keys, values = self._split_heads(qkv)
        blocks, offsets = np.divmod(step.slots, BLOCK_TOKENS)
        self._keys[blocks, layer, :, offsets] = keys.clip(-_HALF_MAX, _HALF_MAX)
        self._values[blocks, layer, :, offsets] = values.clip(-_HALF_MAX, _HALF_MAX)

        mixed = np.empty_like(queries)
        first_token = first_block = 0
        for num_tokens, num_rows in zip(step.token_counts.tolist(), step.row_counts.tolist(), strict=True):
            # Only written rows are gathered: the rest of the last block may hold NaN.
            entries, offsets = np.divmod(np.arange(num_rows), BLOCK_TOKENS)
            blocks = step.block_tables[first_block + entries]
            tokens = slice(first_token, first_token + num_tokens)
            mixed[tokens] = _attention(
                queries[tokens],
                self._keys[blocks, layer, :, offsets].astype(np.float32),
                self._values[blocks, layer, :, offsets].astype(np.float32),
                self._config.windows[layer] or num_rows,
            )
            first_token += num_tokens
            first_block += blocks_for(num_rows)
        return mixed.reshape(len(qkv), self._config.num_heads * self._config.head_dim)

    def gated(self, x: Floats, gate_up: Floats, bias: Floats | None) -> Floats:
        gate, up = np.split(self.linear(x, gate_up, bias), 2, axis=1)
        with np.errstate(over="ignore"):  # an infinite denominator gives the right limit, 0
            hidden: Floats = gate / (1 + np.exp(-gate)) * up
        return hidden

    def select(self, x: Floats) -> Floats:
        return np.take(x, self._step.draws["token_index"], axis=0)

    def head(self, x: Floats, matrix: Floats) -> Floats:
        return self.linear(x, matrix, None)

    def _split_heads(self, qkv: Floats) -> list[Floats]:
        """Return the queries, keys and values, each as [tokens, heads, head_dim]."""
        config = self._config
        heads = qkv.reshape(len(qkv), config.num_heads + 2 * config.num_kv_heads, config.head_dim)
        return np.split(heads, [config.num_heads, config.num_heads + config.num_kv_heads], axis=1)

    def _rotate(self, heads: Floats, gain: Floats | None) -> Floats:
        first, second = np.split(heads if gain is None else self.norm(heads, gain), 2, axis=-1)
        return np.concatenate([first * self._cos - second * self._sin, second * self._cos + first * self._sin], axis=-1)


def _attention(queries: Floats, keys: Floats, values: Floats, window: int) -> Floats:
    """One sequence: queries are [tokens, heads, head_dim]; keys and values are [rows, KV heads, head_dim]."""
    num_tokens, num_heads, head_dim = queries.shape
    num_rows, num_kv_heads, _ = keys.shape
    age = np.arange(num_rows - num_tokens, num_rows)[:, None] - np.arange(num_rows)  # [tokens, rows]
    unseen = (age < 0) | (age >= window)
    mixed = np.empty_like(queries)
    for head in range(num_heads):
        kv_head = head // (num_heads // num_kv_heads)
        scores = queries[:, head] @ keys[:, kv_head].T / math.sqrt(head_dim)
        scores[unseen] = -np.inf
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        mixed[:, head] = weights @ values[:, kv_head] / weights.sum(axis=1, keepdims=True)
    return mixed
