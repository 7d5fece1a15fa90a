"""Fills pages with the rows that a compaction keeps. A program takes some columns of one run's pages, in order."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from kvtide.backends.torch.kernels.paging import FINE_ROWS, PAGE_ROWS
from kvtide.backends.torch.operands import Heads
from kvtide.contract import row_codes

NO_FINE = tl.constexpr(row_codes.NO_FINE)
COLUMNS = tl.constexpr(64)


def repack(pool: Tensor, sources: Tensor, rows: Tensor, targets: Tensor, runs: Tensor, heads: Heads) -> None:
    for wave in runs:
        grid = len(wave), triton.cdiv(heads.shape.stored_dim, COLUMNS.value)
        _repack[grid](pool, sources, rows, targets, wave, heads.shape, num_stages=1)


@triton.jit(do_not_specialize_on_alignment=["sources", "rows", "targets", "runs"])
def _repack(pool, sources, rows, targets, runs, S: tl.constexpr):
    run, offsets = runs + 2 * tl.program_id(0), tl.arange(0, PAGE_ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    key_bytes: tl.constexpr = S.stored_dim * S.key_bits // 8
    value_bytes: tl.constexpr = S.stored_dim * S.value_bits // 8
    for index in range(tl.load(run), tl.load(run + 1)):
        kept = tl.load(rows + index * PAGE_ROWS + offsets)
        olds = pool + tl.load(sources + kept // PAGE_ROWS).to(tl.int64) * (S.page_units * S.unit)
        new = pool + tl.load(targets + index).to(tl.int64) * (S.page_units * S.unit)
        old = kept % PAGE_ROWS
        if S.key_bits == 16:
            _move(olds + old * 2, new + offsets * 2, S.keys_at, columns, S.stored_dim, PAGE_ROWS, tl.int16)
            _move(
                olds + old * value_bytes, new + offsets * value_bytes, S.values_at, columns, S.stored_dim, 1, tl.int16
            )
        else:
            _move(olds + old * 4, new + offsets * 4, 0, columns, 2, PAGE_ROWS, tl.int32)
            _move(olds + old * 4, new + offsets * 4, S.keys_at, columns, key_bytes // 4, PAGE_ROWS, tl.int32)
            values = olds + old // 4 * 4 * value_bytes + old % 4, new + offsets // 4 * 4 * value_bytes + offsets % 4
            _move(values[0], values[1], S.values_at, columns, value_bytes, 4, tl.uint8)
        if S.key_bits == 4:
            _move_fine(olds + S.fine_keys_at, old, new + S.fine_keys_at, columns, key_bytes)
        if S.value_bits == 4:
            _move_fine(olds + S.fine_values_at, old, new + S.fine_values_at, columns, value_bytes)


@triton.jit
def _move(olds, news, AT: tl.constexpr, columns, COUNT: tl.constexpr, STRIDE: tl.constexpr, TYPE: tl.constexpr):
    """Each row has COUNT numbers, STRIDE apart, from AT bytes past its address on."""
    olds, news = (olds + AT).to(tl.pointer_type(TYPE)), (news + AT).to(tl.pointer_type(TYPE))
    if STRIDE < PAGE_ROWS:  # neighbouring threads take the last axis
        olds, news, columns = olds[:, None], news[:, None], columns[None, :]
    else:
        olds, news, columns = olds[None, :], news[None, :], columns[:, None]
    numbers = tl.load(olds + columns * STRIDE, mask=columns < COUNT)
    tl.debug_barrier()  # the page may be its own source
    tl.store(news + columns * STRIDE, numbers, mask=columns < COUNT)


@triton.jit
def _move_fine(olds, old, new, columns, COUNT: tl.constexpr):
    offsets, had_room = tl.arange(0, PAGE_ROWS)[:, None], (old < FINE_ROWS)[:, None]
    is_live = (offsets < FINE_ROWS) & (columns < COUNT)[None, :]
    codes = tl.load((olds + old * COUNT)[:, None] + columns[None, :], mask=is_live & had_room)
    tl.debug_barrier()
    # Not `other=`: Triton sign-extends a narrow filler to a word, which gives the bytes beside it 255.
    tl.store(new + offsets * COUNT + columns[None, :], tl.where(had_room, codes, NO_FINE), mask=is_live)
