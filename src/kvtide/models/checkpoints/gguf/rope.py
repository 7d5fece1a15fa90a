"""A file's RoPE, as the `rope_parameters` of a config."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvtide.models.checkpoints.gguf.metadata import Metadata
from kvtide.support.errors import KvtideError

DIVISORS = "rope_freqs.weight"  # by how much each pair of channels is slowed
_LLAMA3_POSITIONS = 8192  # any number would serve, with other turns


def rope_parameters(metadata: Metadata, head_dim: int) -> dict[str, Any]:
    size = metadata.count("rope.dimension_count", head_dim)
    rope = {"rope_theta": metadata.number("rope.freq_base", 10_000), "partial_rotary_factor": _share(size, head_dim)}
    kind = metadata.get("rope.scaling.type", "linear")
    factor = metadata.get("rope.scaling.factor", metadata.get("rope.scale_linear"))
    if kind not in ("none", "linear", "yarn"):
        raise metadata.unsupported("rope.scaling.type", "use a model with one of none, linear, yarn")
    if metadata.get("rope.scaling.attn_factor", 1) != 1:
        raise metadata.unsupported("rope.scaling.attn_factor")
    is_scaled = kind != "none" and factor not in (None, 0, 1)
    if DIVISORS in metadata.file.tensors:
        divisors = metadata.weight(DIVISORS, size // 2).floats(np.float64)
        scaling = None if is_scaled else _proportional(divisors, head_dim) or _llama3(divisors, rope["rope_theta"])
        if not scaling:
            raise KvtideError(f"{metadata.file.path}: {DIVISORS} is neither Llama 3's nor Gemma 4's; use another model")
        return rope | scaling
    if not is_scaled:
        return rope
    return rope | {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": metadata.get("rope.scaling.original_context_length"),
        "beta_fast": metadata.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": metadata.get("rope.scaling.yarn_beta_slow"),
        # Older files leave it out, and only gpt-oss does without.
        "truncate": metadata.get("rope.scaling.yarn_truncate", metadata.architecture != "gpt-oss"),
    }


def _share(channels: int, head_dim: int) -> float:
    """Such that int(share * head_dim) does not fall short."""
    return 1 if channels == head_dim else (channels + 0.5) / head_dim


def _proportional(divisors: NDArray[np.float64], head_dim: int) -> dict[str, Any] | None:
    """The first pairs turn as ever, and the others stand still."""
    turning = int(np.count_nonzero(divisors == 1))
    if not (divisors[turning:] > 1e29).all():
        return None
    kind = "proportional" if turning < len(divisors) else "default"
    return {"rope_type": kind, "partial_rotary_factor": _share(2 * turning, head_dim)}


def _llama3(divisors: NDArray[np.float64], theta: float) -> dict[str, Any] | None:
    """The share that a pair keeps of its speed is a ramp over its turns. The steepest step lies on that ramp."""
    if len(divisors) < 2:
        return None
    with np.errstate(all="ignore"):
        factor = divisors.max()
        turns = _LLAMA3_POSITIONS / (2 * math.pi) * theta ** -np.linspace(0, 1, len(divisors), endpoint=False)
        kept = (factor / divisors - 1) / (factor - 1)
        slopes = np.diff(kept) / np.diff(turns)
        at = slopes.argmax()
        slow, fast = (float(f"{turns[at] + (end - kept[at]) / slopes[at]:.6g}") for end in (0, 1))
        slow, fast = (round(one) if abs(one - np.round(one)) < 1e-5 * one else one for one in (slow, fast))
        if not np.allclose(np.clip((turns - slow) / (fast - slow), 0, 1), kept, rtol=0, atol=1e-4):
            return None
    return {
        "rope_type": "llama3",
        "factor": float(factor),
        "original_max_position_embeddings": _LLAMA3_POSITIONS,
        "low_freq_factor": slow,
        "high_freq_factor": fast,
    }
