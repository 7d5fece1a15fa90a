"""The decoder in plain NumPy and float32: the standard that faster backends are tested against."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from kvtide.backends.base import HostPool
from kvtide.backends.overflow_file import OverflowFile
from kvtide.backends.reference_budget import skipped_rows
from kvtide.backends.reference_sampling import sample
from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.pages import Halves, Pages
from kvtide.contract.state import STRIP_CHANNELS
from kvtide.contract.step import NO_BLOCK, Floats, Longs, PageLists, Rows, Step, StepResult
from kvtide.models.array_ops import FEATURES, Advance, ArrayOps, attention_weights
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode
from kvtide.models.operands import Attention, Role
from kvtide.models.ops import require
from kvtide.models.weights import load_weights


class ReferenceBackend(HostPool):
    weight_format = "checkpoint"
    budget_obstacle = None

    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        num_blocks: int,
        *,
        pages: Sequence[Pages] | None = None,
        overflow: OverflowFile | None = None,
    ) -> None:
        require(config, FEATURES, "the reference backend")
        super().__init__(config.cache, pages, num_blocks, overflow)
        self._config = config
        self._gates: tuple[Floats, Floats] | None = None
        self.weight_bytes = 0
        self._weights = load_weights(checkpoint, config, self._widen)

    def load_gates(self, weights: Floats, biases: Floats) -> None:
        self._gates = weights, biases

    def run(self, step: Step) -> StepResult:
        if step.wants_gates and not self._gates:
            raise ValueError("no gates are loaded")
        ops = _NumpyOps(self, self._config, step, self._gates if step.wants_gates else None)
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
    """One KV head of one sequence in one layer. Slots and rows are addresses, as in `Repacking.moves`."""

    sequence: int
    tokens: slice
    kv_head: int
    slots: Longs
    rows: Longs
    num_observers: int = 0
    attention: Floats | None = None


class _NumpyOps(ArrayOps):
    def __init__(self, backend: HostPool, config: ModelConfig, step: Step, gates: tuple[Floats, Floats] | None) -> None:
        super().__init__(config, step.tokens, step.positions)
        self._step, self._gates = step, gates
        self.gate_logits: list[Floats] = []  # for each layer of the first group
        self.out_of_range: set[int] = set()
        self._layout, self._pages = backend.layout, backend.pages
        self._pool = backend.pool.reshape(len(backend.pool), -1)
        self._tokens_of = [slice(*ends) for ends in pairwise([0, *np.cumsum(step.token_counts)])]

    def score_for_eviction(self, x: Floats, layer: int) -> None:
        if self._gates:
            weights, biases = self._gates
            self.gate_logits.append(x @ weights[layer].T + biases[layer])

    def mix(self, queries: Floats, keys: Floats, values: Floats, attention: Attention[Weight]) -> Floats:
        step, group = self._step, attention.group
        if not group:
            rows = Rows(step.slots, step.row_counts, step.block_tables)
            heads = self._heads(attention, rows, self._layout.block.num_layers, step.page_lists)
            return self._mix(self._pool, list(heads), queries, keys, values, attention)
        # Pages count evenly only through the first group's blocks, so the others work on a copy of theirs.
        slots, row_counts, tables = step.further_rows[group - 1]
        layout, (written, offsets) = self._pages[group].layout, np.divmod(slots, BLOCK_TOKENS)
        blocks, size = np.union1d(tables[tables != NO_BLOCK], written), layout.block_bytes // 2
        pool, places = self._pool[blocks, :size], np.searchsorted(blocks, written).astype(np.int32)
        tables = np.where(tables == NO_BLOCK, NO_BLOCK, np.searchsorted(blocks, tables))
        heads = self._heads(attention, Rows(places * BLOCK_TOKENS + offsets, row_counts, tables), layout.num_layers)
        mixed = self._mix(pool, list(heads), queries, keys, values, attention)
        self._pool[blocks[np.unique(places)], :size] = pool[np.unique(places)]
        return mixed

    def _mix(
        self,
        pool: Halves,
        heads: list[_Head],
        queries: Floats,
        keys: Floats,
        values: Floats,
        attention: Attention[Weight],
    ) -> Floats:
        spec, pages = attention.spec, self._pages[attention.group]
        first_head = attention.layer * spec.num_kv_heads
        for head in heads if spec.keys_from is None else ():
            own, positions = (head.tokens, head.kv_head), self._step.positions[head.tokens]
            if not pages.write(pool, head.slots, first_head + head.kv_head, keys[own], values[own], positions).all():
                self.out_of_range.add(head.sequence)

        mixed = np.empty(queries.shape, np.float32)
        size = spec.num_heads // spec.num_kv_heads
        budgets = self._step.read_budgets if not attention.group and self.spec.attends_to_all(spec) else None
        for tokens, (*own_heads,) in groupby(heads, attrgetter("tokens")):
            stored, skipped = [self._read(pool, head, attention) for head in own_heads], None
            if budgets and budgets.pages[tokens].any():
                all_keys = np.stack([stored_keys for stored_keys, _ in stored])
                skipped = skipped_rows(queries[tokens], all_keys, attention.sinks, budgets.pages[tokens])
            for head, (stored_keys, stored_values) in zip(own_heads, stored, strict=True):
                group = slice(head.kv_head * size, (head.kv_head + 1) * size)
                sinks = None if attention.sinks is None else attention.sinks[group]
                hidden = False if skipped is None else skipped[head.kv_head]
                own_queries = queries[tokens, group].swapaxes(0, 1)
                weights = attention_weights(own_queries, stored_keys, spec.window, sinks, hidden)
                mixed[tokens, group] = (weights @ stored_values).swapaxes(0, 1)
                if head.attention is not None and spec.keys_from is None:
                    for observed in weights[:, -head.num_observers :].sum(axis=0):
                        head.attention[: len(observed)] += observed
        return mixed.reshape(len(mixed), spec.num_heads * spec.query_dim)

    def _read(self, pool: Halves, head: _Head, attention: Attention[Weight]) -> tuple[Floats, Floats]:
        """Its keys and values. Only rows that a token sees are gathered: the others may hold NaN, or have no block."""
        spec, pages = attention.spec, self._pages[attention.group]
        first = max(0, len(head.rows) - len(head.slots) + 1 - spec.window) if spec.window else 0
        if (head.rows[first:] < 0).any():
            raise ValueError("a row within the window has no block")
        seen = pages.read(pool, head.rows[first:], attention.layer * spec.num_kv_heads + head.kv_head, first)
        keys, values = (np.vstack([np.zeros((first, spec.head_dim), np.float32), x]) for x in seen)
        if spec.latent:
            keys = values = np.hstack([keys, values])
        return keys, values

    def recur(self, array: int, num_tokens: int, advance: Advance) -> Floats:
        if (states := self._step.states) is None:
            raise ValueError("the model has recurrent state, but the step has none")
        shape, (blocks, starts) = self._layout.state_arrays[array], self._layout.state.places[array].T
        # For each number of the padded array, which of the state's blocks has it, and where.
        strips, offsets = np.divmod(np.arange(shape.strips_per_head * STRIP_CHANNELS), STRIP_CHANNELS)
        strips = np.arange(shape.heads)[:, None, None] * shape.strips_per_head + strips
        blocks, places = blocks[strips], starts[strips] + np.arange(shape.rows)[:, None] * STRIP_CHANNELS + offsets
        pool, padded, results = self._pool.view(np.float32), np.zeros(places.shape, np.float32), []
        for source, tokens in zip(states.sources, self._tokens_of, strict=True):
            stored = np.zeros_like(padded) if source < 0 else pool[states.blocks[source][blocks], places]
            state = stored[..., : shape.channels]
            for token in range(tokens.start, tokens.stop):
                state, result = advance(state, token)
                results.append(result)
                if (target := states.targets[token]) >= 0:
                    padded[..., : shape.channels] = state
                    pool[states.blocks[target][blocks], places] = padded
        return np.stack(results)

    def select(self, x: Floats) -> Floats:
        return np.take(x, self._step.draws["token_index"], axis=0)

    def _heads(
        self, attention: Attention[Weight], rows: Rows, block_layers: int, page_lists: Sequence[PageLists] = ()
    ) -> Iterator[_Head]:
        layer, count = attention.layer, attention.spec.num_kv_heads
        listed, first_block = {lists.sequence: lists for lists in page_lists}, 0
        for sequence, (tokens, num_rows) in enumerate(zip(self._tokens_of, rows.row_counts, strict=True)):
            blocks = rows.block_tables[first_block : first_block + blocks_for(num_rows)].astype(np.int64)
            for index in range(count):
                if lists := listed.get(sequence):
                    kept = _addresses(lists.pages[layer, index].astype(np.int64), lists.row_counts[layer, index])
                    observed = (
                        lists.attention[layer, index] if lists.num_observers and lists.attention is not None else None
                    )
                    slots = kept[tokens.start - tokens.stop :]
                    yield _Head(sequence, tokens, index, slots, kept, lists.num_observers, observed)
                else:
                    own, stride = layer * count + index, block_layers * count
                    slot_blocks, offsets = np.divmod(rows.slots[tokens].astype(np.int64), BLOCK_TOKENS)
                    slots = (slot_blocks * stride + own) * BLOCK_TOKENS + offsets
                    yield _Head(sequence, tokens, index, slots, _addresses(blocks * stride + own, num_rows))
            first_block += len(blocks)


def _addresses(pages: Longs, num_rows: int) -> Longs:
    return (pages[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()[:num_rows]
