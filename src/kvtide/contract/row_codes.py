"""Rows of numbers as 8-bit or 4-bit codes, each row with a header word that holds its step and its zero.

    bits 0-11   the step: a float32's lowest five exponent bits and highest seven fraction bits, from 2^-15 up
    bits 12-19  the zero: the code that means 0; for 4-bit codes, in sixteenths

A code means `(code - zero) * step`, and a fine code adds `(code - 8) * step / 16`. With B bytes to a 4-bit row, byte b
holds channel b in its low half and channel B + b in its high half.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]

STEP_BITS, ZERO_BITS = 12, 8
NO_FINE = 0x88

# A 4-bit row tries these (factor on the step, shift in steps) on the grid that just spans it.
GRID_TRIALS = ((1.0, 0.0), (0.96, 0.3), (0.96, -0.3), (0.94, 0.0))
SHAPING_ROUNDS = (1.0, 0.7, 0.7, 0.7)  # how much of the error along the reader each round pushes back
READER_WEIGHT = 40  # how much more that error counts

_MAX_STEP = (1 << STEP_BITS) - 1
_STEP_SHIFT, _STEP_BIAS = 16, 112 << 23


class Coded(NamedTuple):
    headers: Words
    codes: Bytes
    fine: Bytes  # of the rows that have them; no bytes wide for 8-bit codes


def encode(x: Floats, bits: int, has_fine: NDArray[np.bool_], readers: Floats | None = None) -> Coded:
    """`readers` are the directions, one a row, along which an error costs most."""
    x = np.nan_to_num(x.astype(np.float32, copy=False))
    low, high = x.min(axis=1, keepdims=True, initial=0), x.max(axis=1, keepdims=True, initial=0)
    steps = _step_codes((high - low) / (254 if bits == 8 else 15), (1 << _STEP_SHIFT) - 1)
    sizes = _step_sizes(steps)
    # A 4-bit code and its fine code are the halves of an 8-bit one.
    inverses = (256 >> bits) / sizes
    zeros = np.rint(-low * inverses).clip(0, 255)
    whole = np.rint(x * inverses + zeros + 8 * (bits == 4)).clip(0, 255).astype(np.uint8)
    if bits == 8:
        return Coded(_headers(steps, zeros), whole, whole[has_fine, :0])
    codes, factors, fitted_zeros = _fit(x / sizes, zeros / 16, readers)
    keeps = has_fine[:, None]
    steps = np.where(keeps, steps, _step_codes(sizes * factors, 1 << _STEP_SHIFT - 1))
    headers = _headers(steps, np.where(keeps, zeros, fitted_zeros))
    return Coded(headers, _pack(np.where(keeps, whole >> 4, codes.astype(np.uint8))), _pack(whole[has_fine] & 15))


def decode(coded: Coded, bits: int, has_fine: NDArray[np.bool_]) -> Floats:
    headers = coded.headers[:, None]
    zeros = (headers >> STEP_BITS & 255).astype(np.float32)
    if bits == 8:
        levels = coded.codes - zeros
    else:
        levels = _unpack(coded.codes) - zeros / 16
        levels[has_fine] += (_unpack(coded.fine) - 8) / 16
    return np.asarray(levels * _step_sizes(headers & _MAX_STEP), np.float32)


def grid_widths(headers: Words, bits: int) -> Floats:
    """What each row's codes span."""
    return _step_sizes(headers & _MAX_STEP) * (1 << bits)


def _fit(x: Floats, zeros: Floats, readers: Floats | None) -> tuple[Floats, Floats, Floats]:
    """Better 4-bit codes than the nearest, with a factor on the step and a zero. `x` is in steps."""

    def nearest(targets: NDArray[Any]) -> Floats:
        return np.asarray(np.rint(targets).clip(0, 15), np.float32)

    def dot(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(np.einsum("rc,rc->r", first, second)[:, None])

    # To clip the extremes a little often serves the other channels better.
    least, targets = np.full_like(zeros, np.inf), x
    factors = np.ones_like(zeros)
    for factor, shift in GRID_TRIALS:
        trial = (x + (zeros - 7.5 - shift)) / factor + 7.5
        misses = nearest(trial) - trial
        error = dot(misses, misses) * factor**2
        targets, factors = np.where(error < least, trial, targets), np.where(error < least, factor, factors)
        least = np.minimum(error, least)
    codes = nearest(targets)

    # Channels near a boundary can round either way at little cost: they round so that the reader's errors cancel.
    if readers is not None:
        unit = readers / np.sqrt(dot(readers, readers) + 1e-30)
        least, push, along = np.full_like(zeros, np.inf), np.zeros_like(zeros), np.zeros_like(zeros)
        for share in (0, *SHAPING_ROUNDS):
            push -= share * along
            trial = nearest(targets + push * unit)
            misses = trial - targets
            along = dot(misses, unit)
            error = dot(misses, misses) + READER_WEIGHT * along * along
            codes, least = np.where(error < least, trial, codes), np.minimum(error, least)

    # Clipping shrinks a row, and so its highest scores. This step leaves no error along the row itself.
    zeros = np.rint((codes - x / factors).mean(axis=1, keepdims=True) * 16).clip(0, 255)
    factors = (dot(x, x) + 1e-6) / np.maximum(dot(x, codes - zeros / 16), 1e-6)
    return codes, factors.clip(0.8, 1.2), zeros


def _step_codes(sizes: NDArray[Any], rounding: int) -> NDArray[np.int32]:
    bits = sizes.astype(np.float32).view(np.int32)
    return np.asarray(np.clip((bits - _STEP_BIAS + rounding) >> _STEP_SHIFT, 0, _MAX_STEP), np.int32)


def _step_sizes(codes: NDArray[Any]) -> Floats:
    return ((codes.astype(np.int32) << _STEP_SHIFT) + _STEP_BIAS).view(np.float32)


def _headers(steps: NDArray[Any], zeros: NDArray[Any]) -> Words:
    return np.asarray(steps.astype(np.uint32) | zeros.astype(np.uint32) << STEP_BITS, np.uint32).ravel()


def _pack(codes: NDArray[Any]) -> Bytes:
    low, high = np.split(codes, 2, axis=1)
    return np.asarray(low | high << 4)


def _unpack(codes: Bytes) -> Floats:
    return np.concatenate([codes & 15, codes >> 4], axis=1).astype(np.float32)
