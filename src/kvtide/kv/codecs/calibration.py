"""What the svd codec knows of a model, and its file."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.layout import BlockLayout
from kvtide.contract.step import Floats
from kvtide.kv.codecs.base import QUALITIES
from kvtide.support.artifacts import Artifact
from kvtide.support.errors import KvtideError

KIND, VERSION = "calibration", 1
# A component with less variance than this, in squared steps, would round to zero nearly every time.
_LEAST_VARIANCE = 0.06


@dataclass(frozen=True, eq=False)
class Calibration:
    """Pages fall into groups of consecutive ones. A token's components in a group are

        basis @ (weights * (its keys before RoPE and its values - means))

    where the weights make an error of one size equally harmful in every channel.
    """

    model: str  # a digest
    means: Floats  # [pages, 2, head_dim]
    weights: Floats  # as the means
    bases: tuple[NDArray[np.float16], ...]  # for each group, orthonormal [components, its pages * 2 * head_dim]
    variances: tuple[Floats, ...]  # for each group, falling [components]
    steps: Floats  # for each quality

    @cached_property
    def digest(self) -> str:
        return self._artifact({}).digest

    def ranks(self, quality: int) -> list[int]:
        """How many of each group's components this quality's step leaves anything of."""
        step = float(self.steps[quality - 1])
        return [int((variances > _LEAST_VARIANCE * step * step).sum()) for variances in self.variances]

    def basis_bytes(self, quality: int) -> int:
        """As float32, for the matrix products."""
        return 4 * sum(basis[:rank].size for basis, rank in zip(self.bases, self.ranks(quality), strict=True))

    @classmethod
    def read(cls, path: Path, model: str, layout: BlockLayout) -> Self:
        artifact = Artifact.read(path, KIND, VERSION)
        if artifact.model != model:
            raise KvtideError(f"{path} is the calibration of another model; run `kvtide calibrate` on this one")
        tensors = artifact.tensors
        groups = range(sum(name.startswith("basis.") for name in tensors))
        try:
            bases, variances = (tuple(tensors[f"{name}.{at}"] for at in groups) for name in ("basis", "variances"))
            calibration = cls(model, tensors["means"], tensors["weights"], bases, variances, tensors["steps"])
        except KeyError as error:
            raise KvtideError(f"{path} lacks the tensor {error}; run `kvtide calibrate` again") from error
        if not calibration._fits(layout) or not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise KvtideError(f"{path} holds tensors of wrong shapes or values; run `kvtide calibrate` again")
        return calibration

    def write(self, path: Path, notes: dict[str, str]) -> None:
        self._artifact(notes).write(path)

    def _artifact(self, notes: dict[str, str]) -> Artifact:
        tensors = {f"basis.{at}": basis for at, basis in enumerate(self.bases)}
        variances = {f"variances.{at}": variances for at, variances in enumerate(self.variances)}
        shared = {"means": self.means, "weights": self.weights, "steps": self.steps}
        return Artifact(KIND, VERSION, self.model, {**shared, **tensors, **variances}, notes)

    def _fits(self, layout: BlockLayout) -> bool:
        shape = (layout.num_layers * layout.num_kv_heads, 2, layout.head_dim)
        return (
            self.means.shape == self.weights.shape == shape
            and all(
                basis.ndim == 2 and basis.shape[1] % (2 * layout.head_dim) == 0 and variances.shape == basis.shape[:1]
                for basis, variances in zip(self.bases, self.variances, strict=True)
            )
            and sum(basis.shape[1] for basis in self.bases) == self.means.size
            and self.steps.shape == (len(QUALITIES),)
            and bool(self.steps.min() > 0 and self.weights.min() > 0)
        )
