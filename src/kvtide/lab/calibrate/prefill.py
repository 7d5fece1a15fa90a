"""A passage's whole cache. The engine frees what lies behind a window, so this gives the backend its steps itself."""

from collections.abc import Callable, Collection
from itertools import pairwise

import numpy as np

from kvtide.contract.backend import Backend
from kvtide.contract.layout import BLOCK_TOKENS, CacheLayout, blocks_for
from kvtide.contract.state import STRIP_CHANNELS
from kvtide.contract.step import DRAW, EDIT, Floats, Rows, States, Step
from kvtide.kv.codecs.base import Block
from kvtide.support.errors import KvtideError


def blocks_needed(layout: CacheLayout, num_tokens: int) -> int:
    return len(layout.groups) * blocks_for(num_tokens) + layout.state.num_blocks


def make_step(layout: CacheLayout, tokens: list[int], start: int, total: int) -> Step:
    """For the tokens from `start` on of a lone sequence of `total`, which has the pool's first blocks to itself."""
    count, end = blocks_for(total), start + len(tokens)
    positions = np.arange(start, end, dtype=np.int32)
    first, *further = (
        Rows(
            positions + group * count * BLOCK_TOKENS,
            np.array([end], np.int32),
            np.arange(blocks_for(end), dtype=np.int32) + group * count,
        )
        for group in range(len(layout.groups))
    )
    states = States(
        np.arange(len(layout.groups) * count, blocks_needed(layout, total), dtype=np.int32)[None],
        np.array([0 if start else -1], np.int32),
        np.array([-1] * (len(tokens) - 1) + [0], np.int32),
    )
    return Step(
        tokens=np.array(tokens, np.int32),
        positions=positions,
        token_counts=np.array([len(tokens)], np.int32),
        **first._asdict(),
        draws=np.empty(0, DRAW),
        edits=np.empty(0, EDIT),
        further_rows=further,
        states=states if layout.state_arrays else None,
    )


def prefill(
    backend: Backend, tokens: list[int], step_tokens: int, stops: Collection[int], keep: Callable[[list[Floats]], None]
) -> list[list[Block]]:
    """Each group's blocks, valid until the next step. `keep` is given the recurrent state at each of the stops."""
    layout, count = backend.layout, blocks_for(len(tokens))

    def read(block: int, part: int) -> Block:
        return backend.blocks.read_block(block).reshape(-1)[: np.prod(layout.shape_of(part))]

    groups = len(layout.groups)
    for start, end in pairwise(sorted({*range(0, len(tokens), step_tokens), *stops, len(tokens)})):
        if backend.submit(make_step(layout, tokens[start:end], start, len(tokens))).result().out_of_range:
            raise KvtideError("the model's keys or values are beyond the range of float16; check its weights")
        if end in stops:
            keep(_unpack(layout, [read(groups * count + at, groups + at) for at in range(layout.state.num_blocks)]))
    return [[read(group * count + at, group) for at in range(count)] for group in range(groups)]


def _unpack(layout: CacheLayout, blocks: list[Block]) -> list[Floats]:
    arrays = []
    for array, places in zip(layout.state_arrays, layout.state.places, strict=True):
        strips = np.stack([blocks[block].view(np.float32)[at : at + array.strip_bytes // 4] for block, at in places])
        by_head = strips.reshape(array.heads, array.strips_per_head, array.rows, STRIP_CHANNELS).swapaxes(1, 2)
        arrays.append(by_head.reshape(array.heads, array.rows, -1)[..., : array.channels])
    return arrays
