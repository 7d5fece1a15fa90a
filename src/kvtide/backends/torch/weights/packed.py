"""The one layout of quantized weights on the device. It holds the numbers of `Codes`, and changes none.

Every array is [experts, steps along a row, rows], so that what a tile of rows needs next is contiguous. Codes are cut
into at most two planes of 8, 4, 2 or 1 bits, lowest first. A plane's step is four words, which hold 128 / bits
columns. Pairs of columns go to the four in turn, since that is how a tensor core deals them to four threads.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from kvtide.models.checkpoints.codes import Scheme

STEP_BITS = 128
WHOLE_ROW = 2**30  # as a group or a span, so that rows of any length share a compiled kernel


class Arrays(NamedTuple):
    """As in `Codes`, but for the planes."""

    low: Tensor | None  # of int32, with a last axis of four
    high: Tensor | None
    scales: Tensor  # e8m0 as uint8
    factors: Tensor | None  # with offsets, each is the upper half of an integer, over its offset factor
    offsets: Tensor | None
    zeros: Tensor | None


@dataclass(frozen=True)
class Run:
    """Consecutive rows in one scheme, of some experts. A dense matrix has one expert."""

    scheme: Scheme
    first_row: int
    columns: int
    experts: Tensor  # of int32: whose rows lie at each index of the arrays' first axis
    orders: Tensor | None  # [experts, columns] of int32: as Weight.column_order
    arrays: Arrays

    @classmethod
    def empty(
        cls, scheme: Scheme, rows: range, columns: int, experts: list[int], has_orders: bool, place: torch.device
    ) -> Self:
        def array(is_present: object, width: int, dtype: torch.dtype, *last: int) -> Tensor | None:
            shape = len(experts), -(-columns // width), len(rows), *last
            return torch.empty(shape, dtype=dtype, device=place) if is_present else None

        if scheme.span >= columns:
            scheme = replace(scheme, group=WHOLE_ROW if scheme.group >= columns else scheme.group, span=WHOLE_ROW)
        wide = torch.uint8 if scheme.scale_type == "float8_e8m0fnu" else getattr(torch, scheme.scale_type)
        low, high = (array(bits, STEP_BITS // (bits or 1), torch.int32, 4) for bits in plane_bits(scheme))
        scales = array(True, scheme.span, wide)
        assert scales is not None
        arrays = Arrays(
            low,
            high,
            scales,
            array(scheme.has_factors, scheme.group, _factors_type(scheme)),
            array(scheme.has_offsets, scheme.span, wide),
            array(scheme.has_zeros, scheme.group, torch.uint8),
        )
        orders = torch.empty((len(experts), columns), dtype=torch.int32, device=place) if has_orders else None
        return cls(scheme, rows.start, columns, torch.tensor(experts, dtype=torch.int32).to(place), orders, arrays)

    @property
    def num_rows(self) -> int:
        return self.arrays.scales.shape[2]

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.num_rows)

    def write(self, index: int, rows: slice, codes: Tensor, scales: Tensor, *others: Tensor | None) -> None:
        """Takes the arrays of `Codes`, for some rows of the expert at `index`."""
        factors, offsets, offset_factors, zeros = others
        if factors is not None and offset_factors is not None:
            half = 4 * _factors_type(self.scheme).itemsize
            if half == 4 and (factors.view(torch.uint8) | offset_factors).max() > 15:
                raise ValueError(f"the factors of {self.scheme} must fit four bits")
            factors = factors.short() << half | offset_factors
        low, high = plane_bits(self.scheme)
        planes = low and _plane(codes, low), high and _plane(codes >> low, high)
        for array, own in zip(self.arrays, (*planes, scales, factors, offsets, zeros), strict=True):
            if array is not None:
                assert isinstance(own, Tensor)
                array[index, :, rows] = own.transpose(0, 1)

    def floats(self, index: int, rows: slice | Tensor) -> Tensor:
        """In float32, and in the order of the codes' columns."""
        scheme, columns = self.scheme, self.columns
        low, high, scales, factors, offsets, zeros = (
            None if array is None else array[index][:, rows].transpose(0, 1) for array in self.arrays
        )

        def spread(array: Tensor, width: int) -> Tensor:
            return array[..., None].expand(-1, -1, min(width, columns)).flatten(1)[:, :columns]

        def product(of_spans: Tensor, of_groups: Tensor | None) -> Tensor:
            of_spans = of_spans.view(getattr(torch, scheme.scale_type)).float()
            if of_groups is None:
                return spread(of_spans, scheme.span)
            spans = torch.arange(of_groups.shape[1], device=of_spans.device) * scheme.group // scheme.span
            return spread(of_spans[:, spans] * of_groups, scheme.group)

        assert scales is not None
        if low is None:
            return scales.float()
        low_bits, high_bits = plane_bits(scheme)
        codes = _codes(low, low_bits)[:, :columns]
        if high is not None:
            codes |= _codes(high, high_bits)[:, :columns] << low_bits
        offset_factors = None
        if factors is not None and offsets is not None:
            half = 4 * factors.itemsize
            factors, offset_factors = factors >> half, factors & (2**half - 1)
        values = codes.float() if scheme.levels == "integer" else _table(scheme).to(codes.device)[codes]
        values -= scheme.zero if zeros is None else spread(zeros, scheme.group)
        values *= product(scales, factors)
        return values if offsets is None else values.sub_(product(offsets, offset_factors))


@dataclass(frozen=True)
class Packed:
    """[out, in] or [experts, out, in]. Each row of each expert is in one run."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # of the activations, to which a product rounds the weights
    runs: tuple[Run, ...]
    weight_format: str  # as in Backend

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for run in self.runs for array in (*run.arrays, run.orders) if array is not None)


Matrix = Tensor | Packed


def float_scheme(float_type: str) -> Scheme:
    """For floats among quantized rows: there are no codes, and each weight is its own scale."""
    return Scheme(0, 1, 1, float_type, zero=-1)


def plane_bits(scheme: Scheme) -> tuple[int, int]:
    """0 for a plane that it lacks."""
    bits = 8 if scheme.bits == 7 else scheme.bits
    low = 1 << bits.bit_length() >> 1
    return low, bits - low


def _factors_type(scheme: Scheme) -> torch.dtype:
    """Groups of 16 with offsets, as in Q2_K, have factors of four bits. Bytes would add half a bit a weight."""
    return torch.int8 if not scheme.has_offsets else torch.uint8 if scheme.group == 16 else torch.int16


@cache
def _table(scheme: Scheme) -> Tensor:
    return torch.from_numpy(scheme.table)


def _plane(codes: Tensor, bits: int) -> Tensor:
    """The lowest bits of each code, as [rows, steps, 4]."""
    codes = functional.pad(codes & (2**bits - 1), (0, -codes.shape[1] % (STEP_BITS // bits)))
    fields = codes.reshape(len(codes), -1, 16 // bits, 4, 2).transpose(2, 3).reshape(len(codes), -1, 8 // bits)
    packed = fields[..., 0].contiguous()
    for at in range(1, 8 // bits):
        packed |= fields[..., at] << at * bits
    return packed.view(torch.int32).view(len(codes), -1, 4)


def _codes(plane: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=plane.device).view(-1, 1, 2).expand(-1, 4, 2)
    pairs = plane.repeat_interleave(2, dim=2)[:, :, None]
    return (pairs >> shifts.flatten(1)).bitwise_and_(2**bits - 1).flatten(1)
