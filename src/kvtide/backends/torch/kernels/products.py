"""Products with packed weights, and their rows as embeddings.

Weights are the tensor cores' first operand, which may stay in registers, and tokens are the second, which may be few.
A dense matrix's columns are cut into parts by its shape alone. Each part is summed from zero, and the parts are added
in order: by one program if there are many tokens, and by a second kernel if there are too few to fill the device.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtide.backends.torch.kernels.unpacking import DEPTH, form_of, unpack
from kvtide.backends.torch.operands import MIN_TILE
from kvtide.backends.torch.weights.packed import Packed, Run

ROWS = tl.constexpr(64)  # of a tile: the least that Hopper's wide products take
FINISHED_ROWS = tl.constexpr(512)  # in a program
_TOKENS = 64  # of a tile, unless there are very few
_MOST_SPLIT_TOKENS = 128
_PROGRAMS = 512  # that a matrix is cut for: a few for each multiprocessor of a large card
_LEAST_PART_TILES = 4


def multiply(
    x: Tensor, matrix: Packed, output: Tensor, bias: Tensor | None = None, scale: float = 1.0, adds: bool = False
) -> Tensor:
    num_tokens, tokens = len(x), _tile_tokens(x, len(x))
    for run in matrix.runs:
        inputs = x.contiguous() if run.orders is None else x.index_select(1, run.orders[0])
        own, own_bias = output[:, run.rows], None if bias is None else bias[run.rows]
        row_tiles, column_tiles = triton.cdiv(run.num_rows, ROWS.value), triton.cdiv(run.columns, DEPTH.value)
        part_tiles = max(_LEAST_PART_TILES, triton.cdiv(column_tiles, triton.cdiv(_PROGRAMS, row_tiles)))
        is_split = num_tokens <= _MOST_SPLIT_TOKENS
        num_parts = triton.cdiv(column_tiles, part_tiles) if is_split else 1
        ending = own, own_bias, float(scale), output.stride(0), adds
        parts = x.new_empty((num_parts, num_tokens, run.num_rows), dtype=torch.float32) if is_split else None
        # The first axis varies fastest. So programs that share weights run together, and the cache serves all but one.
        _multiply_packed[triton.cdiv(num_tokens, tokens), row_tiles, num_parts](
            inputs, run.arrays, num_tokens, run.num_rows, run.columns, part_tiles, form_of(run.scheme), tokens,
            parts, *((None, None, 1.0, 0, False) if is_split else ending), num_stages=_stages(x, run),
        )  # fmt: skip
        if is_split:
            grid = num_tokens, triton.cdiv(run.num_rows, FINISHED_ROWS.value)
            _add_parts[grid](parts, num_parts, run.num_rows, *ending)
    return output


def multiply_experts(
    x: Tensor, matrix: Packed, biases: Tensor | None, groups: Tensor, sizes: Tensor, top_k: int
) -> Tensor:
    """A row for each pair, as in mixture.py. `x` has one for each token, or for each pair."""
    (num_experts, num_tokens), width = groups.shape, matrix.shape[1]
    output, tokens = x.new_empty((num_tokens * top_k, width)), _tile_tokens(x, num_tokens * top_k // num_experts)
    for run in matrix.runs:
        _multiply_experts[triton.cdiv(num_tokens, tokens), triton.cdiv(run.num_rows, ROWS.value), len(run.experts)](
            x, run.arrays, run.orders, run.experts, None if biases is None else biases[:, run.rows],
            output[:, run.rows], groups, sizes, num_tokens, len(output) // len(x), run.num_rows, run.columns, width,
            form_of(run.scheme), tokens, num_stages=_stages(x, run),
        )  # fmt: skip
    return output


def look_up(table: Packed, tokens: Tensor) -> Tensor:
    output = tokens.new_empty((len(tokens), table.shape[1]), dtype=table.dtype)
    for run in table.runs:
        _look_up[triton.cdiv(len(tokens), MIN_TILE), triton.cdiv(run.columns, DEPTH.value)](
            tokens, run.arrays, run.orders, output, len(tokens), run.first_row, run.num_rows, run.columns,
            form_of(run.scheme), MIN_TILE,
        )  # fmt: skip
    return output


def _tile_tokens(x: Tensor, count: int) -> int:
    """Without tensor cores, float32 has no registers for more."""
    return MIN_TILE if count <= MIN_TILE or x.dtype == torch.float32 else _TOKENS


def _stages(x: Tensor, run: Run) -> int:
    """As many as the smaller cards' shared memory holds."""
    return 3 if run.scheme.bits and x.dtype != torch.float32 else 1


@triton.jit(do_not_specialize=["num_tokens", "part_tiles"])
def _multiply_packed(
    x, arrays, num_tokens, num_rows, num_columns, part_tiles, F: tl.constexpr, TOKENS: tl.constexpr,
    parts, output, bias, scale, stride, ADDS: tl.constexpr,
):  # fmt: skip
    tokens, rows = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    is_live, tokens, length = (tokens < num_tokens)[None, :], tokens.to(tl.int64)[None, :], part_tiles * DEPTH
    at, mask = (tl.zeros([], tl.int32), rows, num_rows, num_columns), is_live & (rows < num_rows)[:, None]
    x += tokens * num_columns
    if parts is not None:
        part = tl.program_id(2)
        sums = _sum(x, is_live, None, arrays, at, part * length, length, F)
        tl.store(parts + (part * num_tokens + tokens) * num_rows + rows[:, None], sums, mask=mask)
    else:
        total = tl.zeros([ROWS, TOKENS], tl.float32)
        for first in range(0, num_columns, length):
            total += _sum(x, is_live, None, arrays, at, first, length, F)
        _finish(total, output + tokens * stride, rows[:, None], num_rows, mask, bias, scale, ADDS)


@triton.jit(do_not_specialize=["num_parts"])
def _add_parts(parts, num_parts, num_rows, output, bias, scale, stride, ADDS: tl.constexpr):
    token, rows = tl.program_id(0).to(tl.int64), tl.program_id(1) * FINISHED_ROWS + tl.arange(0, FINISHED_ROWS)
    total, mask = tl.zeros([FINISHED_ROWS], tl.float32), rows < num_rows
    for part in range(num_parts):
        total += tl.load(parts + (part * tl.num_programs(0) + token) * num_rows + rows, mask=mask, other=0.0)
    _finish(total, output + token * stride, rows, num_rows, mask, bias, scale, ADDS)


@triton.jit(do_not_specialize=["num_tokens", "pairs_a_row"])
def _multiply_experts(
    x, arrays, orders, experts, biases, output, groups, sizes, num_tokens, pairs_a_row, num_rows, num_columns, width,
    F: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    first, index = tl.program_id(0) * TOKENS, tl.program_id(2)
    expert = tl.load(experts + index)
    size = tl.load(sizes + expert)
    if first >= size:
        return
    members, rows = first + tl.arange(0, TOKENS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    pairs = tl.load(groups + expert * num_tokens + members, mask=members < size, other=0)[None, :]
    is_live = (members < size)[None, :]
    if orders is not None:
        orders += index * num_columns
    if biases is not None:
        biases += expert * width
    x += (pairs // pairs_a_row).to(tl.int64) * num_columns
    sums = _sum(x, is_live, orders, arrays, (index, rows, num_rows, num_columns), 0, num_columns, F)
    mask = is_live & (rows < num_rows)[:, None]
    _finish(sums, output + pairs.to(tl.int64) * width, rows[:, None], num_rows, mask, biases, 1.0, False)


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["tokens"])
def _look_up(
    tokens, arrays, order, output, num_tokens, first_row, num_rows, num_columns, F: tl.constexpr, TOKENS: tl.constexpr
):
    places, start = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1) * DEPTH
    rows = tl.load(tokens + places, mask=places < num_tokens, other=-1) - first_row
    rows, columns = tl.where(rows < 0, num_rows, rows), start + tl.arange(0, DEPTH)
    found = unpack(arrays, tl.zeros([], tl.int32), rows, start, num_rows, num_columns, F)
    mask = (rows < num_rows)[:, None] & (columns < num_columns)[None, :]
    if order is not None:
        columns = tl.load(order + columns, mask=columns < num_columns, other=0)
    output += places.to(tl.int64)[:, None] * num_columns + columns[None, :]
    tl.store(output, found.to(output.dtype.element_ty), mask=mask)


@triton.jit
def _sum(x, is_live, order, arrays, at, first, length, F: tl.constexpr):
    """[rows, tokens], over some columns. `x` points to each token's row."""
    index, rows, num_rows, num_columns = at
    sums = tl.zeros([ROWS, x.shape[1]], tl.float32)
    for start in range(first, tl.minimum(first + length, num_columns), DEPTH):
        columns = (start + tl.arange(0, DEPTH))[:, None]
        is_real = columns < num_columns
        if order is not None:
            columns = tl.load(order + columns, mask=is_real, other=0)
        inputs = tl.load(x + columns, mask=is_live & is_real, other=0.0)
        weights = unpack(arrays, index, rows, start, num_rows, num_columns, F)
        sums = tl.dot(weights.to(inputs.dtype), inputs, sums, input_precision="ieee")
    return sums


@triton.jit
def _finish(sums, output, rows, num_rows, mask, bias, scale, ADDS: tl.constexpr):
    if bias is not None:
        sums += tl.load(bias + rows, mask=rows < num_rows, other=0.0).to(tl.float32)
    # Fused by hand, so that the compiler cannot round one kernel's result otherwise than another's.
    if ADDS:
        sums = tl.fma(sums, scale, tl.load(output + rows, mask=mask, other=0.0).to(tl.float32))
    else:
        sums *= scale
    tl.store(output + rows, sums.to(output.dtype.element_ty), mask=mask)
