"""Made-up steps and copies that between them launch every kernel that a server's requests could.

They run on a scratch pool of a few blocks, so that a check can copy it whole. All sequences of a step are consecutive
spans of one document, and a long document has the same few blocks many times over:

    table    0 1 2 3 4 5 6 7                  spans from the start
    table    0 1 1 ... 2 2 ... 3 3 8 9 10 11  spans after a long context

Each step has new tokens, so every row that it stores differs from what was there.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvtide.backends.torch.backend import Options, TorchBackend
from kvtide.backends.torch.batch import SPAN_ROWS, ragged, starts_of
from kvtide.backends.torch.blocks.buffer import BlockBuffer
from kvtide.backends.torch.devices.base import Work
from kvtide.backends.torch.graphs import graph_sizes
from kvtide.backends.torch.model import Model
from kvtide.contract.blocks import Repacking
from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.sketches import LEAST_PAGES
from kvtide.contract.step import DRAW, EDIT, Masks, PageLists, ReadBudgets, Rows, States, Step

# Whatever the server's own, since a verdict holds for any. Just past the start of a span, even a window is split.
LONG_CONTEXT = 8 * SPAN_ROWS
_HEAD_BLOCKS, _TAIL_BLOCKS = 8, 4
_HEAD_TOKENS = _HEAD_BLOCKS * BLOCK_TOKENS
_GROUP_BLOCKS = _HEAD_BLOCKS + _TAIL_BLOCKS
_OVERFLOWED = [1, 2, _HEAD_BLOCKS]
_BUFFER_SLOTS = 8  # hold a block of state, which is not squeezed, among slots for squeezed ones
# Cold, so that a few tokens have most of the weight, and rounding seldom decides a draw.
_DRAWS: Sequence[dict[str, float]] = (
    {},
    {"temperature": 0.1},
    {"temperature": 0.2, "top_p": 0.9},
    {"temperature": 1, "top_k": 5},
    {"temperature": 0.2, "min_p": 0.1},
    {"num_logprobs": 0, "forced": 1},
    {"num_logprobs": 3},
    {"num_edits": 1},
    {"temperature": 0.2, "top_k": 40, "top_p": 0.8, "min_p": 0.01, "num_logprobs": 3, "num_edits": 1},
)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What a server's settings allow."""

    options: Options
    max_tokens: int  # of a step
    max_sequences: int
    has_gates: bool = False
    buffers: Sequence[tuple[bool, int | None]] = ()  # of the tiers: whether each is on the device, and its bits


def warmup_cases(model: Model, workload: Workload, seed: int) -> Iterator[tuple[str, Work]]:
    """To be run in order. Cases with one name differ only in size, and those that show the most come first."""
    for graph_tokens in sorted({0, workload.options.graph_tokens}):
        yield from _Warmup(model, workload, graph_tokens, seed).cases()


class _Warmup:
    def __init__(self, model: Model, workload: Workload, graph_tokens: int, seed: int) -> None:
        self._model, self._workload, self._graph_tokens = model, workload, graph_tokens
        self._layout, self._random, self._turns = model.layout, np.random.default_rng([seed, graph_tokens]), count()
        first_state = _GROUP_BLOCKS * len(model.layout.groups)
        self._states = first_state + np.arange(2 * model.layout.state.num_blocks, dtype=np.int32).reshape(2, -1)
        self._spare = first_state + self._states.size
        overflow_blocks = len(_OVERFLOWED) * bool(workload.options.overflow_blocks)
        options = replace(workload.options, graph_tokens=graph_tokens, overflow_blocks=overflow_blocks)
        self._backend = TorchBackend(model, self._spare + 1, options)
        if workload.has_gates:
            size, heads = model.config.hidden_size, model.layout.groups[0].layout.shape[:2]
            weights = self._random.standard_normal((*heads, size), np.float32) / np.float32(size**0.5)
            self._backend.load_gates(weights, self._random.standard_normal(heads, np.float32))
        self._has_overflow = bool(overflow_blocks)
        context = LONG_CONTEXT // BLOCK_TOKENS
        self._long_table = np.r_[0, 1 + np.arange(context - 1) * 3 // (context - 1), _HEAD_BLOCKS:_GROUP_BLOCKS]

    def cases(self) -> Iterator[tuple[str, Work]]:
        for name, step in self._steps():
            yield name, partial(self._run, step)
        if not self._graph_tokens:
            yield from self._copies()

    def _run(self, step: Step) -> None:
        self._backend.submit(step).result()

    def _steps(self) -> Iterator[tuple[str, Step]]:
        workload, far = self._workload, LONG_CONTEXT
        chunk = min(workload.max_tokens, 150)
        for start in range(0, 4 * BLOCK_TOKENS, chunk):
            yield "a prompt", self._step([chunk], start)
        mixed, decoding = self._fitting([3, 1, 70, 5]), self._fitting([1] * 4)
        for name, counts in (("a long context", mixed), ("decoding", decoding), ("a draft", self._fitting([3, 1]))):
            yield name, self._step(counts, far)
        yield "decoding", self._step([1], far)
        if self._backend.overlaps:
            yield "decoding", self._step([1], far)._replace(drawn=np.zeros(1, np.int32))
        for counts in (decoding, mixed):
            if not self._has_overflow:  # which excludes retention
                yield "retention", self._with_page_lists(self._step(counts, far + 2), 0)
                yield "observed attention", self._with_page_lists(self._step(counts, far + 2), 2)
            if workload.has_gates:
                yield "gates", self._with_page_lists(self._step(counts, far + 2), 0)._replace(wants_gates=True)
            if workload.options.has_sketches:
                yield "a read budget", _with_budgets(self._step(counts, far), 1)
            if self._has_overflow:
                yield from self._overflow_steps(counts)
        tokens = self._fitting([2 * len(_DRAWS) - 2])
        yield "sampling", self._step(tokens, 1, _DRAWS[1:5])
        yield "sampling with logprobs, edits and masks", self._with_masks(self._step(tokens, 1, _DRAWS[::-1]))
        for counts, draws in self._sizes():
            yield "each size", self._step(counts, 0, draws)

    def _sizes(self) -> Iterator[tuple[list[int], Sequence[dict[str, float]]]]:
        """Kernels choose their tiles at powers of two. One less leaves the last tile partly empty."""
        most, sequences = self._workload.max_tokens, self._workload.max_sequences
        sizes = sorted({min(most, max(2**power - 1, power + 1)) for power in range(most.bit_length() + 1)})
        if self._graph_tokens:  # these leave no padding, whose results mean nothing
            *smaller, largest = graph_sizes(self._graph_tokens)
            sizes = [*(size for size in smaller if size.bit_count() == 1), largest]
        for size in sizes:
            if size < 2 * sequences or self._graph_tokens:
                yield _cut(size, 1 << ((size - 1) // sequences).bit_length()), _DRAWS[:1]
            if size > 1:
                yield _cut(size, _HEAD_TOKENS), _DRAWS

    def _fitting(self, counts: Sequence[int]) -> list[int]:
        ends = np.minimum(np.cumsum(counts), self._workload.max_tokens)
        return [size for size in np.diff(ends, prepend=0).tolist() if size]

    def _step(self, counts: Sequence[int], start: int, kinds: Sequence[dict[str, float]] = _DRAWS[:1]) -> Step:
        """With a draw for each token. Spans past the end of a short document repeat those from its start."""
        random, sizes, vocabulary = self._random, np.array(counts, np.int32), self._model.config.vocab_size
        table = self._long_table if start >= LONG_CONTEXT else np.arange(_HEAD_BLOCKS)
        length = len(table) * BLOCK_TOKENS
        starts, (owners, places) = (start + starts_of(sizes)) % length, ragged(sizes)
        positions, ends = starts[owners] + places, starts + sizes
        slots = table[positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
        tables = np.concatenate([table[: blocks_for(end)] for end in ends])
        first, *further = (
            Rows(*_int32(slots + offset * BLOCK_TOKENS, ends, tables + offset))
            for offset in range(0, _GROUP_BLOCKS * len(self._layout.groups), _GROUP_BLOCKS)
        )
        draws = np.zeros(len(positions), DRAW)
        draws["token_index"], draws["uniform"] = np.arange(len(draws)), random.random(len(draws), np.float32)
        for index, kind in enumerate(kinds):
            for name, value in ({"forced": -1, "num_logprobs": -1, "top_p": 1} | kind).items():
                draws[name][index :: len(kinds)] = value
        edits = np.zeros(draws["num_edits"].sum(), EDIT)
        edits["token"], edits["penalty"], edits["bias"] = random.integers(vocabulary, size=len(edits)), 1.5, 50
        tokens, positions = _int32(random.integers(vocabulary, size=length)[positions], positions)
        step = Step(tokens, positions, first.slots, sizes, *first[1:], draws, edits, further_rows=further)
        if not self._layout.state_arrays:
            return step
        # Each step reads the state that the last one wrote.
        source, targets = next(self._turns) % 2, np.full(len(positions), -1)
        targets[sizes[0] - 1] = 1 - source
        return step._replace(states=States(self._states, *_int32(np.where(starts, source, -1), targets)))

    def _with_page_lists(self, step: Step, num_observers: int) -> Step:
        """For the last sequence, whose heads have different numbers of rows."""
        block, own, last = self._layout.block, self._layout.groups[0].layout, len(step.token_counts) - 1
        heads, rows = np.arange(own.num_layers * own.num_kv_heads).reshape(own.num_layers, -1), step.row_counts[last]
        width = blocks_for(rows)
        pages = step.block_tables[-width:] * block.num_layers * block.num_kv_heads + heads[..., None]
        attention = np.zeros((*heads.shape, width * BLOCK_TOKENS), np.float32) if num_observers else None
        pages, row_counts = _int32(pages, rows + heads % 3 * (rows % BLOCK_TOKENS in range(1, BLOCK_TOKENS - 2)))
        lists = PageLists(last, pages, row_counts, min(num_observers, int(step.token_counts[last])), attention)
        (dense_counts,) = _int32(np.r_[step.row_counts[:last], 0])
        return step._replace(row_counts=dense_counts, block_tables=step.block_tables[:-width], page_lists=[lists])

    def _with_masks(self, step: Step) -> Step:
        allowed = self._random.integers(1, 2**31, (1, -(-self._model.config.vocab_size // 32)), np.int32)
        return step._replace(masks=Masks(np.zeros(1, np.int32), allowed))

    def _overflow_steps(self, counts: Sequence[int]) -> Iterator[tuple[str, Step]]:
        """Under a read budget, the first step sketches the blocks, and the second fetches only chosen pages."""
        places = np.arange(_GROUP_BLOCKS, dtype=np.int32)
        places[_OVERFLOWED] = self._spare + 1 + np.arange(len(_OVERFLOWED))

        def moved(step: Step) -> Step:
            slots = places[step.slots // BLOCK_TOKENS] * BLOCK_TOKENS + step.slots % BLOCK_TOKENS
            return step._replace(slots=slots, block_tables=places[step.block_tables])

        yield "a prompt in the overflow", moved(self._step([min(self._workload.max_tokens, 96)], 0))
        yield "the overflow", moved(self._step(counts, LONG_CONTEXT))
        for name in ("sketching the overflow", "a read budget over the overflow") * self._workload.options.has_sketches:
            yield name, _with_budgets(moved(self._step(counts, LONG_CONTEXT)), 0)

    def _copies(self) -> Iterator[tuple[str, Work]]:
        """Each brings the spare block something other than it holds."""
        pool, spare, layout = self._backend.blocks, self._spare, self._layout

        def drained(work: Callable[..., None], *args: object) -> None:
            work(*args)
            pool.drain()

        def through_host(block: int, part: int) -> None:
            shape = layout.shape_of(part)
            pool.write_block(spare, pool.read_block(block).ravel()[: np.prod(shape)].reshape(shape))

        def through(buffer: BlockBuffer, block: int, part: int) -> None:
            saved = pool.save_block(buffer, block, part)
            assert saved
            saved.restore(spare)

        ends = [(0, spare), *[(1, spare + 1), (spare + 1, spare + 2), (spare + 2, spare)] * self._has_overflow]
        yield "copying blocks", partial(drained, pool.copy_blocks, ends)
        if not self._has_overflow:
            sources, targets = (np.arange(pool.block_pages) + block * pool.block_pages for block in (1, spare))
            rows = self._random.permutation(len(sources) * BLOCK_TOKENS).reshape(-1, BLOCK_TOKENS)
            repacking = Repacking(*_int32(sources, rows, targets, np.array([[[0, 1], [1, len(rows)]]])))
            yield "moving rows", partial(drained, pool.repack, repacking)
        copiers: list[Callable[[int, int], None]] = [through_host]
        for is_on_device, bits in dict.fromkeys(self._workload.buffers):
            buffer = BlockBuffer(pool.device, layout, _BUFFER_SLOTS, is_on_device=is_on_device, bits=bits)
            copiers.append(partial(through, buffer))
        for index, copy in enumerate(copiers):
            of_groups = range(index % 2 + 2, _GROUP_BLOCKS * len(layout.groups), _GROUP_BLOCKS)
            for part, block in enumerate([*of_groups, *self._states[index % 2]]):
                yield f"restoring from tier {index}, part {part}", partial(drained, copy, int(block), part)


def _with_budgets(step: Step, num_whole: int) -> Step:
    """So many tokens at its end read all their pages, but never the first."""
    pages = np.full(len(step.tokens), LEAST_PAGES + 2, np.int32)
    pages[max(1, len(pages) - num_whole) :] = 0
    return step._replace(read_budgets=ReadBudgets(pages, np.arange(len(step.token_counts), dtype=np.int32)))


def _cut(size: int, piece: int) -> list[int]:
    return [min(piece, size - start) for start in range(0, size, piece)]


def _int32(*arrays: NDArray[Any]) -> list[NDArray[np.int32]]:
    return [array.astype(np.int32) for array in arrays]
