"""What the svd codec knows of a model, and its file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.step import Floats
from kvtide.kv.codecs.base import QUALITIES
from kvtide.support.artifacts import Artifact
from kvtide.support.errors import KvtideError

KIND, VERSION = "calibration", 3
# In squared steps. With less variance than the first, a component's deviations would round to zero nearly every time.
# Down to the second, its prediction and its mean over a block are still worth having.
LEAST_CODED, LEAST_KEPT = 0.05, 0.01
_LEAST_IN_FIRST_FORMAT = 0.06  # for both


class Basis(NamedTuple):
    """Of some pages. A token's components there are

        vectors @ (weights @ (its keys before RoPE and its values - means))

    where the weights make an error of one size equally harmful in every direction. They are expected to be

        predictor @ (its first components on the basis before)
    """

    pages: NDArray[np.int64]
    means: Floats  # [pages, 2, head_dim]
    weights: Floats  # symmetric and positive definite [pages, 2, head_dim, head_dim]
    vectors: NDArray[np.float16]  # orthonormal [components, pages * 2 * head_dim]
    variances: Floats  # falling [components]
    predictor: NDArray[np.float16]  # [components, some of those before]
    residuals: Floats  # the variances that the prediction leaves [qualities, components]

    @classmethod
    def unpredicted(cls, *parts: NDArray[Any]) -> "Basis":
        """From the fields up to `variances`."""
        pages, means, weights, vectors, variances = parts
        predictor, residuals = np.empty((variances.size, 0), np.float16), np.tile(variances, (len(QUALITIES), 1))
        return cls(pages, means, weights, vectors, variances, predictor, residuals)

    def within(self, is_kept: NDArray[np.bool_]) -> "Basis":
        """The principal components of some of the pages, from the covariance that those of all imply.

        Replicas must agree on them: hence float64, and a rule for their signs.
        """
        spread = self.vectors[:, np.repeat(is_kept, self.means[0].size)].astype(np.float64)
        spread *= np.sqrt(self.variances.astype(np.float64))[:, None]
        variances, columns = np.linalg.eigh(spread.T @ spread)
        columns *= np.where(np.cos(np.arange(len(columns))) @ columns < 0, -1, 1)
        found = columns.T[::-1].astype(np.float16), variances[::-1].astype(np.float32)
        return Basis.unpredicted(self.pages[is_kept], self.means[is_kept], self.weights[is_kept], *found)


@dataclass(frozen=True, eq=False)
class Calibration:
    """Each page has one basis. A model's pages count through the KV heads of its layers with keys of their own."""

    model: str  # a digest
    bases: tuple[Basis, ...]
    steps: Floats  # for each quality
    origin: str | None = None  # the digest of the file that it comes from
    version: int = VERSION  # of that file

    @cached_property
    def digest(self) -> str:
        return self.origin or self._artifact({}).digest

    def at(self, quality: int) -> tuple[Basis, ...]:
        """With the components that this quality leaves anything of."""
        step, bases, before = float(self.steps[quality - 1]), [], 0
        least = (LEAST_KEPT if self.predicts else _LEAST_IN_FIRST_FORMAT) * step * step
        for pages, means, weights, vectors, variances, predictor, residuals in self.bases:
            rank = int((variances > least).sum())
            kept = vectors[:rank], variances[:rank], predictor[:rank, :before], residuals[:, :rank]
            bases.append(Basis(pages, means, weights, *kept))
            before = rank
        return tuple(bases)

    @property
    def predicts(self) -> bool:
        """With an older file, blocks keep their first format, so that those already stored are found."""
        return self.version >= 3

    def basis_bytes(self, quality: int) -> int:
        """As float32, for the matrix products."""
        return 4 * sum(basis.vectors.size + basis.predictor.size + basis.weights.size for basis in self.at(quality))

    def of_block(self, pages: Sequence[int]) -> Self:
        """For a block that has these pages, which are in rising order and count from 0 in the result."""
        bases, has_the_one_before = [], True
        for basis in self.bases:
            if (is_kept := np.isin(basis.pages, pages)).all():
                bases.append(basis if has_the_one_before else Basis.unpredicted(*basis[:5]))
            elif is_kept.any():
                bases.append(basis.within(is_kept))
            has_the_one_before = bool(is_kept.all())
        renumbered = tuple(basis._replace(pages=np.searchsorted(pages, basis.pages)) for basis in bases)
        return replace(self, bases=renumbered, origin=self.digest)

    @classmethod
    def read(cls, path: Path, model: str, head_dims: Sequence[int]) -> Self:
        """`head_dims` are those of the model's pages."""
        artifact = Artifact.read(path, KIND, 1, 2, VERSION)
        if artifact.model != model:
            raise KvtideError(f"{path} is the calibration of another model; run `kvtide calibrate` on this one")
        tensors = artifact.tensors
        try:
            bases = tuple(_read_bases(tensors, artifact.version, head_dims[0]))
            calibration = cls(model, bases, tensors["steps"], artifact.digest, artifact.version)
        except KeyError as error:
            raise KvtideError(f"{path} lacks the tensor {error}; run `kvtide calibrate` again") from error
        if not calibration._fits(head_dims) or not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise KvtideError(f"{path} holds tensors of wrong shapes or values; run `kvtide calibrate` again")
        return calibration

    def write(self, path: Path, notes: dict[str, str]) -> None:
        self._artifact(notes).write(path)

    def _artifact(self, notes: dict[str, str]) -> Artifact:
        tensors = {f"{name}.{at}": part for at, one in enumerate(self.bases) for name, part in one._asdict().items()}
        return Artifact(KIND, VERSION, self.model, {"steps": self.steps, **tensors}, notes)

    def _fits(self, head_dims: Sequence[int]) -> bool:
        return (
            all(basis.pages.ndim == 1 and basis.pages.size and basis.pages.dtype == np.int64 for basis in self.bases)
            and sorted(page for basis in self.bases for page in basis.pages) == list(range(len(head_dims)))
            and all(
                {means.shape} == {(len(pages), 2, head_dims[page]) for page in pages}
                and weights.shape == (*means.shape, means.shape[-1])
                and variances.ndim == 1
                and vectors.shape == (len(variances), means.size)
                and predictor.shape[:-1] == variances.shape
                and residuals.shape == (len(QUALITIES), len(variances))
                and _are_positive_definite(weights)
                and (variances >= 0).all()
                for pages, means, weights, vectors, variances, predictor, residuals in self.bases
            )
            and self.steps.shape == (len(QUALITIES),)
            and bool(self.steps.min() > 0)
        )


def _are_positive_definite(matrices: Floats) -> bool:
    try:
        np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return False
    return bool((matrices == matrices.swapaxes(-1, -2)).all())


def _read_bases(tensors: Mapping[str, NDArray[Any]], version: int, head_dim: int) -> Iterator[Basis]:
    if version == 1:
        yield from _read_version_1(tensors, head_dim)
    for at in range(sum(name.startswith("pages.") for name in tensors)):
        parts = (tensors[f"{name}.{at}"] for name in Basis._fields)
        yield Basis(*parts) if version == VERSION else _weighted_by_channel(*islice(parts, 5))


def _weighted_by_channel(*parts: NDArray[Any]) -> Basis:
    pages, means, weights, *rest = map(np.atleast_1d, parts)
    return Basis.unpredicted(pages, means, weights[..., None] * np.eye(weights.shape[-1], dtype=np.float32), *rest)


def _read_version_1(tensors: Mapping[str, NDArray[Any]], head_dim: int) -> Iterator[Basis]:
    """Its bases follow each other through the pages, which all have one shape."""
    start = 0
    for at in range(sum(name.startswith("basis.") for name in tensors)):
        vectors = np.atleast_1d(tensors[f"basis.{at}"])
        end = start + vectors.shape[-1] // (2 * head_dim)
        means, weights = (np.atleast_1d(tensors[name])[start:end] for name in ("means", "weights"))
        yield _weighted_by_channel(np.arange(start, end), means, weights, vectors, tensors[f"variances.{at}"])
        start = end
