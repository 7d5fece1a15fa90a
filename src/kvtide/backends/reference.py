"""The decoder in plain NumPy and float32: the standard that faster backends are tested against."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvtide.backends.base import HostPool
from kvtide.backends.overflow_file import OverflowFile
from kvtide.backends.reference_sampling import sample
from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.pages import Halves, Pages
from kvtide.contract.step import Floats, Longs, Step, StepResult
from kvtide.models.array_ops import FEATURES, ArrayOps, attention_weights
from kvtide.models.checkpoints.safetensors import Checkpoint
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode, require
from kvtide.models.weights import Attention, Role, load_weights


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
        require(config, FEATURES, "the reference backend")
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

    def _widen(self, weight: Weight, role: Role) -> Weight:
        wide = weight.floats(np.float32)
        self.weight_bytes += wide.nbytes
        return Weight.of(wide)


class _Head(NamedTuple):
    """One KV head of one sequence in one layer. Slots and rows are addresses, as in `move_rows`."""

    sequence: int
    tokens: slice
    kv_head: int
    slots: Longs
    rows: Longs
    num_observers: int = 0
    attention: Floats | None = None


class _NumpyOps(ArrayOps):
    def __init__(
        self, config: ModelConfig, pages: Pages, pool: Halves, step: Step, gates: tuple[Floats, Floats] | None = None
    ) -> None:
        super().__init__(config, step.tokens, step.positions)
        self._step, self._gates = step, gates
        self.gate_logits: list[Floats] = []  # for each layer
        self.out_of_range: set[int] = set()
        self._pages, self._pool = pages, pool

    def score_for_eviction(self, x: Floats, layer: int) -> None:
        if self._gates:
            weights, biases = self._gates
            self.gate_logits.append(x @ weights[layer].T + biases[layer])

    def mix(self, queries: Floats, keys: Floats, values: Floats, attention: Attention[Weight]) -> Floats:
        layer, spec = attention.layer, attention.spec
        heads = list(self._heads(layer))
        for head in heads:
            own, number = (head.tokens, head.kv_head), layer * spec.num_kv_heads + head.kv_head
            positions = self._step.positions[head.tokens]
            if not self._pages.write(self._pool, head.slots, number, keys[own], values[own], positions).all():
                self.out_of_range.add(head.sequence)

        mixed = np.empty(queries.shape, np.float32)
        size = spec.num_heads // spec.num_kv_heads
        for head in heads:
            # Only written rows are gathered: the rest of the last page may hold NaN.
            stored_keys, stored_values = self._pages.read(
                self._pool, head.rows, layer * spec.num_kv_heads + head.kv_head
            )
            group = slice(head.kv_head * size, (head.kv_head + 1) * size)
            weights = attention_weights(queries[head.tokens, group].swapaxes(0, 1), stored_keys, spec.window)
            mixed[head.tokens, group] = (weights @ stored_values).swapaxes(0, 1)
            if head.attention is not None:
                for observed in weights[:, -head.num_observers :].sum(axis=0):
                    head.attention[: len(observed)] += observed
        return mixed.reshape(len(mixed), spec.num_heads * spec.head_dim)

    def select(self, x: Floats) -> Floats:
        return np.take(x, self._step.draws["token_index"], axis=0)

    def _heads(self, layer: int) -> Iterator[_Head]:
        step, config = self._step, self.spec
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


def _addresses(pages: Longs, num_rows: int) -> Longs:
    return (pages[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()[:num_rows]
