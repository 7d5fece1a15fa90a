"""Only the numbers that stand out from their channel's mean within the block, and a bitmap of where they are."""

from typing import NamedTuple

import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS, BlockLayout
from kvtide.contract.step import Floats
from kvtide.kv.codecs import entropy
from kvtide.kv.codecs.channels import Channels
from kvtide.kv.codecs.entropy import Integers, Octets
from kvtide.kv.codecs.framed import FramedCodec, Marks, by_block
from kvtide.kv.codecs.halves import Bits, narrow, step_codes, step_sizes, widen

VERSION = 1
# By quality: what counts as significant, in mean deviations of a page's keys, or of its values.
_THRESHOLDS = (2.0, 1.4, 1.0, 0.7, 0.5, 0.35, 0.25, 0.18, 0.125)
_STEP = 1.5  # in thresholds: how finely a significant number is kept


class _Body(NamedTuple):
    means: Bits  # [page, side, channel]
    thresholds: Octets  # [page, side]
    levels: Integers  # [page, side, channel, token]; ±n is the nth step beyond the threshold


class SparseCodec(FramedCodec[_Body]):
    name = "sparse"

    def __init__(self, layout: BlockLayout, frequencies: Floats, quality: int) -> None:
        self._threshold = _THRESHOLDS[quality - 1]
        count, num_pages = layout.block_bytes // 2, layout.num_layers * layout.num_kv_heads
        self._ends = np.cumsum([2 * count // BLOCK_TOKENS, 2 * num_pages, count // 8]).tolist()
        body_bytes = self._ends[-1] + entropy.max_integer_bytes(count)
        super().__init__(layout, frequencies, f"sparse.{VERSION} quality {quality}", body_bytes)

    def _encode(self, bits: Bits, channels: Channels, is_exact: Marks) -> list[list[Octets]]:
        means = np.empty((len(bits), *self._shape), np.int16)
        thresholds, levels = np.empty(means.shape[:3], np.uint8), np.empty((*means.shape, BLOCK_TOKENS), np.int16)
        for pages in channels.chunks(self._num_pages):
            runs = by_block(channels.read(bits[:, pages], pages), is_exact)
            means[:, pages] = narrow(np.einsum("...t->...", runs) / BLOCK_TOKENS)
            runs -= widen(means[:, pages])[..., None]
            sizes = np.abs(runs)
            thresholds[:, pages] = step_codes(sizes.mean(axis=(3, 4)) * self._threshold)
            sizes /= _STEP * step_sizes(thresholds[:, pages])[..., None, None]
            sizes += 1 - 1 / _STEP
            levels[:, pages] = np.copysign(np.minimum(sizes, entropy.MAX_INTEGER), runs)  # towards zero
        return [_parts(_Body(*body)) for body in zip(means, thresholds, levels, strict=True)]

    def _parse(self, data: Octets) -> _Body:
        if len(data) < self._ends[-1]:
            raise ValueError("the body is too short")
        means, thresholds, bitmap, kept = np.split(data, self._ends)
        places = np.flatnonzero(np.unpackbits(bitmap).view(np.bool_))
        levels = np.zeros((*self._shape, BLOCK_TOKENS), np.int16)
        levels.reshape(-1)[places] = entropy.join_integers(kept, len(places))
        return _Body(entropy.from_planes(means).reshape(self._shape), thresholds.reshape(-1, 2), levels)

    def _restore(self, bodies: list[_Body], channels: Channels, bits: Bits) -> None:
        means = widen(np.stack([body.means for body in bodies], axis=3))[..., None]
        steps = _STEP * step_sizes(np.stack([body.thresholds for body in bodies], axis=2))[:, :, None, :, None]
        for pages in channels.chunks(self._num_pages):
            runs = np.stack([body.levels[pages] for body in bodies], axis=3).astype(np.float32)
            runs += runs.clip(-1, 1) * (1 / _STEP - 0.55)  # just below a step's middle: small numbers are likelier
            runs *= steps[pages]
            runs += means[pages]
            channels.write(runs.reshape(*runs.shape[:3], -1), bits[:, pages], pages)


def _parts(body: _Body) -> list[Octets]:
    is_kept = body.levels.reshape(-1) != 0
    kept = entropy.split_integers(body.levels.reshape(-1)[np.flatnonzero(is_kept)])
    return [*entropy.planes(body.means), body.thresholds, np.packbits(is_kept), *kept]
