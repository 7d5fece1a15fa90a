"""A matrix as a checkpoint yields it and a backend packs it."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

Tensor = NDArray[Any]  # of bfloat16, float16 or float32


class Weight(NamedTuple):
    scheme: str  # how the arrays hold the numbers: bfloat16, float16 or float32
    values: Tensor  # [out, in], C-contiguous

    @classmethod
    def of(cls, floats: Tensor) -> Self:
        return cls(floats.dtype.name, floats)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def floats(self, dtype: DTypeLike, rows: Any = slice(None)) -> Tensor:
        """The numbers that some rows stand for, whatever the scheme."""
        return np.asarray(self.values[rows], dtype)
