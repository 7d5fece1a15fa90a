"""compressed-tensors, FP8 and MXFP4, which store a matrix as [out, in], or experts as [experts, out, in]."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvtide.models.checkpoints.codes import MXFP4, Scheme
from kvtide.models.checkpoints.quantized.module import Module, Parts, Read, unpack_stream, words_for
from kvtide.models.checkpoints.stored import FLOAT_TYPES, Entry, Indices, Whole
from kvtide.models.checkpoints.weight import Weight


@dataclass(frozen=True)
class Scaled:
    """Bytes of int8 or e4m3, or integers packed in words, with a scale for each tile of rows and columns."""

    bits: tuple[int, ...]  # that packed integers may have
    heights: tuple[int, ...]  # that a tile may have, beside one row and all of them
    widths: tuple[int, ...]
    is_asymmetric: bool = False  # in every module

    def owner(self, name: str, entry: Entry) -> tuple[str, str] | None:
        if name.endswith("_packed"):
            return (name.removesuffix("_packed"),) * 2
        return (name, name) if entry.dtype in ("I8", "F8_E4M3") and not name.endswith("_zero_point") else None

    def weight(self, name: str, parts: Parts) -> Weight:
        is_packed = parts.name != name
        stored = parts.codes(["I32"] if is_packed else ["I8", "F8_E4M3"], [2, 3])
        *rows, columns = stored.shape
        bits, is_float = 8, stored.dtype == "F8_E4M3"
        if is_packed:
            bits, columns = self._packing(parts, stored)
        suffix = "_scale_inv" if parts.has("_scale_inv") else "_scale"  # both multiply, whatever the name says
        scales = parts.take(suffix, [*FLOAT_TYPES, "F8_E8M0"])
        tiles = _count_tiles(scales.shape, rows[:-1])
        if not tiles:
            raise parts.mismatch(parts.stem + suffix)
        height = parts.width(suffix, rows[-1], tiles[0], (1, *self.heights))
        width = parts.width(suffix, columns, tiles[1], self.widths)
        scale_type = "float32" if scales.dtype == "F8_E8M0" else scales.float_type
        scheme = Scheme(
            bits, width, width, scale_type, "e4m3" if is_float else "integer", 0 if is_float else 2**bits // 2
        )

        def by_tile(whole: Whole) -> Read:
            return lambda some: whole.get().reshape(-1, *tiles)[some // rows[-1], some % rows[-1] // height]

        def codes(some: Indices) -> NDArray[np.uint8]:
            found = stored.extent.read(some)
            return unpack_stream(found, bits) if is_packed or is_float else found ^ np.uint8(128)

        wholes = [Whole(lambda: scales.read().astype(scale_type, copy=False))]
        if not is_float and (self.is_asymmetric or parts.has("_zero_point")):
            scheme = replace(scheme, zero=0, has_zeros=True)
            wholes.append(_zero_points(parts, scales, tiles[0], bits))
        groups = parts.take("_g_idx", ["I32", "I64"], (columns,)) if parts.has("_g_idx") else None
        steps, zeros = by_tile(wholes[0]), by_tile(wholes[1]) if scheme.has_zeros else None
        module = Module(name, scheme, math.prod(rows), columns, codes, steps, zeros, groups, tuple(wholes))
        return Weight.whole(module, *rows)

    def _packing(self, parts: Parts, stored: Entry) -> tuple[int, int]:
        """The bits of a code, and the columns."""
        *rows, columns = parts.take("_shape", ["I32", "I64"], (len(stored.shape),)).read().tolist()
        for bits in self.bits:
            if stored.shape == (*rows, words_for(columns, bits)):
                return bits, columns
        raise parts.mismatch(parts.name)


@dataclass(frozen=True)
class Mxfp4:
    """gpt-oss's experts: blocks of 16 bytes, the first of two codes in a byte's low bits."""

    def owner(self, name: str, entry: Entry) -> tuple[str, str] | None:
        return (name, name.removesuffix("blocks")) if name.endswith("_blocks") else None

    def weight(self, name: str, parts: Parts) -> Weight:
        blocks = parts.codes(["U8"], [4])
        *rows, count, size = blocks.shape
        if size != 16:
            raise parts.mismatch(name)
        codes, scales = blocks.extent._replace(row_bytes=count * size), parts.take("scales", ["U8"], (*rows, count))
        module = Module(
            name,
            MXFP4,
            math.prod(rows),
            count * MXFP4.group,
            lambda some: unpack_stream(codes.read(some), 4),
            lambda some: scales.extent.read(some).view(MXFP4.scale_type),
        )
        return Weight.whole(module, *rows)


def _count_tiles(shape: tuple[int, ...], experts: list[int]) -> tuple[int, ...] | None:
    """Down and across one matrix, from the shape of its scales."""
    if list(shape[: len(experts)]) != experts or len(shape) > len(experts) + 2:
        return None
    return (*shape[len(experts) :], 1, 1)[:2]


def _zero_points(parts: Parts, scales: Entry, down: int, bits: int) -> Whole:
    """In the order of the scales. They are signed bytes, or else packed like codes, but down each column."""
    entry = parts.take("_zero_point", ["I8", "I32"])
    is_packed = entry.dtype == "I32"
    expected = (*scales.shape[:-2], words_for(down, bits), *scales.shape[-1:]) if is_packed else scales.shape
    if entry.shape != expected:
        raise parts.mismatch(f"{parts.stem}_zero_point")

    def read() -> NDArray[Any]:
        if not is_packed:
            return entry.read().view(np.uint8) + np.uint8(2**bits // 2)
        words = entry.read().swapaxes(-1, -2)
        zeros = unpack_stream(words.reshape(-1, words.shape[-1]), bits)[:, :down]
        return zeros.reshape(*words.shape[:-1], down).swapaxes(-1, -2).copy()

    return Whole(read)
