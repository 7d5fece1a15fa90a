"""GPTQ and AWQ, which store a matrix as [in, out]. A few rows lie all over its tensors, so they are read whole."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvtide.models.checkpoints.codes import Scheme
from kvtide.models.checkpoints.quantized.module import Module, Parts, rows_of, unpack_stream, words_for
from kvtide.models.checkpoints.stored import Entry, Indices, Whole
from kvtide.models.checkpoints.weight import Weight

_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # of eight rows' codes in a word
_TILE = 16  # rows that are transposed at once: their cache lines stay at hand


class _ByColumn:
    def owner(self, name: str, entry: Entry) -> tuple[str, str] | None:
        stem = name.removesuffix("qweight")
        return (f"{stem}weight", stem) if name.endswith(".qweight") else None


@dataclass(frozen=True)
class Gptq(_ByColumn):
    bits: tuple[int, ...]
    groups: tuple[int, ...]
    is_symmetric: bool
    zeros_less_one: bool  # the first version of the format

    def weight(self, name: str, parts: Parts) -> Weight:
        packed, scales, zeros = parts.codes(["I32"], [2]), parts.take("scales"), parts.take("qzeros", ["I32"])
        words, rows = packed.shape
        if scales.shape[1:] != (rows,):
            raise parts.mismatch(f"{parts.stem}scales")
        bits = next((bits for bits in self.bits if zeros.shape == (scales.shape[0], words_for(rows, bits))), 0)
        if not bits:
            raise parts.mismatch(f"{parts.stem}qzeros")
        columns = words * 32 // bits
        group = parts.width("scales", columns, scales.shape[0], self.groups)
        zero = 2 ** (bits - 1) * self.is_symmetric
        scheme = Scheme(bits, group, group, scales.float_type, zero=zero, has_zeros=not self.is_symmetric)
        codes, steps = _transposed(packed), _transposed(scales)
        points = [] if self.is_symmetric else [Whole(lambda: _transpose(self._zeros(zeros.read(), bits)[:, :rows]))]
        module = Module(
            name,
            scheme,
            rows,
            columns,
            lambda some: unpack_stream(rows_of(codes)(some), bits),
            rows_of(steps),
            rows_of(points[0]) if points else None,
            parts.take("g_idx", ["I32", "I64"], (columns,)) if parts.has("g_idx") else None,
            (codes, steps, *points),
        )
        return Weight.whole(module, rows)

    def _zeros(self, words: NDArray[np.int32], bits: int) -> NDArray[np.uint8]:
        if not self.zeros_less_one:
            return unpack_stream(words, bits)
        if bits == 3:
            return (unpack_stream(words, bits) + 1 & 7).astype(np.uint8)
        # GPTQModel subtracts from whole words, so a zero of 0 has borrowed from the next.
        return unpack_stream(words.view(np.uint32) + 0xFFFFFFFF // (2**bits - 1), bits)


@dataclass(frozen=True)
class Awq(_ByColumn):
    groups: tuple[int, ...]

    def weight(self, name: str, parts: Parts) -> Weight:
        packed, scales = parts.codes(["I32"], [2]), parts.take("scales")
        columns, rows = packed.shape[0], 8 * packed.shape[1]
        if scales.shape[1:] != (rows,):
            raise parts.mismatch(f"{parts.stem}scales")
        group = parts.width("scales", columns, scales.shape[0], self.groups)
        wholes = codes, steps, zeros = tuple(
            map(_transposed, (packed, scales, parts.take("qzeros", ["I32"], (scales.shape[0], rows // 8))))
        )
        scheme = Scheme(4, group, group, scales.float_type, has_zeros=True)
        module = Module(
            name,
            scheme,
            rows,
            columns,
            lambda some: _awq_rows(codes.get(), some),
            rows_of(steps),
            lambda some: _awq_rows(zeros.get(), some),
            wholes=wholes,
        )
        return Weight.whole(module, rows)


def _awq_rows(words: NDArray[np.int32], rows: Indices) -> NDArray[np.uint8]:
    places = _AWQ_PLACES[rows % 8]
    codes: NDArray[np.uint8] = words.view(np.uint8).reshape(*words.shape, 4)[rows // 8, :, places // 2]
    codes >>= (places % 2 * 4).astype(np.uint8)[:, None]
    codes &= 15
    return np.ascontiguousarray(codes)


def _transposed(entry: Entry) -> Whole:
    return Whole(lambda: _transpose(entry.read()))


def _transpose(array: NDArray[Any]) -> NDArray[Any]:
    out = np.empty(array.shape[::-1], array.dtype)
    for at in range(0, len(array), _TILE):
        out[:, at : at + _TILE] = array[at : at + _TILE].T
    return out
