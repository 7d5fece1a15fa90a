"""Shows a file's tensors under other names. Each method takes transformers' name first, and then the file's."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from kvtide.models.checkpoints.gguf.metadata import Metadata
from kvtide.models.checkpoints.stored import Indices
from kvtide.models.checkpoints.weight import Tensor, Weight
from kvtide.models.spec import ModelSpec


@dataclass(frozen=True)
class View:
    """A tensor's shape is checked as it is taken. So take it before making anything of a size from the metadata."""

    metadata: Metadata
    model: ModelSpec
    shown: dict[str, Weight] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    prefix: str = "model."
    stored_prefix: str = ""

    def of_layer(self, index: int) -> Self:
        return replace(self, prefix=f"model.layers.{index}.", stored_prefix=f"blk.{index}.")

    def within(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, own: str) -> bool:
        return f"{self.stored_prefix}{own}.weight" in self.metadata.file.tensors

    def skip(self, *names: str) -> None:
        self.used.update(f"{self.stored_prefix}{own}.weight" for own in names)

    def stored(self, own: str, *shape: int) -> Weight:
        self.used.add(self.stored_prefix + own)
        return self.metadata.weight(self.stored_prefix + own, *shape)

    def matrix(self, own: str, rows: int, columns: int | None = None) -> Weight:
        return self.stored(f"{own}.weight", rows, columns or self.model.hidden_size)

    def parts(self, rows: dict[str, int], fused: str, *, of_bias: bool = False) -> list[Weight]:
        """Projections of the stream, which a file has apart or as one. A bias comes as a column."""
        kind, columns = ("bias", 1) if of_bias else ("weight", self.model.hidden_size)
        if f"{self.stored_prefix}{fused}.{kind}" not in self.metadata.file.tensors:
            return [self.stored(f"{own}.{kind}", count, columns) for own, count in rows.items()]
        whole = self.stored(f"{fused}.{kind}", sum(rows.values()), columns)
        return [whole.take(np.arange(*span)) for span in pairwise(accumulate(rows.values(), initial=0))]

    def show(self, name: str, weight: Weight) -> None:
        self.shown[self.prefix + name] = weight

    def compute(self, name: str, shape: tuple[int, ...], make: Callable[[], Tensor], dtype: DTypeLike = "f4") -> None:
        self.show(name, Weight.computed(self.prefix + name, shape, dtype, make))

    def flatten(self, name: str, column: Weight) -> None:
        self.compute(name, column.shape[:1], lambda: column.values)

    def rename(self, name: str, own: str, *shape: int) -> None:
        self.show(name, self.stored(own, *shape))

    def linear(self, name: str, own: str, rows: int, columns: int | None = None, has_bias: bool = False) -> None:
        self.show(f"{name}.weight", self.matrix(own, rows, columns))
        if has_bias:
            self.rename(f"{name}.bias", f"{own}.bias", rows)

    def output(self, name: str, own: str, columns: int, has_bias: bool = False) -> None:
        self.linear(name, own, self.model.hidden_size, columns, has_bias)

    def gain(self, name: str, own: str, size: int | None = None) -> None:
        """The converter has added the family's offset, which is exact to take away and add again."""
        gain, offset = self.stored(f"{own}.weight", size or self.model.hidden_size), self.model.gain_offset
        self.compute(f"{name}.weight", gain.shape, lambda: gain.floats(np.float32) - np.float32(offset))


def transposed(first: int, second: int, *, times: int = 1, size: int = 1) -> Indices:
    """The order that makes [times, second, first, size] of rows that lie as [times, first, second, size]."""
    return np.arange(times * first * second * size).reshape(times, first, second, size).swapaxes(1, 2).ravel()
