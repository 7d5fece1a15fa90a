"""Products with packed weights, and their rows as embeddings.

Weights are the tensor cores' first operand, which may stay in registers, and tokens are the second, which may be few.
A matrix's columns are cut into parts by its shape alone. Each part is summed from zero, and the parts are added in
order: by one program if there are many tokens, and by a second kernel if there are too few to fill the device.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtide.backends.torch.kernels.chaining import release, wait
from kvtide.backends.torch.kernels.products.epilogue import (
    add_parts,
    epilogue_arguments,
    finish,
    launch_options,
    matrix_rows,
)
from kvtide.backends.torch.kernels.products.unpacking import DEPTH, form_of, unpack
from kvtide.backends.torch.operands import MIN_TILE, Epilogue
from kvtide.backends.torch.tiles import Tile
from kvtide.backends.torch.weights.packed import Packed, Run

_MOST_SPLIT_TOKENS = 128
_PART_ROWS = 2**15  # all parts together have about so many: a few tiles for each multiprocessor of a large card
_LEAST_PART_TILES = 4


def multiply_packed(x: Tensor, matrix: Packed, output: Tensor, epilogue: Epilogue, tile: Tile) -> None:
    num_tokens = len(x)
    if epilogue.halves == 2 and len(matrix.runs) > 1:  # no tile could hold a gate's row and up's
        sums = x.new_empty((1, num_tokens, len(matrix)), dtype=torch.float32)
        multiply_packed(x, matrix, sums[0], Epilogue(), tile)
        return add_parts(sums, output, epilogue)
    for run in matrix.runs:
        inputs, num_rows = x if run.orders is None else x.index_select(1, run.orders[0]), run.num_rows
        own, ending = output, epilogue
        if len(matrix.runs) > 1:
            own = output[:, run.rows]
            ending = epilogue if epilogue.bias is None else epilogue._replace(bias=epilogue.bias[run.rows])
        column_tiles = -(-run.columns // DEPTH.value)
        part_tiles = max(_LEAST_PART_TILES, -(-column_tiles // -(-_PART_ROWS // num_rows)))
        num_parts = -(-column_tiles // part_tiles) if num_tokens <= _MOST_SPLIT_TOKENS else 1
        is_split = num_parts > 1
        target = x.new_empty((num_parts, num_tokens, num_rows), dtype=torch.float32) if is_split else own
        # The first axis varies fastest. So programs that share weights run together, and the cache serves all but one.
        _multiply_packed[-(-num_tokens // tile.tokens), -(-num_rows // tile.rows), num_parts](
            inputs, run.arrays, target, num_tokens, inputs.stride(0), target.stride(-2), target.shape[-1], run.columns,
            part_tiles, *epilogue_arguments(Epilogue() if is_split else ending), form_of(run.scheme), is_split,
            tile.tokens, tile.rows, **launch_options(tile_for(run, tile)),
        )  # fmt: skip
        if is_split:
            add_parts(target, own, ending)
    return None


def tile_for(run: Run, tile: Tile) -> Tile:
    """Floats among packed rows leave shared memory no room for a second stage."""
    return tile if run.scheme.bits else tile._replace(stages=1)


def look_up(table: Packed, tokens: Tensor) -> Tensor:
    output = tokens.new_empty((len(tokens), table.shape[1]), dtype=table.dtype)
    for run in table.runs:
        _look_up[triton.cdiv(len(tokens), MIN_TILE), triton.cdiv(run.columns, DEPTH.value)](
            tokens, run.arrays, run.orders, output, len(tokens), run.first_row, run.num_rows, run.columns,
            form_of(run.scheme), MIN_TILE,
        )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["num_tokens", "part_tiles", "adds"])
def _multiply_packed(
    x, arrays, output, num_tokens, x_stride, stride, width, num_columns, part_tiles, bias, scale, adds, alpha, limit,
    ACTIVATION: tl.constexpr, HALVES: tl.constexpr, F: tl.constexpr, IS_SPLIT: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    tokens, first = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1) * (ROWS // HALVES)
    is_live, tokens, length = tokens < num_tokens, tokens.to(tl.int64), part_tiles * DEPTH
    at = tl.zeros([], tl.int32), matrix_rows(first, width, ROWS, HALVES)[0], HALVES * width, num_columns
    x += tokens * x_stride
    wait()
    if IS_SPLIT:
        part = tl.program_id(2)
        sums = sum_packed(x, is_live, None, arrays, at, part * length, length, F)
        release()
        places = output + (part * num_tokens + tokens[None, :]) * stride + at[1][:, None]
        tl.store(places, sums, mask=is_live[None, :] & (at[1] < width)[:, None])
    else:
        sums = tl.zeros([ROWS, TOKENS], tl.float32)
        for start in range(0, num_columns, length):
            sums += sum_packed(x, is_live, None, arrays, at, start, length, F)
        release()
        places, numbers = output + tokens[:, None] * stride, (scale, adds, alpha, limit)
        finish(tl.trans(sums), places, is_live[:, None], first, width, bias, numbers, ACTIVATION, HALVES)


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
def sum_packed(x, is_live, order, arrays, at, first, length, F: tl.constexpr):
    """[rows, tokens], over some columns. `x` points to each token's row."""
    index, rows, num_rows, num_columns = at
    sums = tl.zeros([rows.shape[0], x.shape[0]], tl.float32)
    for start in range(first, tl.minimum(first + length, num_columns), DEPTH):
        columns = (start + tl.arange(0, DEPTH))[:, None]
        is_real = columns < num_columns
        if order is not None:
            columns = tl.load(order + columns, mask=is_real, other=0)
        inputs = tl.load(x[None, :] + columns, mask=is_live[None, :] & is_real, other=0.0)
        weights = unpack(arrays, index, rows, start, num_rows, num_columns, F)
        sums = tl.dot(weights.to(inputs.dtype), inputs, sums, input_precision="ieee")
    return sums
