"""From samples and their importance to bases and steps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kvtide.contract.layout import BlockLayout
from kvtide.contract.step import Floats
from kvtide.kv.codecs.base import QUALITIES
from kvtide.kv.codecs.calibration import Basis, Calibration
from kvtide.lab.calibrate.samples import Samples
from kvtide.support.errors import KvtideError

# A wider basis finds more that its layers have in common, but restoring it takes longer in proportion.
_MOST_WIDTH, _MOST_HIDDEN_SIZES = 4096, 2
# The KL that each quality's rounding should cost if all errors were independent. It costs a few times more.
_DAMAGES = [0.003 * 1.6 ** (5 - quality) for quality in QUALITIES]
_LEAST_INFORMATION = 1e-4  # of the mean: a channel that this text has no use for may matter in another


class Measured(NamedTuple):
    """Of one group of layers."""

    samples: Samples
    information: Floats  # each channel's Fisher information, [pages, 2, head_dim]
    pages: Sequence[int]  # their numbers among the model's
    runs: list[range]  # of those that share a basis


def split_pages(layout: BlockLayout, hidden_size: int) -> list[range]:
    """Whole layers where they fit, since a layer's keys and values all come from one hidden vector."""
    num_pages, heads = layout.num_layers * layout.num_kv_heads, layout.num_kv_heads
    size = max(1, min(_MOST_WIDTH, _MOST_HIDDEN_SIZES * hidden_size) // (2 * layout.head_dim))
    size -= size % heads if size > heads else 0
    return [range(start, min(start + size, num_pages)) for start in range(0, num_pages, size)]


def fit(model: str, groups: Sequence[Measured], say: Callable[[str], None]) -> Calibration:
    typical = np.concatenate([group.information.reshape(-1) for group in groups]).mean()
    if not 0 < typical < np.inf:
        raise KvtideError("the model's predictions do not depend on its cache, or are not finite; check its weights")
    work, bases = [(group, run) for group in groups for run in group.runs], []
    for number, ((samples, information, pages, _), run) in enumerate(work, 1):
        say(f"Fitting: basis {number} of {len(work)}")
        numbers, weights = samples.channels(run), np.sqrt(information[run] + _LEAST_INFORMATION * typical)
        means = numbers.mean(axis=-1)
        numbers -= means[..., None]
        numbers *= weights[..., None]
        matrix = numbers.reshape(-1, numbers.shape[-1])
        # The left singular vectors, without the long right ones.
        spectrum, vectors = np.linalg.eigh(matrix @ matrix.T / matrix.shape[1])
        own = np.array(pages, np.int64)[run]
        bases.append(Basis(own, means, weights, vectors.T[::-1].astype(np.float16), spectrum[::-1].clip(0)))
    variances = np.concatenate([basis.variances for basis in bases])
    steps = np.array([_step(variances, damage) for damage in _DAMAGES], np.float32)
    # Components that no quality uses are left out.
    return Calibration(model, tuple(basis.above(float(steps[-1])) for basis in bases), steps)


def _step(variances: Floats, damage: float) -> float:
    """By reverse water-filling: rounding costs a component step² / 12, or its whole variance if that is less."""
    levels = np.sort(variances).astype(np.float64)
    errors = np.cumsum(levels) + levels * np.arange(len(levels))[::-1]  # with the water at each level
    return float(np.sqrt(12 * max(np.interp(2 * damage, np.append(0, errors), np.append(0, levels)), 1e-30)))
