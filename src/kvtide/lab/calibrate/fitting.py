"""From samples and their importance to bases and steps."""

from collections.abc import Callable

import numpy as np

from kvtide.contract.step import Floats
from kvtide.kv.codecs.base import QUALITIES
from kvtide.kv.codecs.calibration import Calibration
from kvtide.lab.calibrate.samples import Samples
from kvtide.models.config import ModelConfig
from kvtide.support.errors import KvtideError

# A wider group finds more that its layers have in common, but restoring it takes longer in proportion.
_MOST_WIDTH, _MOST_HIDDEN_SIZES = 4096, 2
# The KL that each quality's rounding should cost if all errors were independent. It costs a few times more.
_DAMAGES = [0.003 * 1.6 ** (5 - quality) for quality in QUALITIES]
_LEAST_INFORMATION = 1e-4  # of the mean: a channel that this text has no use for may matter in another


def group_pages(config: ModelConfig) -> list[range]:
    """Whole layers where they fit, since a layer's keys and values all come from one hidden vector."""
    num_pages, heads = config.num_layers * config.num_kv_heads, config.num_kv_heads
    size = max(1, min(_MOST_WIDTH, _MOST_HIDDEN_SIZES * config.hidden_size) // (2 * config.head_dim))
    size -= size % heads if size > heads else 0
    return [range(start, min(start + size, num_pages)) for start in range(0, num_pages, size)]


def fit(
    model: str, samples: Samples, information: Floats, groups: list[range], say: Callable[[str], None]
) -> Calibration:
    """`information` is each channel's Fisher information, [pages, 2, head_dim]."""
    if not 0 < information.mean() < np.inf:
        raise KvtideError("the model's predictions do not depend on its cache, or are not finite; check its weights")
    weights = np.sqrt(information + _LEAST_INFORMATION * information.mean())
    means, bases, variances = np.empty_like(weights), [], []
    for number, pages in enumerate(groups, 1):
        say(f"Fitting: group {number} of {len(groups)}")
        numbers = samples.channels(pages)
        means[pages] = numbers.mean(axis=-1)
        numbers -= means[pages][..., None]
        numbers *= weights[pages][..., None]
        matrix = numbers.reshape(-1, numbers.shape[-1])
        # The left singular vectors, without the long right ones.
        spectrum, vectors = np.linalg.eigh(matrix @ matrix.T / matrix.shape[1])
        variances.append(spectrum[::-1].clip(0))
        bases.append(vectors.T[::-1].astype(np.float16))
    steps = np.array([_step(np.concatenate(variances), damage) for damage in _DAMAGES], np.float32)
    # Components that no quality uses are left out.
    ranks = Calibration(model, means, weights, tuple(bases), tuple(variances), steps).ranks(QUALITIES[-1])
    kept = tuple(basis[:rank] for basis, rank in zip(bases, ranks, strict=True))
    spectra = tuple(spectrum[:rank] for spectrum, rank in zip(variances, ranks, strict=True))
    return Calibration(model, means, weights, kept, spectra, steps)


def _step(variances: Floats, damage: float) -> float:
    """By reverse water-filling: rounding costs a component step² / 12, or its whole variance if that is less."""
    levels = np.sort(variances).astype(np.float64)
    errors = np.cumsum(levels) + levels * np.arange(len(levels))[::-1]  # with the water at each level
    return float(np.sqrt(12 * max(np.interp(2 * damage, np.append(0, errors), np.append(0, levels)), 1e-30)))
