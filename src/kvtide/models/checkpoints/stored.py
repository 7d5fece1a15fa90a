"""The rows of one tensor as a file holds them. A format says how they become floats or codes."""

import math
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kvtide.models.checkpoints.codes import Codes, Scheme
from kvtide.models.checkpoints.damage import fetch_again
from kvtide.support.errors import KvtideError

Tensor = NDArray[Any]  # of bfloat16, float16 or float32
Indices = NDArray[np.integer]

FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}  # by their names in a file
_OTHER_TYPES = {"I8": "int8", "I32": "<i4", "I64": "<i8", "F8_E8M0": "float8_e8m0fnu"}
_GAP_BYTES = 2**14  # reading through a shorter gap costs less than another call


class Extent(NamedTuple):
    """Rows of one size, one after another in a file. The file is open only while it is read."""

    path: Path
    offset: int
    row_bytes: int

    def read(self, rows: Indices, out: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
        out = np.empty((len(rows), self.row_bytes), np.uint8) if out is None else out
        try:
            with self.path.open("rb", buffering=0) as file:
                if is_range(rows):
                    self._fill(file.fileno(), int(rows[0]), out)
                    return out
                order = np.argsort(rows, kind="stable")
                ascending = rows[order]
                gaps = np.flatnonzero(np.diff(ascending) > 1 + _GAP_BYTES // self.row_bytes) + 1
                for start, stop in pairwise([0, *gaps, len(rows)]):
                    first, last = int(ascending[start]), int(ascending[stop - 1])
                    span = np.empty((last + 1 - first, self.row_bytes), np.uint8)
                    self._fill(file.fileno(), first, span)
                    out[order[start:stop]] = span[ascending[start:stop] - first]
        except OSError as error:
            raise KvtideError(f"cannot read {self.path}: {error.strerror}; check the file and its disk") from error
        return out

    def _fill(self, descriptor: int, row: int, out: NDArray[np.uint8]) -> None:
        rest, offset = out.reshape(-1).data, self.offset + row * self.row_bytes
        while rest:
            if not (size := os.preadv(descriptor, [rest[: 2**30]], offset)):  # macOS refuses 2 GiB at once
                raise KvtideError(f"{self.path} was cut short while it was being read; {fetch_again(self.path)}")
            rest, offset = rest[size:], offset + size


class Entry(NamedTuple):
    """A tensor in a safetensors header."""

    path: Path
    offset: int
    nbytes: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def float_type(self) -> str:
        return FLOAT_TYPES[self.dtype]

    @property
    def extent(self) -> Extent:
        """Along its last axis."""
        return Extent(self.path, self.offset, self.nbytes // math.prod(self.shape[:-1]))

    def read(self) -> NDArray[Any]:
        data = Extent(self.path, self.offset, self.nbytes).read(np.zeros(1, np.intp))
        return data.view(FLOAT_TYPES.get(self.dtype) or _OTHER_TYPES[self.dtype]).reshape(self.shape)


class Whole:
    """An array that can only be made whole. It is made once for all threads, and lasts while anyone holds it."""

    def __init__(self, make: Callable[[], NDArray[Any]]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._made: Callable[[], NDArray[Any] | None] = lambda: None

    def get(self) -> NDArray[Any]:
        with self._lock:
            if (array := self._made()) is None:
                array = self._make()
                self._made = weakref.ref(array)
            return array


class Stored(ABC):
    name: str | None  # unique in its checkpoint. None if it is from no file
    scheme: Scheme | str  # or the name of a float type
    num_rows: int
    columns: int
    row_bytes: int

    @property
    def column_order(self) -> Indices | None:
        """For each column of the codes, the matrix's column. Floats have none."""
        return None

    def hold(self) -> object:
        """Reads are cheaper for as long as the caller keeps this."""
        return None

    @abstractmethod
    def read(self, rows: Indices) -> Codes | Tensor:
        """At least one row, in any order, from any thread."""

    def fill(self, rows: Indices, out: Tensor) -> None:
        """With the numbers that the rows stand for."""
        found, order = self.read(rows), self.column_order
        floats = found.floats() if isinstance(found, Codes) else found
        out[:] = floats if order is None else floats.take(np.argsort(order), axis=1)


class FileFloats(Stored):
    def __init__(self, name: str, dtype: DTypeLike, num_rows: int, extent: Extent) -> None:
        self._dtype, self._extent = np.dtype(dtype), extent
        self.name, self.scheme, self.num_rows, self.row_bytes = name, self._dtype.name, num_rows, extent.row_bytes
        self.columns = extent.row_bytes // self._dtype.itemsize

    def read(self, rows: Indices) -> Tensor:
        return self._extent.read(rows).view(self._dtype)

    def fill(self, rows: Indices, out: Tensor) -> None:
        if out.dtype == self._dtype:
            self._extent.read(rows, out.view(np.uint8))
        else:
            super().fill(rows, out)


class Computed(Stored):
    """Floats that a function gives, all at once."""

    def __init__(self, name: str | None, dtype: DTypeLike, num_rows: int, columns: int, make: Callable[[], Tensor]):
        self._dtype, self._whole = np.dtype(dtype), Whole(make)
        self.name, self.scheme, self.num_rows, self.columns = name, self._dtype.name, num_rows, columns
        self.row_bytes = columns * self._dtype.itemsize

    def hold(self) -> object:
        return self._whole.get()

    def read(self, rows: Indices) -> Tensor:
        return np.asarray(self._whole.get().reshape(self.num_rows, self.columns)[rows], self._dtype, order="C")


class Reordered(Stored):
    """Its column j is column `order[j]` of another. Codes stay where they are, since their groups must stay whole."""

    def __init__(self, inner: Stored, order: Indices) -> None:
        self._inner, self._order = inner, order
        self.name = inner.name and f"{inner.name}, columns {order.tolist()}"
        self.scheme, self.num_rows, self.columns = inner.scheme, inner.num_rows, inner.columns
        self.row_bytes = inner.row_bytes

    @property
    def column_order(self) -> Indices | None:
        if not isinstance(self.scheme, Scheme):
            return None
        places, own = np.argsort(self._order), self._inner.column_order
        return places if own is None else places[own]

    def hold(self) -> object:
        return self._inner.hold()

    def read(self, rows: Indices) -> Codes | Tensor:
        found = self._inner.read(rows)
        return found if isinstance(found, Codes) else found.take(self._order, axis=1)


class Widened(Stored):
    """Another's numbers, rounded to float16. It has no name, so that no copy of it is kept."""

    def __init__(self, inner: Stored) -> None:
        self._inner, self.name, self.scheme = inner, None, "float16"
        self.num_rows, self.columns, self.row_bytes = inner.num_rows, inner.columns, 2 * inner.columns

    def hold(self) -> object:
        return self._inner.hold()

    def read(self, rows: Indices) -> Tensor:
        self._inner.fill(rows, out := np.empty((len(rows), self.columns), np.float16))
        return out


def is_range(rows: Indices) -> bool:
    return bool((rows[1:] - rows[:-1] == 1).all())
