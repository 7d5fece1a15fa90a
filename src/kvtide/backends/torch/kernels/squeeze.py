"""16-bit pages to 8 or 4 bits a number and back, for blocks that stay on the device. See `portable.squeeze`."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from kvtide.backends.torch.kernels.paging import HALF_MAX, PAGE_ROWS
from kvtide.backends.torch.operands import power_of_two

HALF_ROWS = tl.constexpr(PAGE_ROWS.value // 2)


def squeeze(source: Tensor, sources: Tensor, target: Tensor, targets: Tensor, head_dim: int, bits: int) -> None:
    grid = len(sources), source.shape[1] // (4 * PAGE_ROWS.value * head_dim), 2
    constants = head_dim, power_of_two(head_dim), bits, True
    _convert[grid](source, sources, source.stride(0), target, targets, target.stride(0), *constants)


def expand(source: Tensor, sources: Tensor, target: Tensor, targets: Tensor, head_dim: int, bits: int) -> None:
    grid = len(sources), target.shape[1] // (4 * PAGE_ROWS.value * head_dim), 2
    constants = head_dim, power_of_two(head_dim), bits, False
    _convert[grid](target, targets, target.stride(0), source, sources, source.stride(0), *constants)


@triton.jit
def _convert(
    wide, wide_rows, wide_stride, narrow, narrow_rows, narrow_stride,
    HEAD_DIM: tl.constexpr, LANES: tl.constexpr, BITS: tl.constexpr, IS_SQUEEZING: tl.constexpr,
):  # fmt: skip
    """A program takes the keys or the values of one page, as [channels, rows] in two halves."""
    row, page, side = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    channels, rows = tl.arange(0, LANES)[:, None], tl.arange(0, HALF_ROWS)[None, :]
    is_real = channels < HEAD_DIM
    half_page = wide + tl.load(wide_rows + row) * wide_stride + (page * 2 + side) * (2 * PAGE_ROWS * HEAD_DIM)
    row_stride = tl.where(side == 0, 1, HEAD_DIM)
    early = half_page.to(tl.pointer_type(tl.float16)) + channels * tl.where(side == 0, PAGE_ROWS, 1) + rows * row_stride
    late = early + HALF_ROWS * row_stride

    record = narrow + tl.load(narrow_rows + row) * narrow_stride
    record += ((page * 2 + side) * HEAD_DIM + channels) * (4 + PAGE_ROWS * BITS // 8)
    range_at, codes_at = record.to(tl.pointer_type(tl.float16)), record + 4 + rows
    top: tl.constexpr = (1 << BITS) - 1
    if IS_SQUEEZING:
        first = tl.load(early, mask=is_real, other=0.0).to(tl.float32)
        second = tl.load(late, mask=is_real, other=0.0).to(tl.float32)
        low = tl.min(tl.minimum(first, second), axis=1)[:, None]
        step = ((tl.max(tl.maximum(first, second), axis=1)[:, None] - low) / top).to(tl.float16)
        tl.store(range_at, low.to(tl.float16), mask=is_real)
        tl.store(range_at + 1, step, mask=is_real)
        size = tl.maximum(step.to(tl.float32), 1e-30)
        first_codes = tl.minimum((first - low) / size + 0.5, top).to(tl.int32)
        second_codes = tl.minimum((second - low) / size + 0.5, top).to(tl.int32)
        if BITS == 4:
            first_codes |= second_codes << 4
        else:
            tl.store(codes_at + HALF_ROWS, second_codes.to(tl.uint8), mask=is_real)
        tl.store(codes_at, first_codes.to(tl.uint8), mask=is_real)
    else:
        low = tl.load(range_at, mask=is_real, other=0.0).to(tl.float32)
        size = tl.load(range_at + 1, mask=is_real, other=0.0).to(tl.float32)
        first_codes = tl.load(codes_at, mask=is_real, other=0).to(tl.int32)
        second_codes = first_codes >> 4 if BITS == 4 else tl.load(codes_at + HALF_ROWS, mask=is_real, other=0)
        tl.store(early, tl.minimum(low + (first_codes & top) * size, HALF_MAX).to(tl.float16), mask=is_real)
        tl.store(late, tl.minimum(low + second_codes * size, HALF_MAX).to(tl.float16), mask=is_real)
