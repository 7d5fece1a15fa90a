"""What the methods share: a file's tensors with their shapes checked, and the matrix that some of them make up."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvtide.models.checkpoints.codes import Codes, Scheme, unpack
from kvtide.models.checkpoints.damage import fetch_again
from kvtide.models.checkpoints.stored import FLOAT_TYPES, Entry, Indices, Stored, Whole, is_range
from kvtide.models.checkpoints.weight import Weight
from kvtide.support.errors import KvtideError

BITS = (2, 3, 4, 8)
Read = Callable[[Indices], NDArray[Any]]


class Method(Protocol):
    """Its repr is all that config.json adds to the meaning of the tensors, and goes into the checkpoint's digest."""

    def owner(self, name: str, entry: Entry) -> tuple[str, str] | None:
        """If this tensor has a matrix's codes: that matrix's name, and how the names of its other tensors begin."""

    def weight(self, name: str, parts: "Parts") -> Weight: ...


class Parts(NamedTuple):
    """The tensors of one matrix."""

    name: str  # of its codes
    stem: str
    entries: dict[str, Entry]  # all of the checkpoint's
    used: set[str]

    def codes(self, dtypes: Collection[str], ranks: Collection[int]) -> Entry:
        entry = self._take(self.name, dtypes)
        if len(entry.shape) not in ranks or not entry.nbytes:
            raise self.mismatch(self.name)
        return entry

    def has(self, suffix: str) -> bool:
        return self.stem + suffix in self.entries

    def take(self, suffix: str, dtypes: Collection[str] = FLOAT_TYPES, shape: tuple[int, ...] | None = None) -> Entry:
        name, path = self.stem + suffix, self.entries[self.name].path
        if name not in self.entries:
            raise KvtideError(f"{path}: {self.name} comes without {name}; {fetch_again(path)}")
        entry = self._take(name, dtypes)
        if not entry.nbytes or shape not in (None, entry.shape):
            raise self.mismatch(name)
        return entry

    def width(self, suffix: str, size: int, count: int, widths: Iterable[int]) -> int:
        """Of each of `count` groups in `size` rows or columns. Modules may differ, so the config only offers some."""
        fitting = [width for width in (size, *widths) if -(-size // width) == count]
        if not fitting:
            raise self.mismatch(self.stem + suffix)
        return min(fitting, key=lambda width: size % width > 0)

    def mismatch(self, name: str) -> KvtideError:
        entry = self.entries[name]
        return KvtideError(
            f"{entry.path}: {name} has shape {list(entry.shape)}, which fits neither its module's other tensors nor "
            "quantization_config; check that the config and the weights are from the same model"
        )

    def _take(self, name: str, dtypes: Collection[str]) -> Entry:
        entry = self.entries[name]
        if entry.dtype not in dtypes:
            raise KvtideError(f"{entry.path}: {name} has dtype {entry.dtype}; use a model with {' or '.join(dtypes)}")
        self.used.add(name)
        return entry


@dataclass(eq=False)
class Module(Stored):
    name: str
    scheme: Scheme
    num_rows: int
    columns: int
    codes: Read  # in the matrix's column order
    scales: Read
    zeros: Read | None = None
    groups: Entry | None = None  # g_idx: the group of each column
    wholes: tuple[Whole, ...] = ()  # what the above read from

    def __post_init__(self) -> None:
        self.row_bytes = self.scheme.row_bytes(self.columns)

    @property
    def column_order(self) -> Indices | None:
        return self._order

    def hold(self) -> object:
        return [whole.get() for whole in self.wholes] or None

    def read(self, rows: Indices) -> Codes:
        codes = self.codes(rows)[:, : self.columns]
        codes = np.ascontiguousarray(codes) if self._order is None else codes.take(self._order, axis=1)
        return Codes(self.scheme, codes, self.scales(rows), zeros=self.zeros(rows) if self.zeros else None)

    @cached_property
    def _order(self) -> Indices | None:
        """It brings each group's columns together."""
        if not self.groups or ((groups := self.groups.read()) == -1).all():  # -1 is left by a quantizer that had none
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], np.arange(self.columns) // self.scheme.group):
            raise KvtideError(
                f"{self.groups.path}: the g_idx of {self.name} does not make groups of {self.scheme.group} columns; "
                "use a model whose groups are all of one size"
            )
        return None if is_range(order) else order


def rows_of(whole: Whole) -> Read:
    return lambda rows: whole.get().take(rows, axis=0)


def unpack_stream(packed: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Each row is a stream of fields, the lowest bits first. Those that only fill its last word come out too."""
    packed = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return packed
    if bits != 3:
        return unpack(packed, bits).reshape(len(packed), -1)
    threes = np.pad(packed, ((0, 0), (0, -packed.shape[1] % 3))).reshape(-1, 3)
    words: NDArray[Any] = threes[:, 0] | threes[:, 1].astype("<u8") << 8 | threes[:, 2].astype("<u8") << 16
    # Halves move apart until each of the eight fields has a byte.
    for shift, mask in ((20, 0x00000FFF00000FFF), (10, 0x003F003F003F003F), (5, 0x0707070707070707)):
        words = (words | words << shift) & mask
    return words.view(np.uint8).reshape(len(packed), -1)


def words_for(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)
