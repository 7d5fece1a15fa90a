"""A matrix as a checkpoint yields it and a backend packs it. It reads rows only when it is asked for them."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from xxhash import xxh3_128

from kvtide.models.checkpoints.codes import Codes, Scheme
from kvtide.models.checkpoints.stored import Computed, FileFloats, Indices, Reordered, Stored, Tensor, Widened, is_range

__all__ = ["Tensor", "Weight"]

VERSION = 1  # raise it whenever the same stored rows come to give other codes: repacked copies must then miss
_SLICE_WEIGHTS = 2**19  # their codes and a decoder's temporaries stay in a core's own cache
_HELD_PARTS = 8  # enough for a fused matrix, or for a few experts that are read side by side


class Weight:
    """Rows of some stored tensors, in any order and shape: [out, in] or [experts, out, in] for a backend."""

    def __init__(self, parts: Sequence[Stored], rows: Indices, array: Tensor | None = None) -> None:
        """`rows` counts through all the parts, one after another. `array` has their numbers, if they are in memory."""
        self._parts, self._rows, self._array = tuple(parts), rows, array
        self._starts = (0, *accumulate(part.num_rows for part in parts))
        self._form: tuple[Scheme | str, Indices | None] | None = None
        self._held: deque[tuple[Stored, object]] | None = None
        self.shape: tuple[int, ...] = (*rows.shape, parts[0].columns)

    @staticmethod
    def whole(stored: Stored, *rows: int) -> "Weight":
        """All of its rows, in this shape."""
        return Weight([stored], _count_to(stored.num_rows).reshape(rows))

    @staticmethod
    def of(floats: Tensor) -> "Weight":
        *rows, columns = floats.shape
        stored = Computed(None, floats.dtype, math.prod(rows), columns, lambda: floats)
        return Weight([stored], _count_to(stored.num_rows).reshape(rows), floats)

    @staticmethod
    def computed(name: str, shape: Sequence[int], dtype: DTypeLike, make: Callable[[], Tensor]) -> "Weight":
        """`make` gives all of it, when some is read."""
        return Weight.whole(Computed(name, dtype, math.prod(shape[:-1]), shape[-1], make), *shape[:-1])

    @staticmethod
    def join(weights: Sequence["Weight"]) -> "Weight":
        """Their rows, one after another: of each expert, if they have several."""
        firsts = accumulate((weight._starts[-1] for weight in weights[:-1]), initial=0)
        rows = np.concatenate([weight._rows + first for weight, first in zip(weights, firsts, strict=True)], axis=-1)
        return Weight([part for weight in weights for part in weight._parts], rows)

    def holding(self) -> "Weight":
        """For reading in many slices. What a format must read whole is kept, as long as this or a view of it lives."""
        weight = Weight(self._parts, self._rows, self._array)
        weight._held = deque(maxlen=_HELD_PARTS)
        return weight

    def __getitem__(self, expert: int) -> "Weight":
        return self._view(self._rows[expert], None if self._array is None else self._array[expert])

    def regroup(self, *rows: int) -> "Weight":
        """The same rows in another shape: of all experts as one matrix, or the reverse."""
        return self._view(self._rows.reshape(rows))

    def take(self, rows: Indices) -> "Weight":
        """These rows, in this order: of each expert, if it has several."""
        return self._view(self._rows.take(rows, axis=-1))

    def take_columns(self, order: Indices) -> "Weight":
        """All columns, in this order."""
        return self if is_range(order) else Weight([Reordered(part, order) for part in self._parts], self._rows)

    def widened(self) -> "Weight":
        """With its quantized rows as float16."""
        return Weight([Widened(part) if isinstance(part.scheme, Scheme) else part for part in self._parts], self._rows)

    @property
    def scheme(self) -> Scheme | str:
        """What `read` gives: a scheme or a float type. It is float32 if the rows differ in that or in column order."""
        return self._common_form()[0]

    @property
    def float_type(self) -> str:
        """The narrowest that is sure to hold its numbers."""
        return scheme if isinstance(scheme := self.scheme, str) else "float32"

    @property
    def column_order(self) -> Indices | None:
        """For each column of the codes that `read` gives, the matrix's column."""
        return self._common_form()[1]

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(part.scheme, Scheme) for part, _ in self._used())

    @property
    def nbytes(self) -> int:
        return sum(part.row_bytes * count for part, count in self._used())

    @property
    def key(self) -> str | None:
        """Names the matrix within its checkpoint, without reading it. None if some rows are from no file."""
        state = xxh3_128(repr((VERSION, self.shape)).encode())
        for part, rows, _ in self._pieces(self._rows.ravel()):
            if part.name is None:
                return None
            state.update(repr((part.name, part.scheme, len(rows))).encode())
            state.update(rows.astype("<i4").data)
        return state.hexdigest()

    def runs(self) -> list["Weight"]:
        """The rows, cut wherever the scheme or the column order changes. Floats alone are never cut."""
        rows = self._rows.ravel()
        edges, last = [0], None
        for part, _, place in self._pieces(rows) if self.is_quantized else ():
            if last and not _are_alike(part, last):
                edges.append(place.start)
            last = part
        return [self._view(rows[start:stop]) for start, stop in pairwise([*edges, len(rows)])]

    def slices(self, multiple: int = 1) -> list[slice]:
        """As many rows as are best read at once, in turn."""
        return _slices(self.shape[0], self.shape[-1], multiple)

    def read(self, rows: Any = ...) -> Codes | Tensor:
        """As they are stored, if they are all stored alike."""
        if isinstance(scheme := self.scheme, str):
            return self.floats(scheme, rows)
        found: list[Any] = [part.read(own) for part, own, _ in self._reading(self._rows[rows].ravel())]
        return Codes.join(found) if found[1:] else found[0]

    def floats(self, dtype: DTypeLike, rows: Any = ...) -> Tensor:
        """The numbers that some rows stand for, whatever the scheme."""
        if self._array is not None:
            return np.asarray(self._array[rows], dtype)
        chosen, columns = np.asarray(self._rows[rows]), self.shape[-1]
        out = np.empty((chosen.size, columns), dtype)
        for part, own, place in self._reading(chosen.ravel()):
            is_copy = isinstance(part, FileFloats) and part.scheme == out.dtype.name and is_range(own)  # no temporaries
            for some in [slice(None)] if is_copy else _slices(len(own), columns):
                part.fill(own[some], out[place][some])
        return out.reshape(*chosen.shape, columns)

    @property
    def values(self) -> Tensor:
        """All the numbers."""
        return self.floats(self.float_type)

    def _view(self, rows: Indices, array: Tensor | None = None) -> "Weight":
        view = Weight(self._parts, rows, array)
        view._held = self._held
        return view

    def _reading(self, rows: Indices) -> Iterator[tuple[Stored, Indices, slice]]:
        for part, own, place in self._pieces(rows):
            held = part.hold()
            if self._held is not None and held is not None and part not in dict(self._held.copy()):
                self._held.append((part, held))
            yield part, own, place

    def _common_form(self) -> tuple[Scheme | str, Indices | None]:
        if self._form is None:
            first, *others = (part for part, _ in self._used())
            is_shared = all(_are_alike(first, other) for other in others)
            self._form = (first.scheme, first.column_order) if is_shared else ("float32", None)
        return self._form

    def _used(self) -> list[tuple[Stored, int]]:
        """Each with its number of rows here."""
        if len(self._parts) == 1:
            return [(self._parts[0], self._rows.size)]
        counts = np.bincount(self._owners(self._rows.ravel()))
        return [(self._parts[at], int(counts[at])) for at in np.flatnonzero(counts)]

    def _pieces(self, rows: Indices) -> Iterator[tuple[Stored, Indices, slice]]:
        """For each stretch of rows from one part: the part, its own numbers for them, and their place in `rows`."""
        if len(self._parts) == 1 or not len(rows):
            yield self._parts[0], rows, slice(0, len(rows))
            return
        owners = self._owners(rows)
        for start, stop in pairwise([0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(rows)]):
            yield self._parts[owners[start]], rows[start:stop] - self._starts[owners[start]], slice(start, stop)

    def _owners(self, rows: Indices) -> Indices:
        return np.searchsorted(self._starts, rows, side="right") - 1


def _are_alike(first: Stored, second: Stored) -> bool:
    if first.scheme != second.scheme:
        return False
    one, other = first.column_order, second.column_order
    return one is other if one is None or other is None else np.array_equal(one, other)


def _slices(count: int, columns: int, multiple: int = 1) -> list[slice]:
    step = max(1, _SLICE_WEIGHTS // columns // multiple) * multiple
    return [slice(at, min(at + step, count)) for at in range(0, count, step)]


@lru_cache(64)
def _count_to(count: int) -> Indices:
    """Shared, since a checkpoint may have tens of thousands of tensors in a few shapes."""
    rows = np.arange(count, dtype=np.int32)
    rows.flags.writeable = False
    return rows
