"""Copies of scattered blocks, pages and rows. Either side may be pinned host memory, which a GPU reaches directly."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtide.backends.torch.kernels.paging import FINE_ROWS, PAGE_ROWS
from kvtide.backends.torch.operands import Heads, power_of_two
from kvtide.contract import row_codes

NO_FINE = tl.constexpr(row_codes.NO_FINE)
SPAN = tl.constexpr(4096)  # words that a program has in flight
MOVES = tl.constexpr(16)  # in a program
# These keep half a MiB in flight, which fills a PCIe link, and leave most of the device to the step beside them.
_PROGRAMS_OVER_THE_BUS = 32
_PROGRAMS_ON_THE_DEVICE = 1024


def copy(source: Tensor, sources: Tensor, target: Tensor, targets: Tensor) -> None:
    source, target = source.view(torch.int32), target.view(torch.int32)
    width = source.shape[1]
    limit = _PROGRAMS_ON_THE_DEVICE if source.device == target.device else _PROGRAMS_OVER_THE_BUS
    num_spans = len(sources) * triton.cdiv(width, SPAN.value)
    strides = source.stride(0), target.stride(0)
    _copy[(min(num_spans, limit),)](source, sources, target, targets, *strides, width, num_spans, num_warps=8)


def move_rows(pool: Tensor, sources: Tensor, targets: Tensor, heads: Heads) -> None:
    shape = heads.shape
    width = power_of_two(2 * shape.lanes)
    rows = pool.new_empty((len(sources), 5, width))  # a target may be an earlier move's source: read all first
    for addresses, is_writing in ((sources, False), (targets, True)):
        _move[(triton.cdiv(len(sources), MOVES.value),)](pool, addresses, rows, len(sources), shape, width, is_writing)


@triton.jit(do_not_specialize=["num_spans"])
def _copy(source, sources, target, targets, source_stride, target_stride, width, num_spans):
    spans_per_row = tl.cdiv(width, SPAN)
    for span in range(tl.program_id(0), num_spans, tl.num_programs(0)):
        row, columns = span // spans_per_row, span % spans_per_row * SPAN + tl.arange(0, SPAN)
        words = tl.load(source + tl.load(sources + row) * source_stride + columns, mask=columns < width)
        tl.store(target + tl.load(targets + row) * target_stride + columns, words, mask=columns < width)


@triton.jit(do_not_specialize=["num_moves"])
def _move(pool, addresses, rows, num_moves, S: tl.constexpr, WIDTH: tl.constexpr, IS_WRITING: tl.constexpr):
    """Between the pool and `rows`, which holds each move's keys, values, headers, fine keys and fine values."""
    moves = (tl.program_id(0) * MOVES + tl.arange(0, MOVES))[:, None]
    is_live = moves < num_moves
    address = tl.load(addresses + moves, mask=is_live, other=0)
    page, offset = pool + address // PAGE_ROWS * (S.page_units * S.unit), address % PAGE_ROWS
    byte = tl.arange(0, WIDTH)[None, :]
    held = rows + moves.to(tl.int64) * 5 * WIDTH + byte
    key_bytes: tl.constexpr = S.stored_dim * S.key_bits // 8
    value_bytes: tl.constexpr = S.stored_dim * S.value_bits // 8
    word: tl.constexpr = 2 if S.key_bits == 16 else 4
    keys = page + S.keys_at + (byte // word * PAGE_ROWS + offset) * word + byte % word
    _swap(keys, held, is_live & (byte < key_bytes), True, IS_WRITING)
    if S.key_bits == 16:
        values = page + S.values_at + offset * value_bytes + byte
    else:
        values = page + S.values_at + (offset // 4 * value_bytes + byte) * 4 + offset % 4
        headers = page + (byte // 4 * PAGE_ROWS + offset) * 4 + byte % 4
        _swap(headers, held + 2 * WIDTH, is_live & (byte < 8), True, IS_WRITING)
    _swap(values, held + WIDTH, is_live & (byte < value_bytes), True, IS_WRITING)
    if S.key_bits == 4:
        fine = page + S.fine_keys_at + offset * key_bytes + byte
        _swap(fine, held + 3 * WIDTH, is_live & (byte < key_bytes), offset < FINE_ROWS, IS_WRITING)
    if S.value_bits == 4:
        fine = page + S.fine_values_at + offset * value_bytes + byte
        _swap(fine, held + 4 * WIDTH, is_live & (byte < value_bytes), offset < FINE_ROWS, IS_WRITING)


@triton.jit
def _swap(in_pool, held, mask, has_room, IS_WRITING: tl.constexpr):
    if IS_WRITING:
        tl.store(in_pool, tl.load(held, mask=mask), mask=mask & has_room)
    else:
        # Not `other=`: Triton sign-extends a narrow filler to a word, which gives the bytes beside it 255.
        stored = tl.load(in_pool, mask=mask & has_room)
        tl.store(held, tl.where(has_room, stored, NO_FINE), mask=mask)
