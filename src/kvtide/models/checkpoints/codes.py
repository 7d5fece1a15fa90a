"""Quantized weights in one form, whatever file they are from. Reading a file into it changes no value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kvtide.contract.step import Floats

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Scheme:
    """With w a weight, each array read at the group or the span that w lies in, and an absent factor as 1:

    w = scale * factor * (level[code] - zero) - offset * offset_factor
    """

    bits: int  # of a code
    group: int  # columns that share a factor, an offset factor and a zero
    span: int  # columns that share a scale and an offset: a multiple of the group. A row's last of each may be short
    scale_type: str  # of scales and offsets: float16, bfloat16, float32 or float8_e8m0fnu
    levels: Literal["integer", "iq4", "e2m1", "e4m3"] = "integer"
    zero: int = 0  # unless each group has its own
    has_zeros: bool = False
    has_factors: bool = False  # with offsets, it has offset factors too
    has_offsets: bool = False

    @property
    def table(self) -> Floats:
        """The level of each code."""
        codes = np.arange(2**self.bits, dtype=np.uint8)
        if self.levels in ("e2m1", "e4m3"):
            small = ml_dtypes.float4_e2m1fn if self.levels == "e2m1" else ml_dtypes.float8_e4m3fn
            return np.array(codes.view(small), np.float32)
        return np.array(_IQ4_LEVELS if self.levels == "iq4" else codes, np.float32)

    def row_bytes(self, columns: int) -> int:
        """With the codes packed, and a byte for each factor and zero."""
        groups, spans, terms = -(-columns // self.group), -(-columns // self.span), 1 + self.has_offsets
        small = groups * (self.has_zeros + self.has_factors * terms)
        return -(-columns * self.bits // 8) + small + spans * terms * int(np.dtype(self.scale_type).itemsize)


MXFP4 = Scheme(4, 32, 32, "float8_e8m0fnu", "e2m1")


class Codes(NamedTuple):
    """Some rows of a matrix, with a byte for each code. The arrays are C-contiguous."""

    scheme: Scheme
    codes: NDArray[np.uint8]  # [rows, columns]
    scales: NDArray[np.generic]  # [rows, spans]
    factors: NDArray[np.int8] | None = None  # [rows, groups]
    offsets: NDArray[np.generic] | None = None  # [rows, spans]
    offset_factors: NDArray[np.uint8] | None = None  # [rows, groups]
    zeros: NDArray[np.uint8] | None = None  # [rows, groups]

    @classmethod
    def join(cls, parts: Sequence["Codes"]) -> "Codes":
        """Rows of one scheme."""
        fields: Any = zip(*(part[1:] for part in parts), strict=True)
        arrays: list[Any] = [None if field[0] is None else np.concatenate(field) for field in fields]
        return cls(parts[0].scheme, *arrays)

    def take(self, rows: slice | NDArray[np.integer]) -> "Codes":
        arrays: list[Any] = [None if array is None else np.ascontiguousarray(array[rows]) for array in self[1:]]
        return Codes(self.scheme, *arrays)

    def floats(self) -> Floats:
        scheme, columns = self.scheme, self.codes.shape[1]

        def spread(array: NDArray[Any], width: int) -> Floats:
            return array.astype(np.float32).repeat(min(width, columns), axis=1)[:, :columns]

        def product(of_spans: NDArray[Any], of_groups: NDArray[Any] | None) -> Floats:
            if of_groups is None:
                return spread(of_spans, scheme.span)
            wide = of_spans.astype(np.float32).repeat(scheme.span // scheme.group, axis=1)
            return spread(wide[:, : of_groups.shape[1]] * of_groups, scheme.group)

        values = self.codes.astype(np.float32) if scheme.levels == "integer" else scheme.table.take(self.codes)
        values -= scheme.zero if self.zeros is None else spread(self.zeros, scheme.group)
        values *= product(self.scales, self.factors)
        if self.offsets is not None:
            values -= product(self.offsets, self.offset_factors)
        return values


def unpack(packed: NDArray[np.uint8], bits: int, width: int = 1, shift: int = 0) -> NDArray[np.uint8]:
    """A byte for each field of `bits` bits, moved `shift` bits up. `packed` is contiguous, and the result is flat.

    Each run of `width` bytes gives all its lowest fields, then all its next ones, and so on.
    """
    count, run = 8 // bits, np.dtype(f"V{width}")
    words = packed.reshape(-1).view(f"<u{math.gcd(packed.size, 8)}")  # shifts of single bytes are slower
    mask = int.from_bytes(bytes([2**bits - 1 << shift]) * words.itemsize)
    out, field = np.empty((packed.size // width, count), run), np.empty_like(words)
    for at in range(count):
        down = at * bits - shift
        moved = (np.right_shift if down > 0 else np.left_shift)(words, abs(down), out=field) if down else words
        out[:, at] = np.bitwise_and(moved, mask, out=field).view(run)
    return out.reshape(-1).view(np.uint8)
