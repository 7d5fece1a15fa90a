"""Float16 blocks as the numbers that compress: one run of tokens for each channel, with RoPE undone.

After RoPE a key channel swings with its token's position. Before it, the channel stays near a mean of its own.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import Floats
from kvtide.kv.codecs.halves import Bits, narrow, sides, widen

_CHUNK_NUMBERS = 2**17  # so that temporaries stay in the processor's cache


class Channels:
    """Converts between some blocks' `bits` [blocks, pages, 2, page's half] and numbers [pages, 2, head_dim, tokens]."""

    def __init__(self, frequencies: Floats, indices: Sequence[int]) -> None:
        """`frequencies` are RoPE's for each page, [pages, head_dim / 2], or one row for all."""
        positions = np.add.outer(np.multiply(indices, BLOCK_TOKENS), np.arange(BLOCK_TOKENS)).reshape(-1)
        ropes, rope_of_page = np.unique(np.atleast_2d(frequencies), axis=0, return_inverse=True)
        angles = ropes[:, :, None] * positions.astype(np.float32)
        self._cos, self._sin, self._rope_of_page = np.cos(angles), np.sin(angles), rope_of_page.reshape(-1)
        self._head_dim = 2 * ropes.shape[1]

    def chunks(self, num_pages: int) -> Iterator[slice]:
        """Runs of pages that are best converted at once."""
        step = max(1, _CHUNK_NUMBERS // (4 * self._cos[0].size))
        return (slice(start, min(start + step, num_pages)) for start in range(0, num_pages, step))

    def read(self, bits: Bits, pages: slice) -> Floats:
        """`pages` says which of a block's these are."""
        gathered = np.empty((bits.shape[1], 2, self._head_dim, len(bits), BLOCK_TOKENS), np.int16)
        gathered[:, 0], gathered[:, 1] = (side.transpose(1, 3, 0, 2) for side in sides(bits))
        numbers = widen(gathered).reshape(*gathered.shape[:3], -1)
        self.turn_back(numbers[:, 0], pages)
        return numbers

    def write(self, numbers: Floats, bits: Bits, pages: slice) -> None:
        """Overwrites `numbers`."""
        first, second = np.split(numbers[:, 0], 2, axis=1)
        self._turn(first, second, pages)
        gathered = narrow(numbers).reshape(*numbers.shape[:3], len(bits), BLOCK_TOKENS)
        keys, values = (side.transpose(1, 3, 0, 2) for side in sides(bits))
        keys[:], values[:] = gathered[:, 0], gathered[:, 1]

    def turn_back(self, keys: Floats, pages: slice) -> None:
        """Undo RoPE in [pages, head_dim, tokens]."""
        first, second = np.split(keys, 2, axis=1)
        self._turn(second, first, pages)

    def _turn(self, first: Floats, second: Floats, pages: slice) -> None:
        rope = self._rope_of_page[pages] if len(self._cos) > 1 else 0  # one table is not copied for each page
        cos, sin = self._cos[rope], self._sin[rope]
        crossed = first * sin
        first *= cos
        first -= second * sin
        second *= cos
        second += crossed
