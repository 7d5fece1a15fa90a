"""Float16 pages, to float32 and back. NumPy converts one number at a time, but shifts whole arrays at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import Floats

Bits = NDArray[np.int16]  # of float16 numbers

HALF_MAX = 65504.0
# A float16's bits, moved up by 13, are a float32 that is smaller by exactly this factor.
EXPONENT_GAP = np.float32(2.0**112)
_STEP_SHIFT = 7


def sides(pages: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Views of the keys and the values of [..., 2, page's half], each as [..., BLOCK_TOKENS, head_dim]."""
    keys = pages[..., 0, :].reshape(*pages.shape[:-2], -1, BLOCK_TOKENS).swapaxes(-1, -2)
    return keys, pages[..., 1, :].reshape(keys.shape)


def widen(bits: Bits) -> Floats:
    """Infinities and NaN become finite numbers beyond HALF_MAX."""
    wide = bits.astype(np.int32, order="C")
    wide <<= 13
    wide &= ~0x70000000  # keeps one copy of the sign
    numbers = wide.view(np.float32)
    numbers *= EXPONENT_GAP
    return numbers


def narrow(numbers: Floats) -> Bits:
    """The nearest finite float16. Overwrites `numbers`."""
    signs = np.signbit(numbers).astype(np.int16)
    signs <<= 15
    np.abs(numbers, out=numbers)
    np.minimum(numbers, HALF_MAX, out=numbers)
    numbers *= 1 / EXPONENT_GAP
    wide = numbers.view(np.int32)
    wide += 1 << 12
    wide >>= 13
    signs |= wide.astype(np.int16)
    return signs


def step_codes(sizes: Floats) -> NDArray[np.uint8]:
    """The least steps that are no smaller, as a float16's exponent and the first three bits of its fraction."""
    return ((narrow(sizes.copy()) + (1 << _STEP_SHIFT) - 1) >> _STEP_SHIFT).astype(np.uint8)


def step_sizes(codes: NDArray[np.uint8]) -> Floats:
    """Never zero."""
    return widen(np.maximum(codes.astype(np.int16) << _STEP_SHIFT, 1))
