"""The keys and values of the calibration text. They wait in a file: a larger model's take many gigabytes."""

from collections.abc import Sequence
from typing import IO

import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS, FIRST_ROWS, BlockLayout
from kvtide.contract.step import Floats
from kvtide.kv.codecs.base import Block
from kvtide.kv.codecs.channels import Channels
from kvtide.kv.codecs.halves import Bits, sides, widen


class Samples:
    def __init__(self, file: IO[bytes], layout: BlockLayout, frequencies: Floats) -> None:
        self.layout = layout
        self.frequencies = frequencies
        self.num_pages = layout.num_layers * layout.num_kv_heads
        self._file = file
        self._indices: list[int] = []  # of each block in its passage

    def add(self, blocks: Sequence[Block]) -> range:
        """Take a passage's blocks, and return their numbers here."""
        self._file.writelines(block.tobytes() for block in blocks)
        self._indices += range(len(blocks))
        return range(len(self._indices) - len(blocks), len(self._indices))

    def rows(self, blocks: range) -> Floats:
        """As attention reads them: [layers, KV heads, 2, rows, head_dim]."""
        rows = np.concatenate([np.stack(sides(self._read(at, range(self.num_pages))), axis=1) for at in blocks], axis=2)
        return widen(rows).reshape(self.layout.num_layers, -1, *rows.shape[1:])

    def channels(self, pages: range) -> Floats:
        """As the codec sees them: [pages, 2, head_dim, tokens], without the rows that it keeps exact."""
        bits = np.stack([self._read(block, pages) for block in range(len(self._indices))])
        positions = np.add.outer(np.multiply(self._indices, BLOCK_TOKENS), np.arange(BLOCK_TOKENS)).reshape(-1)
        numbers = Channels(self.frequencies, self._indices).read(bits, slice(pages.start, pages.stop))
        return numbers.compress(positions >= FIRST_ROWS, axis=-1)

    def _read(self, block: int, pages: range) -> Bits:
        self._file.seek(block * self.layout.block_bytes + pages.start * self.layout.page_bytes)
        return np.frombuffer(self._file.read(len(pages) * self.layout.page_bytes), np.int16).reshape(len(pages), 2, -1)
