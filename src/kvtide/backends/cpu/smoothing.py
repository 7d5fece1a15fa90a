"""Evens out a matrix's inputs before it is quantized, from the weights alone."""

import hashlib

import numpy as np

from kvtide.models.checkpoint import Tensor
from kvtide.step import Floats

_SAMPLED_ROWS = 256
import os
A,B=map(float,os.environ.get("SM","0.5,0.5").split(","))

def smoothing_factors(matrix: Tensor, input_gain: Floats | None) -> Floats:
    """A factor for each input, by which the input is multiplied and its weights are divided.

    Rounding noise in a group grows with the size of its inputs times the size of its weights, which is least when
    each input is as large as its weights (SmoothQuant, arXiv:2211.10438). The gain of the norm before the matrix
    stands in for measured inputs. Random signs keep the kernels' Hadamard transform from piling up a common offset.
    """
    sample = matrix[:: max(1, len(matrix) // _SAMPLED_ROWS)].astype(np.float32)
    sizes = _relative(np.sqrt(np.square(sample).mean(axis=0))) ** A
    if input_gain is not None:
        sizes /= _relative(np.abs(input_gain)) ** B
    coins = np.frombuffer(hashlib.shake_128(b"kvtide").digest(len(sizes)), np.uint8) & 1
    factors: Floats = np.where(coins, sizes, -sizes).astype(np.float32)
    return factors


def _relative(sizes: Floats) -> Floats:
    """Bounded, so that a dead channel cannot blow up its neighbours."""
    return np.clip(sizes / (np.mean(sizes) or 1), 1 / 64, 64)
