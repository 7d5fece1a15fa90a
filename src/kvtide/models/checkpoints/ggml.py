"""GGML's tensor types. A row is a series of blocks, each with the codes and scales of 32 or 256 weights."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtide.models.checkpoints.codes import MXFP4, Codes, Scheme, unpack
from kvtide.models.checkpoints.stored import Extent, FileFloats, Indices, Stored
from kvtide.models.checkpoints.weight import Weight

Bytes = NDArray[np.uint8]
Fields = dict[str, Bytes]  # each field of some blocks: [blocks, its bytes], contiguous
Arrays = dict[str, NDArray[Any]]  # those of Codes, in any shape


class GgmlType(NamedTuple):
    name: str
    scheme: Scheme | str
    fields: dict[str, int]  # of a block, in order, with their bytes. The names are GGML's
    decode: Callable[[Fields], Arrays] | None = None  # all but the scales and offsets

    @property
    def block(self) -> int:
        return self.scheme.span if isinstance(self.scheme, Scheme) else 1

    @property
    def block_bytes(self) -> int:
        return sum(self.fields.values())


def weight(name: str, kind: GgmlType, shape: Sequence[int], path: Path, offset: int) -> Weight:
    """The caller has checked that a row is whole blocks, and that the file holds all rows."""
    *rows, columns = shape
    extent, count = Extent(path, offset, columns // kind.block * kind.block_bytes), math.prod(rows)
    if isinstance(kind.scheme, str):
        return Weight.whole(FileFloats(name, kind.scheme, count, extent), *rows)
    return Weight.whole(_Blocks(name, kind, count, extent), *rows)


class _Blocks(Stored):
    scheme: Scheme

    def __init__(self, name: str, kind: GgmlType, num_rows: int, extent: Extent) -> None:
        assert isinstance(kind.scheme, Scheme)
        assert kind.decode
        self.name, self.scheme, self.num_rows, self.row_bytes = name, kind.scheme, num_rows, extent.row_bytes
        self.columns = extent.row_bytes // kind.block_bytes * kind.block
        self._extent, self._decode, self._sizes = extent, kind.decode, kind.fields
        self._block = np.dtype([(field, f"V{size}") for field, size in kind.fields.items()])

    def read(self, rows: Indices) -> Codes:
        # NumPy is slow over short strides. It copies a field as one item, and all else then runs over long arrays.
        blocks = self._extent.read(rows).reshape(-1).view(self._block)
        fields = {name: blocks[name].copy().view(np.uint8).reshape(-1, size) for name, size in self._sizes.items()}
        arrays = self._decode(fields) | {"scales": fields["d"].view(self.scheme.scale_type)}
        if "dmin" in fields:
            arrays["offsets"] = fields["dmin"].view(np.float16)
        elif "m" in fields:  # it is added, so the sign bit turns
            arrays["offsets"] = (fields["m"].view(np.uint16) ^ 0x8000).view(np.float16)
        return Codes(self.scheme, **{name: array.reshape(len(rows), -1) for name, array in arrays.items()})


def _q4(fields: Fields) -> Arrays:
    return {"codes": unpack(fields["qs"], 4, 16)}


def _q5(fields: Fields) -> Arrays:
    codes, high = unpack(fields["qs"], 4, 16), np.unpackbits(fields["qh"].reshape(-1), bitorder="little")
    high *= 16
    codes |= high
    return {"codes": codes}


def _q8(fields: Fields) -> Arrays:
    fields["qs"] ^= 128
    return {"codes": fields["qs"]}


def _q2_k(fields: Fields) -> Arrays:
    both = fields["scales"]
    return {"codes": unpack(fields["qs"], 2, 32), "factors": (both & 15).view(np.int8), "offset_factors": both >> 4}


def _q3_k(fields: Fields) -> Arrays:
    codes = unpack(fields["qs"], 2, 32)
    codes |= unpack(fields["hmask"], 1, 32, shift=2)
    factors = unpack(fields["scales_l"], 4, 8) | unpack(fields["scales_h"], 2, 4, shift=4)
    return {"codes": codes, "factors": factors.view(np.int8) - 32}


def _q4_k(fields: Fields) -> Arrays:
    """Q5_K too. The last four groups' factors have their top two bits above the first four's."""
    codes = unpack(fields["qs"], 4, 32)
    if "qh" in fields:
        codes |= unpack(fields["qh"], 1, 32, shift=4)
    arrays: Arrays = {"codes": codes}
    *firsts, lasts = fields["scales"].view("<u4").T
    for name, dtype, first, last in zip(
        ("factors", "offset_factors"), (np.int8, np.uint8), firsts, (lasts, lasts >> 4), strict=True
    ):
        words = np.empty((len(first), 2), "<u4")
        words[:, 0], words[:, 1] = first & 0x3F3F3F3F, last & 0x0F0F0F0F | first >> 2 & 0x30303030
        arrays[name] = words.view(dtype)
    return arrays


def _q6_k(fields: Fields) -> Arrays:
    codes = unpack(fields["ql"], 4, 64)
    codes |= unpack(fields["qh"], 2, 32, shift=4)
    return {"codes": codes, "factors": fields["scales"].view(np.int8)}


def _iq4_xs(fields: Fields) -> Arrays:
    factors = unpack(fields["scales_l"], 4) | unpack(fields["scales_h"], 2, shift=4)
    return _q4(fields) | {"factors": factors.view(np.int8) - 32}


def _small(bits: int, **rest: Any) -> Scheme:
    return Scheme(bits, 32, 32, "float16", **rest)


def _large(bits: int, group: int, **rest: Any) -> Scheme:
    return Scheme(bits, group, 256, "float16", has_factors=True, **rest)


_K_SCALES = {"d": 2, "dmin": 2, "scales": 12}
TYPES = {
    0: GgmlType("F32", "float32", {"value": 4}),
    1: GgmlType("F16", "float16", {"value": 2}),
    30: GgmlType("BF16", "bfloat16", {"value": 2}),
    2: GgmlType("Q4_0", _small(4, zero=8), {"d": 2, "qs": 16}, _q4),
    3: GgmlType("Q4_1", _small(4, has_offsets=True), {"d": 2, "m": 2, "qs": 16}, _q4),
    6: GgmlType("Q5_0", _small(5, zero=16), {"d": 2, "qh": 4, "qs": 16}, _q5),
    7: GgmlType("Q5_1", _small(5, has_offsets=True), {"d": 2, "m": 2, "qh": 4, "qs": 16}, _q5),
    8: GgmlType("Q8_0", _small(8, zero=128), {"d": 2, "qs": 32}, _q8),
    10: GgmlType("Q2_K", _large(2, 16, has_offsets=True), {"scales": 16, "qs": 64, "d": 2, "dmin": 2}, _q2_k),
    11: GgmlType("Q3_K", _large(3, 16, zero=4), {"hmask": 32, "qs": 64, "scales_l": 8, "scales_h": 4, "d": 2}, _q3_k),
    12: GgmlType("Q4_K", _large(4, 32, has_offsets=True), _K_SCALES | {"qs": 128}, _q4_k),
    13: GgmlType("Q5_K", _large(5, 32, has_offsets=True), _K_SCALES | {"qh": 32, "qs": 128}, _q4_k),
    14: GgmlType("Q6_K", _large(6, 16, zero=32), {"ql": 128, "qh": 64, "scales": 16, "d": 2}, _q6_k),
    20: GgmlType("IQ4_NL", _small(4, levels="iq4"), {"d": 2, "qs": 16}, _q4),
    23: GgmlType("IQ4_XS", _large(4, 32, levels="iq4"), {"d": 2, "scales_h": 2, "scales_l": 4, "qs": 128}, _iq4_xs),
    39: GgmlType("MXFP4", MXFP4, {"d": 1, "qs": 16}, _q4),
}  # fmt: skip
BY_NAME = {kind.name: kind for kind in TYPES.values()}
NAMES = {number: kind.name for number, kind in TYPES.items()} | {
    9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S",
    24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4",
    41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3",
}  # fmt: skip
