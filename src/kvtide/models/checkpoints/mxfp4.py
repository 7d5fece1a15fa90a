"""MXFP4: blocks of 32 four-bit floats, the first of two in a byte's low bits, with one power of two for a scale."""

from functools import cache

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

BLOCK_BYTES = 16


def widen(codes: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """From [blocks, BLOCK_BYTES] and [blocks] to each byte's two numbers in bfloat16, which holds them exactly."""
    return np.take(_pairs(), exponents[:, None].astype(np.uint16) << 8 | codes)


@cache
def _pairs() -> NDArray[np.uint32]:
    """For each exponent, for each byte."""
    every = np.arange(256, dtype=np.uint8)
    numbers = np.stack([every & 15, every >> 4], axis=1).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    with np.errstate(over="ignore"):
        scaled = np.ldexp(numbers, np.arange(256)[:, None, None] - 127).astype(ml_dtypes.bfloat16)
    return np.ravel(scaled.view(np.uint32))
