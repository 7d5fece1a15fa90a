"""Rotary position embedding: how fast each pair of channels turns."""

import math

import numpy as np

from kvtide.contract.step import Floats
from kvtide.models.config import ModelConfig, RopeConfig


def rope_frequencies(config: ModelConfig) -> tuple[Floats, float]:
    """Return the inverse frequencies, [head_dim / 2], and the factor on cos and sin.

    Channel i pairs with channel i + head_dim / 2. Their angle is the float32 product of position and frequency.
    """
    rope, head_dim = config.rope, config.head_dim
    # A frequency's last bit is multiplied by the position, so round to float32 where transformers does.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    frequencies = 1 / (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
    if rope.kind == "llama3":
        turns = (rope.original_positions * frequencies / (2 * math.pi)).astype(np.float32)
        kept = _ramp(turns, rope.slow_turns, rope.fast_turns)
    elif rope.kind == "yarn":
        kept = 1 - _ramp(np.arange(head_dim // 2, dtype=np.float32), *_yarn_blend(rope, head_dim))
    else:
        kept = np.zeros_like(frequencies)
    blended = frequencies / rope.factor * (1 - kept) + frequencies * kept
    return blended.astype(np.float32), rope.attention_factor


def _ramp(x: Floats, start: float, end: float) -> Floats:
    return np.clip((x - start) / (end - start or 0.001), 0, 1)


def _yarn_blend(rope: RopeConfig, head_dim: int) -> tuple[float, float]:
    """The channels between which YaRN (arXiv:2309.00071) goes from kept to slowed frequencies."""
    start, end = (
        head_dim / 2 * math.log(rope.original_positions / (2 * math.pi * turns), rope.theta)
        for turns in (rope.fast_turns, rope.slow_turns)
    )
    if rope.truncate:
        start, end = math.floor(start), math.ceil(end)
    return max(start, 0), min(end, head_dim - 1)
