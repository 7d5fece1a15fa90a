"""The bytes of a page in each pool format, in NumPy: the definition that kernels and codecs follow.

A quantized row is `rotate((x - centre) * scales)`, coded as row_codes.py says. The centre and the scales come from the
model's `ChannelStats`. With B bytes to a row of keys or values, a page is, in this order:

    key headers    uint32 [32]            with the anchor in bits 20-31
    value headers  uint32 [32]
    keys           uint8  [B / 4, 32, 4]  byte b of row r is at [b // 4, r, b % 4]
    values         uint8  [8, B, 4]       byte b of row r is at [r // 4, b, r % 4]
    fine keys      uint8  [FINE_ROWS, B]  only for 4-bit keys
    fine values    uint8  [FINE_ROWS, B]  only for 4-bit values

The four bytes of a word lie along the axis that attention sums over, as integer dot products want them.

The anchor says which stretch of positions a row came from, and so by how much RoPE had turned its centre: a row needs
nothing but its own bytes, wherever it is moved. Every page's first rows have fine codes, but attention reads only those
of a sequence's first page.

A row is out of range if it has NaN or a number beyond float16's, or if its codes span more than that: a GPU decodes
them to float16. What is stored for such a row is wrong, so every writer reports it.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.layout import BLOCK_TOKENS, FINE_ROWS, HEADER_BYTES, BlockLayout
from kvtide.contract.row_codes import (
    NO_FINE,
    STEP_BITS,
    ZERO_BITS,
    Bytes,
    Coded,
    Floats,
    Words,
    decode,
    encode,
    grid_widths,
)

Halves = NDArray[np.float16]
Integers = NDArray[np.integer[Any]]

VERSION = 1  # of the quantized formats; part of their cache key
ANCHOR_TOKENS = 256
ANCHORS = 1 << 12
ANCHOR_SHIFT = STEP_BITS + ZERO_BITS

_HALF_MAX = float(np.finfo(np.float16).max)


@dataclass(frozen=True, eq=False)
class ChannelStats:
    """What the quantized formats know of a model. Means and scales are [layers, KV heads, head_dim]."""

    key_means: Floats  # before RoPE; less in channels that turn far within one anchor's positions
    key_scales: Floats  # never 0. Queries are divided by them
    value_means: Floats
    value_scales: Floats
    frequencies: Floats  # of RoPE
    digest: str
    query_means: Floats  # before RoPE, as seen from a key a few positions back; only writers use them
    uses_rope: tuple[bool, ...] | bool = True  # for each layer. Without it, means do not turn

    @cached_property
    def turns(self) -> Floats:
        """[ANCHORS, head_dim]: the cosines, then the sines, at the middle of each anchor's positions."""
        middles = np.arange(ANCHORS) * ANCHOR_TOKENS + (ANCHOR_TOKENS - 1) / 2
        angles = middles[:, None] * self.frequencies.astype(np.float64)
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)

    def key_centres(self, heads: Integers | int, anchors: Integers) -> Floats:
        return self._turn(self.key_means, heads, *np.split(self.turns[anchors], 2, axis=-1))

    def key_readers(self, heads: Integers | int, positions: Integers) -> Floats:
        """The typical query that reads a key at each position, divided by the key scales."""
        angles = positions[:, None] * self.frequencies.astype(np.float64)
        turned = self._turn(self.query_means, heads, *(turn(angles).astype(np.float32) for turn in (np.cos, np.sin)))
        return turned / _of(self.key_scales, heads)

    def _turn(self, means: Floats, heads: Integers | int, cosines: Floats, sines: Floats) -> Floats:
        own = _of(means, heads)
        first, second = np.split(own, 2, axis=-1)
        turned = np.concatenate([first * cosines - second * sines, second * cosines + first * sines], axis=-1)
        turns = np.broadcast_to(self.uses_rope, len(means))[heads // means.shape[1]]
        return np.where(turns[..., None], turned, own)


def anchors_of(positions: Integers) -> Integers:
    return positions // ANCHOR_TOKENS % ANCHORS


@cache
def rotation(stored_dim: int) -> Floats:
    """Sylvester's Hadamard matrix on each run of as many channels as a power of two allows. It is its own inverse."""
    size = stored_dim & -stored_dim
    matrix: NDArray[Any] = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    return np.kron(np.eye(stored_dim // size), matrix / np.sqrt(size)).astype(np.float32)


class _Side(NamedTuple):
    """Views of the pages' keys or values, indexed by [page, row // 4, row % 4]; fine codes by [page, row]."""

    headers: Words
    codes: NDArray[Any]
    fine: Bytes


@dataclass(frozen=True)
class Pages:
    """Reads and writes rows in any format. Keys are after RoPE.

    `pool` is one block or many, contiguous. An address is `page * BLOCK_TOKENS + offset`, where pages count through
    the pool. `heads` says whose rows they are, as `layer * num_kv_heads + kv_head`: one number, or one an address.
    """

    layout: BlockLayout
    stats: ChannelStats | None = None  # quantized formats need one

    def __post_init__(self) -> None:
        if self.layout.is_quantized and self.stats is None:
            raise ValueError(f"{self.layout.format} pages need channel statistics")

    @property
    def name(self) -> str:
        """All that decides a page's bytes for given keys and values, for the cache key."""
        stats = self._stats
        return f"{self.layout.format}.{VERSION} {stats.digest}" if stats else self.layout.format

    def write(
        self,
        pool: Halves,
        addresses: Integers,
        heads: Integers | int,
        keys: Floats,
        values: Floats,
        positions: Integers,
    ) -> NDArray[np.bool_]:
        """Keys and values are [addresses, head_dim]. Returns whether each row was in range."""
        sides, rows, stats = self._sides(pool), _rows(addresses), self._stats
        is_in_range: NDArray[np.bool_] = np.maximum(np.abs(keys), np.abs(values)).max(axis=1) <= _HALF_MAX
        keys, values = keys.clip(-_HALF_MAX, _HALF_MAX), values.clip(-_HALF_MAX, _HALF_MAX)
        if not stats:
            sides[0].codes[rows], sides[1].codes[rows] = keys, values
            return is_in_range
        anchors, (key_bits, value_bits) = anchors_of(positions), self.layout.bits
        keys = (keys - stats.key_centres(heads, anchors)) * _of(stats.key_scales, heads)
        values = (values - _of(stats.value_means, heads)) * _of(stats.value_scales, heads)
        readers = stats.key_readers(heads, positions) @ self._rotation if key_bits == 4 else None
        has_fine = addresses % BLOCK_TOKENS < FINE_ROWS
        coded_keys = encode(keys @ self._rotation, key_bits, has_fine, readers)
        coded_keys.headers[:] |= anchors.astype(np.uint32) << ANCHOR_SHIFT
        coded_values = encode(values @ self._rotation, value_bits, has_fine)
        for side, coded, bits in zip(sides, (coded_keys, coded_values), self.layout.bits, strict=True):
            side.headers[rows] = coded.headers
            side.codes[rows] = coded.codes.reshape(len(addresses), *side.codes.shape[3:])
            side.fine[np.divmod(addresses[has_fine], BLOCK_TOKENS)] = coded.fine
            is_in_range &= grid_widths(coded.headers, bits) <= _HALF_MAX
        return is_in_range

    def read(
        self, pool: Halves, addresses: Integers, heads: Integers | int, first_row: int = 0
    ) -> tuple[Floats, Floats]:
        """One head's rows from `first_row` on, as attention sees them: keys and values, each [addresses, head_dim]."""
        return self._read(pool, addresses, heads, FINE_ROWS - first_row)

    def move(self, pool: Halves, sources: Integers, targets: Integers) -> None:
        """Copy rows as they are, all reads before all writes. Only fine codes can be lost, for want of room."""
        has_room = targets % BLOCK_TOKENS < FINE_ROWS
        pages, offsets = np.divmod(sources[has_room], BLOCK_TOKENS)
        for side in self._sides(pool):
            side.codes[_rows(targets)] = side.codes[_rows(sources)]
            if self.layout.is_quantized:
                side.headers[_rows(targets)] = side.headers[_rows(sources)]
                fine = np.where((offsets < FINE_ROWS)[:, None], side.fine[pages, offsets % FINE_ROWS], NO_FINE)
                side.fine[np.divmod(targets[has_room], BLOCK_TOKENS)] = fine

    def decode_block(self, block: Halves) -> tuple[Floats, Floats]:
        """A dense block's keys and values, each [layers, KV heads, BLOCK_TOKENS, head_dim], with all fine codes."""
        addresses = self._block_addresses
        keys, values = self._read(np.ascontiguousarray(block), addresses, addresses // BLOCK_TOKENS, len(addresses))
        shape = (*self.layout.shape[:2], BLOCK_TOKENS, self.layout.head_dim)
        return keys.reshape(shape), values.reshape(shape)

    def encode_block(self, keys: Floats, values: Floats, first_position: int) -> Halves:
        """The inverse of `decode_block`. A wrong position costs precision, and nothing else."""
        block, addresses = np.empty(self.layout.shape, np.float16), self._block_addresses
        heads, offsets = np.divmod(addresses, BLOCK_TOKENS)
        keys, values = (x.reshape(len(addresses), self.layout.head_dim) for x in (keys, values))
        self.write(block, addresses, heads, keys, values, first_position + offsets)
        return block

    def _read(self, pool: Halves, addresses: Integers, heads: Integers | int, num_fine: int) -> tuple[Floats, Floats]:
        sides, rows, stats = self._sides(pool), _rows(addresses), self._stats
        if not stats:
            return sides[0].codes[rows].astype(np.float32), sides[1].codes[rows].astype(np.float32)
        has_fine = (np.arange(len(addresses)) < num_fine) & (addresses % BLOCK_TOKENS < FINE_ROWS)

        def restore(side: _Side, bits: int) -> Floats:
            codes = side.codes[rows].reshape(len(addresses), self.layout.stored_dim * bits // 8)
            coded = Coded(side.headers[rows], codes, side.fine[np.divmod(addresses[has_fine], BLOCK_TOKENS)])
            return decode(coded, bits, has_fine) @ self._rotation.T

        keys, values = map(restore, sides, self.layout.bits)
        return (
            keys / _of(stats.key_scales, heads) + stats.key_centres(heads, sides[0].headers[rows] >> ANCHOR_SHIFT),
            values / _of(stats.value_scales, heads) + _of(stats.value_means, heads),
        )

    @property
    def _stats(self) -> ChannelStats | None:
        return self.stats if self.layout.is_quantized else None

    @property
    def _rotation(self) -> Floats:
        return rotation(self.layout.stored_dim)[: self.layout.head_dim]  # the padding is zero

    @property
    def _block_addresses(self) -> Integers:
        return np.arange(self.layout.num_layers * self.layout.num_kv_heads * BLOCK_TOKENS)

    def _sides(self, pool: Halves) -> tuple[_Side, _Side]:
        layout, quads = self.layout, BLOCK_TOKENS // 4
        if not pool.flags.c_contiguous:
            raise ValueError("the pool must be contiguous")
        pages: NDArray[Any] = pool.view(np.uint8).reshape(-1, layout.page_bytes)
        count, widths = len(pages), [layout.stored_dim * bits // 8 for bits in layout.bits]
        fine_widths = [width * (bits == 4) for width, bits in zip(widths, layout.bits, strict=True)]
        sizes = [2 * HEADER_BYTES * layout.is_quantized, *widths]
        ends = np.cumsum([BLOCK_TOKENS * size for size in sizes] + [FINE_ROWS * fine_widths[0]])
        headers, keys, values, fine_keys, fine_values = np.split(pages, ends, axis=1)
        if layout.is_quantized:
            keys = keys.reshape(count, -1, quads, 4, 4).transpose(0, 2, 3, 1, 4)
            values = values.reshape(count, quads, -1, 4).swapaxes(2, 3)
        else:
            keys = keys.view(np.float16).reshape(count, -1, quads, 4).transpose(0, 2, 3, 1)
            values = values.view(np.float16).reshape(count, quads, 4, -1)
        words = headers.view(np.uint32).reshape(count, 2, quads, 4 * layout.is_quantized)
        return (
            _Side(words[:, 0], keys, fine_keys.reshape(count, FINE_ROWS, fine_widths[0])),
            _Side(words[:, 1], values, fine_values.reshape(count, FINE_ROWS, fine_widths[1])),
        )


def _of(table: Floats, heads: Integers | int) -> Floats:
    return np.take(table.reshape(-1, table.shape[-1]), heads, axis=0)


def _rows(addresses: Integers) -> tuple[Integers, Integers, Integers]:
    return addresses // BLOCK_TOKENS, addresses % BLOCK_TOKENS // 4, addresses % 4
