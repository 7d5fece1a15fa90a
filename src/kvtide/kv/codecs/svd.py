"""Transform coding, after KVTC (arXiv:2511.01815): several layers' keys and values on one fitted basis.

Every component is rounded with the same step, so each takes as many bits as its variance warrants, and the calibration
has scaled that by its effect on the model's output.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.layout import BLOCK_TOKENS, BlockLayout
from kvtide.contract.step import Floats
from kvtide.kv.codecs import entropy
from kvtide.kv.codecs.calibration import Basis, Calibration
from kvtide.kv.codecs.channels import Channels
from kvtide.kv.codecs.entropy import Integers, Octets
from kvtide.kv.codecs.framed import FramedCodec, Marks
from kvtide.kv.codecs.halves import Bits, widen

VERSION = 1
# Attention averages the errors of many rows away, but not one that they share: a block's mean gets finer steps.
_MEAN_FINENESS = 5
# A row that the basis misses by more than this, in squared steps a number, is unlike the calibration text.
_MOST_MISSED = 0.5
_MOST_ENERGY = (entropy.MAX_INTEGER / (_MEAN_FINENESS + 1)) ** 2  # of a row, so that no integer overflows
_COMPONENTS_PER_TABLE = 512


class _Transform(NamedTuple):
    pages: slice  # in the order of the bases
    means: Floats  # [pages, 2, head_dim, 1]
    squared_weights: Floats  # likewise, in steps
    basis: Floats  # what one step of each component adds to the channels; one matrix serves both ways
    places: NDArray[np.intp]  # of its components among all, which lie in the order of their variance


class _Body(NamedTuple):
    means: Integers  # [component]
    deviations: Integers  # [component, token]


class SvdCodec(FramedCodec[_Body]):
    name = "svd"
    min_batch = 4  # with fewer, a product waits for the basis to come from memory

    def __init__(self, layout: BlockLayout, frequencies: Floats, quality: int, calibration: Calibration) -> None:
        self._transforms = list(_transforms(calibration.at(quality), float(calibration.steps[quality - 1])))
        self._rank = sum(len(transform.places) for transform in self._transforms)
        self._most_missed = _MOST_MISSED * sum(transform.means.size for transform in self._transforms)
        order = np.concatenate([basis.pages for basis in calibration.bases])
        self._order = order if (np.diff(order) < 0).any() else None  # of the block's pages, if bases interleave
        frequencies = np.broadcast_to(frequencies, (len(order), layout.head_dim // 2))[order]
        identity = f"svd.{VERSION} quality {quality} {calibration.digest}"
        super().__init__(layout, frequencies, identity, entropy.max_integer_bytes(self._rank * (BLOCK_TOKENS + 1)))

    def _encode(self, bits: Bits, channels: Channels, is_exact: Marks) -> list[list[Octets]]:
        components, energy = self._project(bits if self._order is None else bits[:, self._order], channels)
        missed = energy - np.einsum("ct,ct->t", components, components)
        is_exact |= ((missed > self._most_missed) | (energy > _MOST_ENERGY)).reshape(is_exact.shape)
        bodies = []
        for runs, marks in zip(np.split(components, len(bits), axis=1), is_exact, strict=True):
            is_coded = (~marks).astype(np.float32)
            means = np.rint(runs @ is_coded * (_MEAN_FINENESS / max(1, is_coded.sum())))
            # To the nearest: a dead zone saves bits, but shrinks all rows alike, and so costs more than it saves.
            deviations = np.rint((runs - means[:, None] / _MEAN_FINENESS) * is_coded)
            integers = np.concatenate([means.astype(np.int16), deviations.astype(np.int16).reshape(-1)])
            # Neighbours have about the same variance, so each table of codes suits all that it covers.
            cuts = range(self._rank, len(integers), _COMPONENTS_PER_TABLE * BLOCK_TOKENS)
            bodies.append(entropy.split_integers(integers, cuts))
        return bodies

    def _project(self, bits: Bits, channels: Channels) -> tuple[Floats, Floats]:
        """The components [component, token], and each token's sum of squares before the projection, in steps."""
        num_tokens = len(bits) * BLOCK_TOKENS
        components, energy = np.empty((self._rank, num_tokens), np.float32), np.zeros(num_tokens, np.float32)
        for pages, means, squared_weights, basis, places in self._transforms:
            numbers = channels.read(bits[:, pages], pages)
            numbers -= means
            weighted = (numbers * squared_weights).reshape(-1, num_tokens)
            components[places] = basis @ weighted
            energy += np.einsum("ct,ct->t", weighted, numbers.reshape(weighted.shape))
        return components, energy

    def _parse(self, data: Octets) -> _Body:
        integers = entropy.join_integers(data, self._rank * (BLOCK_TOKENS + 1))
        return _Body(integers[: self._rank], integers[self._rank :].reshape(-1, BLOCK_TOKENS))

    def _restore(self, bodies: list[_Body], channels: Channels, bits: Bits) -> None:
        num_tokens = len(bits) * BLOCK_TOKENS
        block_means = np.stack([body.means for body in bodies], axis=1) / np.float32(_MEAN_FINENESS)
        deviations = np.stack([body.deviations for body in bodies], axis=1)
        for pages, means, _, basis, places in self._transforms:
            components = deviations[places].astype(np.float32)
            components += block_means[places, :, None]
            numbers = (basis.T @ components.reshape(len(places), num_tokens)).reshape(*means.shape[:3], num_tokens)
            for chunk in channels.chunks(len(numbers)):
                own = slice(pages.start + chunk.start, pages.start + chunk.stop)
                numbers[chunk] += means[chunk]
                channels.write(numbers[chunk], bits[:, own], own)
        if self._order is not None:
            bits[:, self._order] = bits.copy()


def _transforms(bases: Sequence[Basis], step: float) -> Iterator[_Transform]:
    places = np.argsort(np.argsort(-np.concatenate([basis.variances for basis in bases]), kind="stable"))
    ends = np.cumsum([len(basis.variances) for basis in bases])
    start = 0
    for (pages, means, weights, vectors, _), own in zip(bases, np.split(places, ends[:-1]), strict=True):
        scaled = widen(vectors.astype(np.float16, copy=False).view(np.int16))
        scaled *= step / weights.reshape(-1)
        squared = np.square(weights.astype(np.float32)[..., None] / step)
        run = slice(start, start := start + len(pages))
        # Restoring multiplies by its transpose.
        yield _Transform(run, means.astype(np.float32)[..., None], squared, np.asfortranarray(scaled), own)
