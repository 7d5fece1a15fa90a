"""From samples and their importance to bases and steps."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kvtide.contract.layout import BlockLayout
from kvtide.contract.step import Floats
from kvtide.kv.codecs.base import QUALITIES
from kvtide.kv.codecs.calibration import LEAST_CODED, LEAST_KEPT, Basis, Calibration
from kvtide.lab.calibrate.samples import Samples
from kvtide.support.errors import KvtideError

# A wider basis finds more that its layers have in common, but restoring it takes longer in proportion.
_MOST_WIDTH, _MOST_HIDDEN_SIZES = 4096, 2
# The KL that each quality's rounding should cost if all errors were independent. It costs a few times more.
_DAMAGES = [0.0047 * 1.6 ** (5 - quality) for quality in QUALITIES]
_LEAST_INFORMATION = 1e-4  # of the mean: a channel that this text has no use for may matter in another
_TRUST = 0.6  # in the information between channels: with all of it, errors gather where only this text does not look
_TYPICAL_QUALITY = 4  # whose rounding errors the predictors are fitted to
_TOKENS_PER_INPUT = 8  # of a predictor, which with fewer would learn the text by heart


class Measured(NamedTuple):
    """Of one group of layers."""

    samples: Samples
    information: Floats  # Fisher's, of each page's keys and of its values [pages, 2, head_dim, head_dim]
    pages: Sequence[int]  # their numbers among the model's
    runs: list[range]  # of those that share a basis


def split_pages(layout: BlockLayout, hidden_size: int) -> list[range]:
    """Whole layers where they fit, since a layer's keys and values all come from one hidden vector."""
    num_pages, heads = layout.num_layers * layout.num_kv_heads, layout.num_kv_heads
    size = max(1, min(_MOST_WIDTH, _MOST_HIDDEN_SIZES * hidden_size) // (2 * layout.head_dim))
    size -= size % heads if size > heads else 0
    return [range(start, min(start + size, num_pages)) for start in range(0, num_pages, size)]


def fit(model: str, groups: Sequence[Measured], say: Callable[[str], None]) -> Calibration:
    by_channel = np.concatenate([group.information.diagonal(0, -2, -1).reshape(-1) for group in groups])
    if not 0 < (typical := float(by_channel.mean())) < np.inf:
        raise KvtideError("the model's predictions do not depend on its cache, or are not finite; check its weights")
    # The steps follow from the bases, so this one is a guess: that half of all components share the damage.
    noise = 4 * _DAMAGES[_TYPICAL_QUALITY - 1] / len(by_channel)
    bases, count = list[Basis](), sum(len(group.runs) for group in groups)
    for samples, information, pages, runs in groups:
        inputs = None  # groups lie in different blocks
        for run in runs:
            say(f"Fitting: basis {len(bases) + 1} of {count}")
            numbers, weights = samples.channels(run), _weights(information[run], _LEAST_INFORMATION * typical)
            means = numbers.mean(axis=-1)
            numbers -= means[..., None]
            numbers = (weights @ numbers).reshape(means.size, -1)
            vectors, variances, predictor, residuals = _decompose(numbers, inputs, noise)
            own = np.array(pages, np.int64)[run]
            halves = vectors.astype(np.float16), predictor.astype(np.float16)
            bases.append(Basis(own, means, weights, halves[0], variances, halves[1], residuals))
            num_inputs = min((variances > LEAST_CODED * 12 * noise).sum(), numbers.shape[1] // _TOKENS_PER_INPUT)
            inputs = vectors[:num_inputs] @ numbers
    residuals = np.concatenate([basis.residuals for basis in bases])
    steps = np.array([_step(residuals, damage) for damage in _DAMAGES], np.float32)
    for at, basis in enumerate(bases):
        bases[at] = basis._replace(residuals=_residuals_at(steps, basis, bases[at - 1], noise))
    whole = Calibration(model, tuple(bases), steps)
    return replace(whole, bases=whole.at(QUALITIES[-1]))  # components that no quality uses are left out


def _weights(information: Floats, least: float) -> Floats:
    """Its square root, after hedging."""
    identity = np.eye(information.shape[-1])
    values, vectors = np.linalg.eigh(information * (_TRUST + (1 - _TRUST) * identity) + least * identity)
    roots = (vectors * np.sqrt(values)[..., None, :]) @ vectors.swapaxes(-1, -2)
    return np.asarray((roots + roots.swapaxes(-1, -2)) / 2, np.float32)


def _decompose(numbers: Floats, inputs: Floats | None, noise: float) -> tuple[Floats, Floats, Floats, Floats]:
    """The principal components of what `inputs` cannot tell of `numbers`, if they have errors of variance `noise`.

    Both are [channels, tokens]. Returns a basis's vectors, variances, predictor and residual variances.
    """
    inputs, count = numbers[:0] if inputs is None else inputs, numbers.shape[1]
    covariance, shared = numbers @ numbers.T / count, numbers @ inputs.T / count
    gains = np.linalg.solve(inputs @ inputs.T / count + noise * np.eye(len(inputs)), shared.T).T.astype(np.float32)
    residuals, columns = np.linalg.eigh(covariance - gains @ shared.T)
    variances = np.einsum("dc,dc->c", covariance @ columns, columns).clip(0)
    order = np.argsort(-variances, kind="stable")
    vectors = columns.T[order]
    return vectors, variances[order], vectors @ gains, residuals[order].clip(0)


def _residuals_at(steps: Floats, basis: Basis, before: Basis, noise: float) -> Floats:
    """Coarser inputs predict less. Stored, since the order of a block's components must not depend on who adds up."""
    squares, variances = np.square(steps)[:, None], before.variances[: basis.predictor.shape[1]]
    errors = np.where(variances > LEAST_KEPT * squares, np.minimum(variances, squares / 12), variances)
    residuals = basis.residuals + (errors - np.minimum(variances, noise)) @ np.square(basis.predictor.T, dtype="f4")
    return np.asarray(residuals.clip(0), np.float32)


def _step(variances: Floats, damage: float) -> float:
    """By reverse water-filling: rounding costs a component step² / 12, or its whole variance if that is less."""
    levels = np.sort(variances).astype(np.float64)
    errors = np.cumsum(levels) + levels * np.arange(len(levels))[::-1]  # with the water at each level
    return float(np.sqrt(12 * max(np.interp(2 * damage, np.append(0, errors), np.append(0, levels)), 1e-30)))
