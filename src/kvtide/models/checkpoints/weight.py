"""A matrix as a checkpoint yields it and a backend packs it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

Tensor = NDArray[Any]  # of bfloat16, float16 or float32


@dataclass(frozen=True, eq=False)
class Weight:
    scheme: str  # how the arrays hold the numbers: bfloat16, float16 or float32
    values: Tensor  # [out, in], or [experts, out, in]; C-contiguous

    @classmethod
    def of(cls, floats: Tensor) -> Self:
        return cls(floats.dtype.name, floats)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, expert: int) -> Self:
        return replace(self, values=self.values[expert])

    def regroup(self, *rows: int) -> Self:
        """The same rows in another shape: of all experts as one matrix, or the reverse."""
        return replace(self, values=self.values.reshape(*rows, self.shape[-1]))

    def take(self, rows: NDArray[np.intp]) -> Self:
        """These rows, in this order: of each expert, if it has several."""
        return replace(self, values=np.take(self.values, rows, axis=-2))

    def floats(self, dtype: DTypeLike, rows: Any = slice(None)) -> Tensor:
        """The numbers that some rows stand for, whatever the scheme."""
        return np.asarray(self.values[rows], dtype)
