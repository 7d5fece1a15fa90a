"""The decoder in plain NumPy and float32: the standard that faster backends are tested against."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtide.backends.base import HostPool
from kvtide.backends.overflow_file import OverflowFile
from kvtide.backends.reference_sampling import sample
from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.pages import Pages
from kvtide.contract.step import Floats, Longs, Step, StepResult
from kvtide.models.checkpoints.safetensors import Checkpoint, Tensor
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode
from kvtide.models.rope import rope_frequencies
from kvtide.models.weights import Role, load_weights

Halves = NDArray[np.float16]


class ReferenceBackend(HostPool):
    weight_format = "checkpoint"

    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        num_blocks: int,
        *,
        pages: Pages | None = None,
        overflow: OverflowFile | None = None,
    ) -> None:
        super().__init__(pages or Pages(config.layout), num_blocks, overflow)
        self._config = config
        self._gates: tuple[Floats, Floats] | None = None
        self.weight_bytes = 0
        self._weights = load_weights(checkpoint, config, self._widen)

    def load_gates(self, weights: Floats, biases: Floats) -> None:
        self._gates = weights, biases

    def run(self, step: Step) -> StepResult:
        if step.wants_gates and not self._gates:
            raise ValueError("no gates are loaded")
        ops = _NumpyOps(self._config, self.pages, self.pool, step, self._gates if step.wants_gates else None)
        logits = decode(ops, self._weights)
        return sample(logits, step.draws, step.edits, step.masks)._replace(
            gate_logits=np.stack(ops.gate_logits, axis=1) if step.wants_gates else None,
            logits=logits if step.wants_logits else None,
            out_of_range=sorted(ops.out_of_range),
        )

    def move_rows(self, sources: Longs, targets: Longs) -> None:
        self.pages.move(self.pool, sources, targets)

    def _widen(self, matrix: Tensor, role: Role) -> Floats:
        wide = matrix.astype(np.float32, copy=False)
        self.weight_bytes += wide.nbytes
        return wide


class _Head(NamedTuple):
    """One KV head of one sequence in one layer. Slots and rows are addresses, as in `move_rows`."""

    sequence: int
    tokens: slice
    kv_head: int
    slots: Longs
    rows: Longs
    num_observers: int = 0
    attention: Floats | None = None


class _NumpyOps:
    def __init__(
        self, config: ModelConfig, pages: Pages, pool: Halves, step: Step, gates: tuple[Floats, Floats] | None = None
    ) -> None:
        self._config = config
        self._step = step
        self._gates = gates
        self.gate_logits: list[Floats] = []  # for each layer
        self.out_of_range: set[int] = set()
        self._pages, self._pool = pages, pool
        frequencies, factor = rope_frequencies(config)
        positions = step.positions[:, None, None]
        # The model was trained on float32 products. Beyond its length, their rounding would come to blur distances.
        rounded = positions.astype(np.float32) * frequencies  # [tokens, 1, head_dim / 2]
        angles = np.where(positions < config.max_positions, rounded, positions * frequencies.astype(np.float64))
        self._cos, self._sin = (turn(angles).astype(np.float32) * factor for turn in (np.cos, np.sin))

    def embed(self, table: Floats) -> Floats:
        return table[self._step.tokens]

    def norm(self, x: Floats, gain: Floats) -> Floats:
        rms: Floats = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self._config.norm_eps)
        return x / rms * gain

    def gate(self, x: Floats, layer: int) -> None:
        if self._gates:
            weights, biases = self._gates
            self.gate_logits.append(self.linear(x, weights[layer], biases[layer]))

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
        config = self._config
        queries, keys, values = self._split_heads(qkv)
        heads = list(self._heads(layer))
        for head in heads:
            own, number = (head.tokens, head.kv_head), layer * config.num_kv_heads + head.kv_head
            positions = self._step.positions[head.tokens]
            if not self._pages.write(self._pool, head.slots, number, keys[own], values[own], positions).all():
                self.out_of_range.add(head.sequence)

        mixed = np.empty_like(queries)
        size = config.num_heads // config.num_kv_heads
        for head in heads:
            # Only written rows are gathered: the rest of the last page may hold NaN.
            stored_keys, stored_values = self._pages.read(
                self._pool, head.rows, layer * config.num_kv_heads + head.kv_head
            )
            group = slice(head.kv_head * size, (head.kv_head + 1) * size)
            weights = _weights(queries[head.tokens, group], stored_keys, config.windows[layer])
            mixed[head.tokens, group] = (weights @ stored_values).swapaxes(0, 1)
            if head.attention is not None:
                for observed in weights[:, -head.num_observers :].sum(axis=0):
                    head.attention[: len(observed)] += observed
        return mixed.reshape(len(qkv), config.num_heads * config.head_dim)

    def gated(self, x: Floats, gate_up: Floats, bias: Floats | None) -> Floats:
        gate, up = np.split(self.linear(x, gate_up, bias), 2, axis=1)
        with np.errstate(over="ignore"):  # an infinite denominator gives the right limit, 0
            hidden: Floats = gate / (1 + np.exp(-gate)) * up
        return hidden

    def select(self, x: Floats) -> Floats:
        return np.take(x, self._step.draws["token_index"], axis=0)

    def head(self, x: Floats, matrix: Floats) -> Floats:
        return self.linear(x, matrix, None)

    def _heads(self, layer: int) -> Iterator[_Head]:
        step, config = self._step, self._config
        page_lists = {lists.sequence: lists for lists in step.page_lists}
        first_token = first_block = 0
        for sequence, (count, num_rows) in enumerate(zip(step.token_counts, step.row_counts, strict=True)):
            tokens = slice(first_token, first_token + count)
            blocks = step.block_tables[first_block : first_block + blocks_for(num_rows)].astype(np.int64)
            for index in range(config.num_kv_heads):
                if lists := page_lists.get(sequence):
                    rows = _addresses(lists.pages[layer, index].astype(np.int64), lists.row_counts[layer, index])
                    attention = (
                        lists.attention[layer, index] if lists.num_observers and lists.attention is not None else None
                    )
                    yield _Head(sequence, tokens, index, rows[-count:], rows, lists.num_observers, attention)
                else:
                    own, stride = layer * config.num_kv_heads + index, config.num_layers * config.num_kv_heads
                    slot_blocks, offsets = np.divmod(step.slots[tokens].astype(np.int64), BLOCK_TOKENS)
                    slots = (slot_blocks * stride + own) * BLOCK_TOKENS + offsets
                    yield _Head(sequence, tokens, index, slots, _addresses(blocks * stride + own, num_rows))
            first_token += count
            first_block += len(blocks)

    def _split_heads(self, qkv: Floats) -> list[Floats]:
        """Return the queries, keys and values, each as [tokens, heads, head_dim]."""
        config = self._config
        heads = qkv.reshape(len(qkv), config.num_heads + 2 * config.num_kv_heads, config.head_dim)
        return np.split(heads, [config.num_heads, config.num_heads + config.num_kv_heads], axis=1)

    def _rotate(self, heads: Floats, gain: Floats | None) -> Floats:
        first, second = np.split(heads if gain is None else self.norm(heads, gain), 2, axis=-1)
        return np.concatenate([first * self._cos - second * self._sin, second * self._cos + first * self._sin], axis=-1)


def _addresses(pages: Longs, num_rows: int) -> Longs:
    return (pages[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()[:num_rows]


def _weights(queries: Floats, keys: Floats, window: int | None) -> Floats:
    """Attention of [tokens, heads, head_dim], the last of the rows, to [rows, head_dim], as [heads, tokens, rows]."""
    num_rows, head_dim = keys.shape
    age = np.arange(num_rows - len(queries), num_rows)[:, None] - np.arange(num_rows)  # [tokens, rows]
    scores = queries.swapaxes(0, 1) @ keys.T / math.sqrt(head_dim)
    scores[:, (age < 0) | (age >= (window or num_rows))] = -np.inf
    weights: Floats = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights
