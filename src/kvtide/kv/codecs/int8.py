"""About half the bytes: 8-bit integers, scaled within a page by channel for keys and by token for values."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.layout import BLOCK_TOKENS, BlockLayout
from kvtide.kv.codecs.base import Block
from kvtide.kv.codecs.halves import EXPONENT_GAP, Bits, widen

_LEVELS = 127
_MAX_FINITE = 0x7BFF  # the bits of 65504. Without their sign, a float16's bits sort as its magnitude does.
_EXPONENT, _FRACTION_OF_127 = 0x7C00, 0x03F0
_CHUNK_NUMBERS = 2**16  # so that temporaries stay in the processor's cache

Codes = NDArray[np.int8]


class Int8Codec:
    """Pages hold keys transposed, so for keys and values alike one scale covers a run of adjacent numbers."""

    name = identity = "int8"
    is_lossless = False
    min_batch = 1

    def __init__(self, layout: BlockLayout) -> None:
        self._layout = layout
        self._num_pages = layout.num_layers * layout.num_kv_heads
        self._peak_bytes = self._num_pages * (layout.head_dim + BLOCK_TOKENS) * 2
        self.max_payload_bytes = self._peak_bytes + layout.block_bytes // 2

    def encode(self, blocks: Sequence[Block], indices: Sequence[int]) -> list[memoryview]:
        return [self._encode(block) for block in blocks]

    def decode(self, payloads: Sequence[memoryview], indices: Sequence[int]) -> list[Block | None]:
        return [self._decode(payload) if len(payload) == self.max_payload_bytes else None for payload in payloads]

    def _encode(self, block: Block) -> memoryview:
        payload = np.empty(self.max_payload_bytes, np.uint8)
        for bits, peaks, codes in self._chunks(block, payload):
            peaks[:] = self._choose_peaks(_largest(bits)).reshape(peaks.shape)
            _quantize(bits, peaks, codes)
        return payload.data

    def _choose_peaks(self, largest: Bits) -> Bits:
        return largest

    def _decode(self, payload: memoryview) -> Block:
        block = np.empty(self._layout.shape, np.float16)
        for bits, peaks, codes in self._chunks(block, np.frombuffer(payload, np.uint8)):
            _restore(bits, peaks, codes)
        return block

    def _chunks(self, block: Block, payload: NDArray[np.uint8]) -> Iterator[tuple[Bits, Bits, Codes]]:
        """Matching views of the block [page, run, number], its runs' peaks [page, run] and its codes."""
        head_dim = self._layout.head_dim
        bits = block.view(np.int16).reshape(self._num_pages, 2, -1)
        peaks = payload[: self._peak_bytes].view(np.int16).reshape(self._num_pages, -1)
        codes = payload[self._peak_bytes :].view(np.int8).reshape(bits.shape)
        step = max(1, _CHUNK_NUMBERS // (head_dim * BLOCK_TOKENS))
        for start in range(0, self._num_pages, step):
            pages = slice(start, start + step)
            for half, half_peaks in enumerate((peaks[pages, :head_dim], peaks[pages, head_dim:])):
                shape = (*half_peaks.shape, -1)
                yield bits[pages, half].reshape(shape), half_peaks, codes[pages, half].reshape(shape)


class NestedInt8Codec(Int8Codec):
    """For rows that are decoded, moved to other pages and encoded again, in every turn of a conversation.

    Its steps are powers of two, so a coarser grid's points lie on every finer one. A number changes again only on a
    grid that is coarser than any before, and all its errors add up to less than one step of that.
    """

    def _choose_peaks(self, largest: Bits) -> Bits:
        raised: Bits = (largest + (0x03FF - _FRACTION_OF_127)) & _EXPONENT | _FRACTION_OF_127
        return raised.clip(max=_MAX_FINITE)


def _largest(bits: Bits) -> Bits:
    """The magnitude in each run, finite and above zero."""
    magnitudes = (bits & 0x7FFF).reshape(-1)
    largest = np.maximum.reduceat(magnitudes, np.arange(0, bits.size, bits.shape[-1]))  # quicker than max(axis=-1)
    return largest.clip(1, _MAX_FINITE)


def _quantize(bits: Bits, peaks: Bits, codes: Codes) -> None:
    numbers = widen(bits)
    numbers *= (_LEVELS / widen(peaks))[..., None]
    codes[:] = np.rint(numbers, out=numbers)


def _restore(bits: Bits, peaks: Bits, codes: Codes) -> None:
    numbers = codes.astype(np.float32)
    numbers *= (widen(peaks) / _LEVELS)[..., None]
    numbers *= 1 / EXPONENT_GAP
    wide = numbers.view(np.int32)
    wide += 1 << 12  # rounds to the nearest
    wide >>= 13
    np.bitwise_or(wide.astype(np.int16), codes.astype(np.int16) & ~0x7FFF, out=bits)
