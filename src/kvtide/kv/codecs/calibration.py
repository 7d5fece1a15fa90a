"""What the svd codec knows of a model, and its file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.step import Floats
from kvtide.kv.codecs.base import QUALITIES
from kvtide.support.artifacts import Artifact
from kvtide.support.errors import KvtideError

KIND, VERSION = "calibration", 2
# A component with less variance than this, in squared steps, would round to zero nearly every time.
_LEAST_VARIANCE = 0.06


class Basis(NamedTuple):
    """Of some pages. A token's components there are

        vectors @ (weights * (its keys before RoPE and its values - means))

    where the weights make an error of one size equally harmful in every channel.
    """

    pages: NDArray[np.int64]
    means: Floats  # [pages, 2, head_dim]
    weights: Floats  # as the means
    vectors: NDArray[np.float16]  # orthonormal [components, pages * 2 * head_dim]
    variances: Floats  # falling [components]

    def above(self, step: float) -> "Basis":
        """With the components that this step leaves anything of."""
        rank = int((self.variances > _LEAST_VARIANCE * step * step).sum())
        return self._replace(vectors=self.vectors[:rank], variances=self.variances[:rank])

    def within(self, is_kept: NDArray[np.bool_]) -> "Basis":
        """The principal components of some of the pages, from the covariance that those of all imply.

        Replicas must agree on them: hence float64, and a rule for their signs.
        """
        if is_kept.all():
            return self
        spread = self.vectors[:, np.repeat(is_kept, self.means[0].size)].astype(np.float64)
        spread *= np.sqrt(self.variances.astype(np.float64))[:, None]
        variances, columns = np.linalg.eigh(spread.T @ spread)
        columns *= np.where(np.cos(np.arange(len(columns))) @ columns < 0, -1, 1)
        found = columns.T[::-1].astype(np.float16), variances[::-1].astype(np.float32)
        return Basis(self.pages[is_kept], self.means[is_kept], self.weights[is_kept], *found)


@dataclass(frozen=True, eq=False)
class Calibration:
    """Each page has one basis. A model's pages count through the KV heads of its layers with keys of their own."""

    model: str  # a digest
    bases: tuple[Basis, ...]
    steps: Floats  # for each quality
    origin: str | None = None  # the digest of the file that it comes from

    @cached_property
    def digest(self) -> str:
        return self.origin or self._artifact({}).digest

    def at(self, quality: int) -> tuple[Basis, ...]:
        return tuple(basis.above(float(self.steps[quality - 1])) for basis in self.bases)

    def basis_bytes(self, quality: int) -> int:
        """As float32, for the matrix products."""
        return 4 * sum(basis.vectors.size for basis in self.at(quality))

    def of_block(self, pages: Sequence[int]) -> Self:
        """For a block that has these pages, which are in rising order and count from 0 in the result."""
        bases = [basis.within(is_kept) for basis in self.bases if (is_kept := np.isin(basis.pages, pages)).any()]
        renumbered = tuple(basis._replace(pages=np.searchsorted(pages, basis.pages)) for basis in bases)
        return replace(self, bases=renumbered, origin=self.digest)

    @classmethod
    def read(cls, path: Path, model: str, head_dims: Sequence[int]) -> Self:
        """`head_dims` are those of the model's pages."""
        artifact = Artifact.read(path, KIND, 1, VERSION)
        if artifact.model != model:
            raise KvtideError(f"{path} is the calibration of another model; run `kvtide calibrate` on this one")
        tensors = artifact.tensors
        try:
            bases = _read_bases(tensors) if artifact.version == VERSION else _read_version_1(tensors, head_dims[0])
            calibration = cls(model, tuple(bases), tensors["steps"], artifact.digest)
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
                {means.shape, weights.shape} == {(len(pages), 2, head_dims[page]) for page in pages}
                and means.shape == weights.shape
                and variances.ndim == 1
                and vectors.shape == (len(variances), means.size)
                and weights.min() > 0
                and (variances >= 0).all()
                for pages, means, weights, vectors, variances in self.bases
            )
            and self.steps.shape == (len(QUALITIES),)
            and bool(self.steps.min() > 0)
        )


def _read_bases(tensors: Mapping[str, NDArray[Any]]) -> Iterator[Basis]:
    for at in range(sum(name.startswith("pages.") for name in tensors)):
        yield Basis(*(tensors[f"{name}.{at}"] for name in Basis._fields))


def _read_version_1(tensors: Mapping[str, NDArray[Any]], head_dim: int) -> Iterator[Basis]:
    """Its bases follow each other through the pages, which all have one shape."""
    start = 0
    for at in range(sum(name.startswith("basis.") for name in tensors)):
        vectors = np.atleast_1d(tensors[f"basis.{at}"])
        end = start + vectors.shape[-1] // (2 * head_dim)
        means, weights = (np.atleast_1d(tensors[name])[start:end] for name in ("means", "weights"))
        yield Basis(np.arange(start, end), means, weights, vectors, tensors[f"variances.{at}"])
        start = end
