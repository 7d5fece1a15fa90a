"""Repacks a file's quantized weights into the kernels' panels, a slice at a time on several threads."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtide.backends.cpu import _native
from kvtide.models.checkpoints.codes import Codes, Scheme
from kvtide.models.checkpoints.weight import Weight
from kvtide.support.errors import KvtideError

Bytes = NDArray[np.uint8]

# Raise this when panels come out differently: cached copies must then miss.
LAYOUT_VERSION = 1
# As in kernels.h.
_GROUP, _STRETCH, _MIN_SCALE_GROUP, _LINE_BYTES = 32, 256, 16, 64
_LEVELS = ("integer", "iq4", "e2m1", "e4m3")
_SCALE_TYPES = ("bfloat16", "float16", "float32", "float8_e8m0fnu")
_MAX_THREADS = 8  # with more, they only wait for Python's lock


def panel_scheme(scheme: Scheme | str, columns: int) -> Scheme | None:
    """The nearest scheme that panels have, if any. It holds the same values, with some scales repeated."""
    if isinstance(scheme, str):
        return None
    group, span = (_STRETCH if size >= columns else math.gcd(size, _STRETCH) for size in (scheme.group, scheme.span))
    has_shift = scheme.zero or scheme.has_zeros or scheme.has_offsets
    if (
        group < (_GROUP if scheme.levels == "iq4" else _MIN_SCALE_GROUP)
        or (scheme.has_factors and span != _STRETCH)
        or (scheme.levels != "integer" and has_shift)
    ):
        return None
    bits = {1: 2, 7: 8}.get(scheme.bits, scheme.bits)
    return replace(scheme, bits=bits, group=group, span=span if scheme.has_factors else group)


def native_scheme(scheme: Scheme) -> tuple[int, int, int, int, int, bool, bool, bool, bool]:
    """Of one that `panel_scheme` gave. A byte for each of Q2_K's four-bit factors would make it a fifth larger."""
    pairs_factors = scheme.bits == 2 and scheme.has_factors and scheme.has_offsets
    types = _LEVELS.index(scheme.levels), _SCALE_TYPES.index(scheme.scale_type)
    flags = scheme.has_zeros, scheme.has_factors, scheme.has_offsets, pairs_factors
    return scheme.bits, scheme.group, *types, scheme.zero, *flags


class CodedMatrices(NamedTuple):
    """A matrix of one scheme, or one for each expert, that a model knows of but has no data for yet."""

    weight: Weight
    scheme: Scheme
    gated: bool
    numbers: list[int]
    matrix_bytes: int

    @classmethod
    def add(cls, model: _native.Model, weight: Weight, scheme: Scheme, gated: bool) -> "CodedMatrices":
        *experts, rows, columns = weight.shape
        shape = native_scheme(scheme), rows, columns, gated
        order = np.ascontiguousarray(() if weight.column_order is None else weight.column_order, np.int32)
        numbers = [model.add_codes(*shape, order) for _ in range(math.prod(experts))]
        return cls(weight, scheme, gated, numbers, model.packed_bytes(*shape))

    @property
    def nbytes(self) -> int:
        """Whole cache lines, so that the next ones start on one."""
        return -(-len(self.numbers) * self.matrix_bytes // _LINE_BYTES) * _LINE_BYTES

    def place(self, model: _native.Model, data: Bytes) -> None:
        for at, number in enumerate(self.numbers):
            model.place_codes(number, data[at * self.matrix_bytes :][: self.matrix_bytes])


def repack(model: _native.Model, matrices: Iterable[CodedMatrices], threads: int) -> Iterator[Bytes]:
    """The bytes of all of them, in order. Only a few slices are in memory at once."""
    threads = min(threads, _MAX_THREADS)
    pending: deque[Future[Bytes]] = deque()
    with ThreadPoolExecutor(threads, "repack") as pool:
        for own in matrices:
            for weight, rows in _slices(own):
                pending.append(pool.submit(_pack_rows, model, own, weight, rows))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
            pending.append(pool.submit(np.zeros, own.nbytes - len(own.numbers) * own.matrix_bytes, np.uint8))
        yield from (future.result() for future in pending)


def _slices(matrices: CodedMatrices) -> Iterator[tuple[Weight, NDArray[np.intp]]]:
    """A gated slice has its gates and then their up projections, as a whole matrix does."""
    halves = 1 + matrices.gated
    whole = matrices.weight.holding()  # what it holds goes with its last slice
    for weight in [whole] if len(whole.shape) == 2 else map(whole.__getitem__, range(whole.shape[0])):
        rows = np.arange(weight.shape[0]).reshape(halves, -1)
        for some in weight.slices(halves * _GROUP):
            yield weight, rows[:, some.start // halves : some.stop // halves].ravel()


def _pack_rows(model: _native.Model, matrices: CodedMatrices, weight: Weight, rows: NDArray[np.intp]) -> Bytes:
    codes, columns, scheme = weight.read(rows), weight.shape[1], matrices.scheme
    assert isinstance(codes, Codes)
    if scheme.levels == "e4m3" and (codes.codes & 127).max() == 127:  # the kernels would read it as 480
        raise KvtideError("an FP8 matrix has weights that are NaN; download the model again, or quantize it again")

    def flat(array: NDArray[Any] | None, size: int, new_size: int) -> Bytes:
        if array is None:
            return np.empty(0, np.uint8)
        if size != new_size:
            array = array.take(np.arange(0, columns, new_size) // size, axis=1)
        return array.reshape(-1).view(np.uint8)

    groups, spans = (codes.scheme.group, scheme.group), (codes.scheme.span, scheme.span)
    arrays = (
        flat(codes.codes, 1, 1),
        flat(codes.scales, *spans),
        flat(codes.factors, *groups),
        flat(codes.offsets, *spans),
        flat(codes.offset_factors, *groups),
        flat(codes.zeros, *groups),
    )
    native = native_scheme(scheme)
    packed = np.empty(model.packed_bytes(native, len(rows), columns, matrices.gated), np.uint8)
    model.pack_codes(native, columns, matrices.gated, arrays, packed)
    return packed
