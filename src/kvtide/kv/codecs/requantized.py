"""A lossy codec over a quantized pool."""

from collections.abc import Callable, Sequence

import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.pages import Pages
from kvtide.kv.codecs.base import Block, Codec
from kvtide.kv.codecs.halves import narrow, sides, widen

Quantizer = Callable[[Block, int], Block]  # of a float16 pool's block, and the position of its first token


class Requantized:
    """Shows the codec each block as a float16 pool would hold it, and quantizes what comes back."""

    def __init__(self, codec: Codec, pages: Pages, quantizer: Quantizer | None = None) -> None:
        self.name, self.identity, self.is_lossless = codec.name, codec.identity, False
        self.max_payload_bytes, self.min_batch = codec.max_payload_bytes, codec.min_batch
        self._codec = codec
        self._pages = pages
        self._quantize = quantizer or self._quantize_in_numpy

    def encode(self, blocks: Sequence[Block], indices: Sequence[int]) -> list[memoryview]:
        return self._codec.encode([self._expand(block) for block in blocks], indices)

    def decode(self, payloads: Sequence[memoryview], indices: Sequence[int]) -> list[Block | None]:
        decoded = zip(self._codec.decode(payloads, indices), indices, strict=True)
        return [None if block is None else self._quantize(block, index * BLOCK_TOKENS) for block, index in decoded]

    def _expand(self, block: Block) -> Block:
        keys, values = self._pages.decode_block(block)
        halves = [half.reshape(*block.shape[:2], -1) for half in (keys.swapaxes(2, 3), values)]
        return narrow(np.stack(halves, axis=2)).view(np.float16)

    def _quantize_in_numpy(self, block: Block, first_position: int) -> Block:
        return self._pages.encode_block(*sides(widen(block.view(np.int16))), first_position)
