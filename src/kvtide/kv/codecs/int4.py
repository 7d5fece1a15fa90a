"""At most four bits a number, spread over the range that its channel has within the block."""

from typing import NamedTuple

import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS, BlockLayout
from kvtide.contract.step import Floats
from kvtide.kv.codecs import entropy
from kvtide.kv.codecs.channels import Channels
from kvtide.kv.codecs.entropy import Octets
from kvtide.kv.codecs.framed import FramedCodec, Marks, by_block
from kvtide.kv.codecs.halves import Bits, narrow, step_codes, step_sizes, widen

VERSION = 1
_LEVELS = (3, 4, 5, 6, 7, 8, 10, 13, 16)  # by quality


class _Body(NamedTuple):
    """By [page, side, channel]."""

    middles: Bits
    steps: Octets
    codes: Octets  # and by token


class Int4Codec(FramedCodec[_Body]):
    name = "int4"

    def __init__(self, layout: BlockLayout, frequencies: Floats, quality: int) -> None:
        self._num_channels = layout.block_bytes // 2 // BLOCK_TOKENS
        self._top = _LEVELS[quality - 1] - 1
        body_bytes = self._num_channels * (3 + BLOCK_TOKENS // 2)
        super().__init__(layout, frequencies, f"int4.{VERSION} quality {quality}", body_bytes)

    def _encode(self, bits: Bits, channels: Channels, is_exact: Marks) -> list[list[Octets]]:
        middles, steps = np.empty((len(bits), *self._shape), np.int16), np.empty((len(bits), *self._shape), np.uint8)
        codes = np.empty((*steps.shape, BLOCK_TOKENS), np.uint8)
        for pages in channels.chunks(self._num_pages):
            runs = by_block(channels.read(bits[:, pages], pages), is_exact)
            by_token = np.ascontiguousarray(np.moveaxis(runs, -1, 0))  # NumPy is slow along a short last axis
            low, high = by_token.min(axis=0), by_token.max(axis=0)
            middles[:, pages] = narrow((low + high) / 2)
            middle = widen(middles[:, pages])
            # The extremes may lie a little beyond the outer levels: all other numbers gain by the smaller step.
            steps[:, pages] = step_codes(2 * np.maximum(high - middle, middle - low) / (self._top + 0.75))
            runs -= middle[..., None]
            runs /= step_sizes(steps[:, pages])[..., None]
            runs += (self._top + 1) / 2
            codes[:, pages] = runs.clip(0, self._top, out=runs)
        return [[*entropy.planes(a), b, entropy.pair(c)] for a, b, c in zip(middles, steps, codes, strict=True)]

    def _parse(self, data: Octets) -> _Body:
        if len(data) != self._max_body_bytes:
            raise ValueError("the body has a wrong size")
        middles, steps, codes = np.split(data, [2 * self._num_channels, 3 * self._num_channels])
        shape = self._shape
        return _Body(
            entropy.from_planes(middles).reshape(shape), steps.reshape(shape), entropy.unpair(codes).reshape(*shape, -1)
        )

    def _restore(self, bodies: list[_Body], channels: Channels, bits: Bits) -> None:
        middles, steps, codes = (np.stack(part, axis=3) for part in zip(*bodies, strict=True))
        sizes = step_sizes(steps)[..., None]
        lows = widen(middles)[..., None] - sizes * (self._top / 2)
        for pages in channels.chunks(self._num_pages):
            runs = codes[pages].astype(np.float32)
            runs *= sizes[pages]
            runs += lows[pages]
            channels.write(runs.reshape(*runs.shape[:3], -1), bits[:, pages], pages)
