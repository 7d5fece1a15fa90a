"""A tile of packed weights as float32, in registers. weights/packed.py has the layout."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

from dataclasses import dataclass
from functools import cache

import numpy as np
import triton
import triton.language as tl

from kvtide.backends.torch.weights.packed import STEP_BITS, plane_bits
from kvtide.models.checkpoints.codes import Scheme

DEPTH = tl.constexpr(STEP_BITS)  # columns of a tile: one step of the narrowest plane
_UNIT = tl.constexpr(2.0**-22)  # the most that one product can make of the least float32
# The levels plus 128, four to a word.
_IQ4 = tl.constexpr(tuple((Scheme(4, 1, 1, "float32", "iq4").table + 128).astype(np.uint8).view("<i4").tolist()))


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for. The rest of a scheme shows in which arrays there are, and in their types."""

    low_bits: int
    high_bits: int
    group: int
    span: int
    levels: str
    zero: int


@cache
def form_of(scheme: Scheme) -> Form:
    return Form(*plane_bits(scheme), scheme.group, scheme.span, scheme.levels, scheme.zero)


@triton.jit
def unpack(arrays, index, rows, start, num_rows, num_columns, F: tl.constexpr):
    """[rows, DEPTH] of the expert at `index`, from column `start`. What lies outside the run is some finite number."""
    at = index, rows, start, num_rows, num_columns
    weights = _spread(arrays.scales, at, F.span, True)
    if arrays.low is not None:
        if F.levels == "integer" and arrays.high is None:
            levels = _plane(arrays.low, at, F.low_bits, F.zero if arrays.zeros is None else 0)
            if arrays.zeros is not None:
                levels -= _spread(arrays.zeros, at, F.group, False).to(tl.float32) * _UNIT
            weights *= 1 / _UNIT
        else:
            codes = _plane(arrays.low, at, F.low_bits, None)
            if arrays.high is not None:
                codes |= _plane(arrays.high, at, F.high_bits, None) << F.low_bits
            levels = _levels(codes, F.zero if arrays.zeros is None else _spread(arrays.zeros, at, F.group, False), F)
        if arrays.offsets is not None:
            offsets = _spread(arrays.offsets, at, F.span, True)
        if arrays.factors is not None:
            factors = _spread(arrays.factors, at, F.group, False)
            if arrays.offsets is not None:
                HALF: tl.constexpr = arrays.factors.dtype.element_ty.primitive_bitwidth // 2
                offsets *= (factors & ((1 << HALF) - 1)).to(tl.float32)
                factors >>= HALF
            weights *= factors.to(tl.float32)
        weights = weights * levels if arrays.offsets is None else tl.fma(weights, levels, -offsets)
    return weights


@triton.jit
def _plane(words, at, BITS: tl.constexpr, ZERO: tl.constexpr):
    """Its codes. With a zero, they come as floats, less that, and times _UNIT."""
    index, rows, start, num_rows, num_columns = at
    WIDTH: tl.constexpr = DEPTH // BITS
    count, steps = tl.cdiv(num_columns, WIDTH), (tl.arange(0, BITS) + start // WIDTH)[None, :, None]
    words += index.to(tl.int64) * count * num_rows * 4
    places = (steps * num_rows + rows[:, None, None]) * 4 + tl.arange(0, 4)[None, None, :]
    found = tl.load(words + places, mask=(rows < num_rows)[:, None, None] & (steps < count), other=0)
    # Only through joins and constant shifts does Triton carry the product's layout back to the load.
    if ZERO is None:
        for halving in tl.static_range(5 - (BITS > 1) - (BITS > 2) - (BITS > 4)):
            found = tl.join(found, found >> (16 >> halving))
    else:
        found = _floats(tl.join(found, found >> 16), 0, BITS, BITS, ZERO)
    found = tl.permute(tl.reshape(found, [rows.shape[0], BITS, 4, 16 // BITS, 2]), [0, 1, 3, 2, 4])
    found = tl.reshape(found, [rows.shape[0], DEPTH])
    return found & ((1 << BITS) - 1) if ZERO is None else found


@triton.jit
def _floats(words, FIRST: tl.constexpr, STEP: tl.constexpr, BITS: tl.constexpr, ZERO: tl.constexpr):
    """The fields of each lower half that begin at bit FIRST and at every STEP after it, along new axes."""
    if STEP < 16:
        even = _floats(words, FIRST, 2 * STEP, BITS, ZERO)
        fields = tl.join(even, _floats(words, FIRST + STEP, 2 * STEP, BITS, ZERO))
    else:
        # Masked where it lies, a field is a subnormal float, which multiplies exactly and at full speed.
        tiny = (words & (((1 << BITS) - 1) << FIRST)).to(tl.float32, bitcast=True)
        fields = tl.fma(tiny, 2.0 ** (149 - FIRST) * _UNIT, -ZERO * _UNIT)
    return fields


@triton.jit
def _spread(array, at, WIDTH: tl.constexpr, IS_FLOAT: tl.constexpr):
    """For each weight, the number that it shares with WIDTH columns, as float32 or int32."""
    index, rows, start, num_rows, num_columns = at
    SAME: tl.constexpr = min(WIDTH & -WIDTH, DEPTH)  # columns that no edge between two numbers can part
    count, steps = tl.cdiv(num_columns, WIDTH), ((start + tl.arange(0, DEPTH // SAME) * SAME) // WIDTH)[None, :]
    array += index.to(tl.int64) * count * num_rows
    mask = (rows < num_rows)[:, None] & (steps < count)
    found = tl.load(array + steps * num_rows + rows[:, None], mask=mask, other=0.0)
    if not IS_FLOAT:
        found = found.to(tl.int32)
    elif found.dtype == tl.uint8:  # e8m0, whose least is a subnormal
        found = tl.maximum(found.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        found = found.to(tl.float32)
    # Equal, but for the layouts that Triton 3.7 then picks: these keep a tile of float32 out of shared memory.
    found = tl.reshape(found, [rows.shape[0], DEPTH // SAME, 1]) if SAME > 16 else found[:, :, None]
    return tl.reshape(tl.broadcast_to(found, [rows.shape[0], DEPTH // SAME, SAME]), [rows.shape[0], DEPTH])


@triton.jit
def _levels(codes, zeros, F: tl.constexpr):
    """Less the zeros."""
    BITS: tl.constexpr = 8 if F.levels == "iq4" else F.low_bits + F.high_bits
    # A small float's fields, moved to a float16's places, give its value but for the exponent's bias.
    if F.levels == "e4m3":
        levels = _as_half((codes & 127) << 7 | (codes & 128) << 8) * 256.0 - zeros
    elif F.levels == "e2m1":
        levels = _as_half((codes & 7) << 9 | (codes & 8) << 12) * 16384.0 - zeros
    else:
        if F.levels == "iq4":
            is_odd = (codes & 4) != 0
            words = tl.where(codes < 8, tl.where(is_odd, _IQ4[1], _IQ4[0]), tl.where(is_odd, _IQ4[3], _IQ4[2]))
            codes, zeros = words >> (codes & 3) * 8 & 255, zeros + 128
        # As the first bits of a fraction it gives 2 ** BITS + code. A conversion would run at an eighth of the speed.
        levels = (codes << (23 - BITS) | (127 + BITS) << 23).to(tl.float32, bitcast=True) - (zeros + (1 << BITS))
    return levels


@triton.jit
def _as_half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
