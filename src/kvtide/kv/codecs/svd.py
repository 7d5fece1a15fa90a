"""Transform coding, after KVTC (arXiv:2511.01815): several layers' keys and values on one fitted basis.

Every component is rounded with the same step, so each takes as many bits as its variance warrants, and the calibration
has scaled that by its effect on the model's output. Unlike KVTC, each basis codes only what the one before it, as it
will be restored, does not predict: layers have much in common, and one basis for them all would be too slow.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.layout import BLOCK_TOKENS, BlockLayout
from kvtide.contract.step import Floats
from kvtide.kv.codecs import entropy
from kvtide.kv.codecs.calibration import LEAST_CODED, Basis, Calibration
from kvtide.kv.codecs.channels import Channels
from kvtide.kv.codecs.entropy import Integers, Octets
from kvtide.kv.codecs.framed import FramedCodec, Marks
from kvtide.kv.codecs.halves import Bits, widen

# Attention averages the errors of many rows away, but not one that they share: a block's mean gets finer steps.
_MEAN_FINENESS = 5
# A row that the basis misses by more than this, in squared steps a number, is unlike the calibration text.
_MOST_MISSED = 0.5
_MOST_ENERGY = (entropy.MAX_INTEGER / (_MEAN_FINENESS + 1)) ** 2  # of a row, so that no integer overflows
# In squared steps: the variances at which a new table of codes begins, and that below which two bits hold a deviation.
_TABLE_VARIANCES, _SMALL_VARIANCE = (8, 2, 0.7, 0.3, 0.15, 0.09), 0.3
_COMPONENTS_PER_TABLE = 512  # in the first format


class _Transform(NamedTuple):
    pages: slice  # in the order of the bases
    means: Floats  # [pages, 2, head_dim, 1]
    squared_weights: Floats  # [pages, 2, head_dim, head_dim], in steps
    basis: Floats  # what one step of each component adds to the channels; one matrix serves both ways
    predictor: Floats
    places: NDArray[np.intp]  # of its components among all, which lie in the order of their residual variance

    def predict(self, before: Floats) -> Floats:
        return self.predictor @ before[: self.predictor.shape[1]]


class _Body(NamedTuple):
    """Of what the predictions miss."""

    means: Integers  # [component]
    deviations: Integers  # [component, token], of the first components


class SvdCodec(FramedCodec[_Body]):
    name = "svd"
    min_batch = 4  # with fewer, a product waits for the basis to come from memory

    def __init__(self, layout: BlockLayout, frequencies: Floats, quality: int, calibration: Calibration) -> None:
        bases, step = calibration.at(quality), float(calibration.steps[quality - 1])
        residuals = np.concatenate([basis.residuals[quality - 1] for basis in bases])
        self._transforms = list(_transforms(bases, step, np.argsort(np.argsort(-residuals, kind="stable"))))
        self._version, self._rank = 2 if calibration.predicts else 1, len(residuals)

        def end_of(variance: float) -> int:
            """Among a block's integers, of the deviations of the components that have more."""
            return self._rank + BLOCK_TOKENS * int((residuals > variance * step * step).sum())

        self._num_integers = end_of(LEAST_CODED if calibration.predicts else 0)
        self._num_coded = (self._num_integers - self._rank) // BLOCK_TOKENS
        # Neighbours have about the same variance, so each table of codes suits all that it covers.
        if calibration.predicts:
            self._cuts = [self._num_coded // 2, self._rank, *map(end_of, _TABLE_VARIANCES)]
            self._num_small = self._num_integers - end_of(_SMALL_VARIANCE)
        else:
            self._cuts = [*range(self._rank, self._num_integers, _COMPONENTS_PER_TABLE * BLOCK_TOKENS)]
            self._num_small = 0
        self._most_missed = _MOST_MISSED * sum(transform.means.size for transform in self._transforms)
        order = np.concatenate([basis.pages for basis in calibration.bases])
        self._order = order if (np.diff(order) < 0).any() else None  # of the block's pages, if bases interleave
        frequencies = np.broadcast_to(frequencies, (len(order), layout.head_dim // 2))[order]
        identity = f"svd.{self._version} quality {quality} {calibration.digest}"
        super().__init__(layout, frequencies, identity, entropy.max_integer_bytes(self._num_integers))

    def _encode(self, bits: Bits, channels: Channels, is_exact: Marks) -> list[list[Octets]]:
        components, energy = self._project(bits if self._order is None else bits[:, self._order], channels)
        missed = energy - np.einsum("ct,ct->t", components, components)
        is_exact |= ((missed > self._most_missed) | (energy > _MOST_ENERGY)).reshape(is_exact.shape)
        means = np.empty((self._rank, len(bits)), np.int16)
        deviations = np.empty((self._rank, *is_exact.shape), np.int16)
        restored = np.empty((0, is_exact.size), np.float32)
        for transform in self._transforms:
            places, predicted = transform.places, transform.predict(restored)
            residuals = (components[places] - predicted).reshape(len(places), *is_exact.shape)
            means[places], deviations[places] = rounded = self._round(residuals, places < self._num_coded, ~is_exact)
            restored = _add(predicted, *rounded)
        blocks = (np.append(means[:, at], deviations[: self._num_coded, at]) for at in range(len(bits)))
        return [entropy.split_integers(integers, self._cuts, self._num_small) for integers in blocks]

    def _round(self, residuals: Floats, has_deviations: Marks, is_coded: Marks) -> tuple[Integers, Integers]:
        """The means and deviations of [component, block, token]."""

        def nearest(numbers: Floats) -> Integers:
            return np.rint(numbers).clip(-entropy.MAX_INTEGER, entropy.MAX_INTEGER).astype(np.int16)

        shares = (is_coded * _MEAN_FINENESS / is_coded.sum(axis=1, keepdims=True).clip(1)).astype(np.float32)
        means = nearest(np.einsum("cbt,bt->cb", residuals, shares))
        # To the nearest: a dead zone saves bits, but shrinks all rows alike, and so costs more than it saves.
        deviations = nearest(residuals - np.divide(means[..., None], _MEAN_FINENESS, dtype=np.float32))
        deviations *= has_deviations[:, None, None] & is_coded
        if self._version > 1:  # the mean also takes up what the rounding errors have in common
            means = nearest(np.einsum("cbt,bt->cb", residuals - deviations, shares))
        return means, deviations

    def _project(self, bits: Bits, channels: Channels) -> tuple[Floats, Floats]:
        """The components [component, token], and each token's sum of squares before the projection, in steps."""
        num_tokens = len(bits) * BLOCK_TOKENS
        components, energy = np.empty((self._rank, num_tokens), np.float32), np.zeros(num_tokens, np.float32)
        for pages, means, squared_weights, basis, _, places in self._transforms:
            numbers = channels.read(bits[:, pages], pages)
            numbers -= means
            weighted = (squared_weights @ numbers).reshape(-1, num_tokens)
            components[places] = basis @ weighted
            energy += np.einsum("ct,ct->t", weighted, numbers.reshape(weighted.shape))
        return components, energy

    def _parse(self, data: Octets) -> _Body:
        integers = entropy.join_integers(data, self._num_integers, self._num_small)
        return _Body(integers[: self._rank], integers[self._rank :].reshape(-1, BLOCK_TOKENS))

    def _restore(self, bodies: list[_Body], channels: Channels, bits: Bits) -> None:
        num_tokens = len(bits) * BLOCK_TOKENS
        block_means = np.stack([body.means for body in bodies], axis=1)
        deviations = np.zeros((self._rank, len(bits), BLOCK_TOKENS), np.int16)
        np.stack([body.deviations for body in bodies], axis=1, out=deviations[: self._num_coded])
        components = np.empty((0, num_tokens), np.float32)
        for transform in self._transforms:
            pages, means, _, basis, _, places = transform
            components = _add(transform.predict(components), block_means[places], deviations[places])
            numbers = (basis.T @ components).reshape(*means.shape[:3], num_tokens)
            for chunk in channels.chunks(len(numbers)):
                own = slice(pages.start + chunk.start, pages.start + chunk.stop)
                numbers[chunk] += means[chunk]
                channels.write(numbers[chunk], bits[:, own], own)
        if self._order is not None:
            bits[:, self._order] = bits.copy()


def _add(predicted: Floats, means: Integers, deviations: Integers) -> Floats:
    """The components as they are restored. Overwrites `predicted`."""
    by_block = predicted.reshape(deviations.shape)
    by_block += deviations
    by_block += means[..., None] / np.float32(_MEAN_FINENESS)
    return predicted


def _transforms(bases: Sequence[Basis], step: float, places: NDArray[np.intp]) -> Iterator[_Transform]:
    ends = np.cumsum([len(basis.variances) for basis in bases])
    start = 0
    for basis, own in zip(bases, np.split(places, ends[:-1]), strict=True):
        vectors, predictor = (widen(np.asarray(x, np.float16).view(np.int16)) for x in (basis.vectors, basis.predictor))
        weights = basis.weights.astype(np.float32) / step
        columns = np.linalg.inv(weights) @ np.moveaxis(vectors.reshape(len(own), *basis.means.shape), 0, -1)
        run = slice(start, start := start + len(basis.pages))
        # Restoring multiplies by its transpose, which so lies in order.
        scaled = columns.reshape(basis.means.size, len(own)).T
        yield _Transform(run, basis.means.astype(np.float32)[..., None], weights @ weights, scaled, predictor, own)
