"""Reads the tensors under one prefix of a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, Self

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.step import Floats
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.operands import Linear, M, Role
from kvtide.models.spec import ModelSpec

Pack = Callable[[Weight, Role], M]
Order = NDArray[np.intp]  # rows of a matrix


@dataclass(frozen=True)
class Reader(Generic[M]):
    checkpoint: Checkpoint
    model: ModelSpec
    pack: Pack[M]
    prefix: str = "model."
    residual_scale: float = 1.0

    def within(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def floats(self, name: str, *shape: int) -> Floats:
        return self.checkpoint.tensor(self.prefix + name, shape).astype(np.float32)

    def gain(self, name: str, size: int | None = None) -> Floats:
        return self.floats(f"{name}.weight", size or self.model.hidden_size) + np.float32(self.model.gain_offset)

    def weight(self, rows: dict[str, int], columns: int | None = None) -> Weight:
        """Projections of one input, given as name and number of rows, as one matrix."""
        named = {f"{self.prefix}{name}.weight": count for name, count in rows.items()}
        return self.checkpoint.weight(named, columns or self.model.hidden_size)

    def bias(self, rows: dict[str, int]) -> Floats:
        return np.concatenate([self.floats(f"{name}.bias", count) for name, count in rows.items()])

    def linear(
        self, rows: dict[str, int], has_bias: bool = False, role: Role = "linear", columns: int | None = None
    ) -> Linear[M]:
        return Linear(self.pack(self.weight(rows, columns), role), self.bias(rows) if has_bias else None)

    def rows_of(self, weight: Weight, bias: Floats | None, order: Order, role: Role = "linear") -> Linear[M]:
        is_whole = np.array_equal(order, np.arange(weight.shape[-2]))
        matrix = self.pack(weight if is_whole else weight.take(order), role)
        return Linear(matrix, None if bias is None else np.take(bias, order, axis=-1))

    def output(self, name: str, columns: int, has_bias: bool = False) -> Linear[M]:
        """A projection back to the stream."""
        linear = self.linear({name: self.model.hidden_size}, has_bias, "output", columns)
        return linear._replace(scale=self.residual_scale)


def runs(*sizes: int, times: int = 1) -> list[Order]:
    """The rows of each of several parts that follow each other, perhaps many times over."""
    rows = np.arange(times * sum(sizes)).reshape(times, -1)
    return [part.ravel() for part in np.split(rows, np.cumsum(sizes[:-1]), axis=1)]
