"""Factors that multiply a matrix's inputs and divide its weights, so that both lose less to quantization."""

import hashlib

import numpy as np

from kvtide.contract.step import Floats
from kvtide.models.checkpoints.weight import Weight

_SAMPLED_ROWS = 256


def balancing_factors(weight: Weight) -> Floats:
    """Shares the unevenness of a matrix's columns between weights and inputs.

    This is SmoothQuant (arXiv:2211.10438) with all inputs taken as equally large, so it needs no calibration text.
    """
    sample = weight.floats(np.float32, slice(None, None, max(1, weight.shape[0] // _SAMPLED_ROWS)))
    sizes = np.sqrt(np.square(sample).mean(axis=0))
    # Bounded, so that a dead column cannot blow up its neighbours.
    factors: Floats = np.sqrt(np.clip(sizes / (sizes.mean() or 1), 1 / 64, 64))
    return factors


def random_signs(count: int) -> Floats:
    """Without them, the kernels' Hadamard transform would pile a group's common offset onto one value."""
    coins = np.frombuffer(hashlib.shake_128(b"kvtide").digest(count), np.uint8) & 1
    return np.where(coins, 1, -1).astype(np.float32)
