"""Products with matrices of floats.

One program sums all columns of its tile, in order. A tensor core takes them 16 at a time whatever the tile's shape,
and whichever way they were loaded.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvtide.backends.torch.kernels.chaining import release, wait
from kvtide.backends.torch.kernels.products.epilogue import epilogue_arguments, finish, launch_options, matrix_rows
from kvtide.backends.torch.operands import Epilogue
from kvtide.backends.torch.tiles import Tile

_BAND = tl.constexpr(16)  # tiles of tokens that take their turns at the same weights, which the L2 cache then serves


def multiply_dense(x: Tensor, matrix: Tensor, output: Tensor, epilogue: Epilogue, tile: Tile) -> None:
    num_tokens, (num_rows, num_columns), halves = x.shape[0], matrix.shape[-2:], epilogue.halves
    width, stride, num_heads = num_rows // halves, x.stride(0), x.shape[1] // num_columns
    inputs: tuple[object, object] = x, matrix
    is_described = bool(
        tile.uses_tma and num_heads == 1 and not (x.data_ptr() | matrix.data_ptr() | 2 * stride | 2 * num_columns) % 16
    )
    if is_described:
        shape, strides = [halves, width, num_columns], [width * num_columns, num_columns, 1]
        inputs = (
            TensorDescriptor(x, [num_tokens, num_columns], [stride, 1], [tile.tokens, tile.depth]),
            TensorDescriptor(matrix, shape, strides, [halves, tile.rows // halves, tile.depth]),
        )
    _multiply_dense[-(-num_tokens // tile.tokens) * -(-num_rows // tile.rows), num_heads](
        *inputs, output, num_tokens, stride, output.stride(0), width, num_columns, *epilogue_arguments(epilogue),
        is_described, tile.tokens, tile.rows, tile.depth, **launch_options(tile),
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_tokens", "adds"])
def _multiply_dense(
    x, matrix, output, num_tokens, x_stride, stride, width, num_columns, bias, scale, adds, alpha, limit,
    ACTIVATION: tl.constexpr, HALVES: tl.constexpr, IS_DESCRIBED: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    band_tiles, head = _BAND * tl.cdiv(width, ROWS // HALVES), tl.program_id(1)
    band, within = tl.program_id(0) // band_tiles * _BAND, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(num_tokens, TOKENS) - band, _BAND)
    first_token, first = (band + within % height) * TOKENS, within // height * (ROWS // HALVES)
    tokens = (first_token + tl.arange(0, TOKENS))[:, None]
    is_live, tokens = tokens < num_tokens, tokens.to(tl.int64)
    wait()
    if IS_DESCRIBED:
        sums = tl.zeros([TOKENS, ROWS], tl.float32)
        for start in range(0, num_columns, DEPTH):
            weights = tl.reshape(matrix.load([0, first, start]), [ROWS, DEPTH])
            sums = tl.dot(x.load([first_token, start]), tl.trans(weights), sums)
    else:
        inputs = x + tokens * x_stride + head * num_columns
        sums = sum_dense(inputs, is_live, matrix, head, first, width, num_columns, HALVES, ROWS, DEPTH)
    release()
    places = output + tokens * stride + head * width
    finish(sums, places, is_live, first, width, bias, (scale, adds, alpha, limit), ACTIVATION, HALVES)


@triton.jit
def sum_dense(
    x, is_live, matrices, index, first, width, num_columns,
    HALVES: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """[tokens, rows] with the matrix at `index`. `x` points to each token's row."""
    rows, is_real = matrix_rows(first, width, ROWS, HALVES)
    columns = tl.arange(0, DEPTH)
    x += columns[None, :]
    matrices += (index.to(tl.int64) * HALVES * width + rows[None, :]) * num_columns + columns[:, None]
    sums = tl.zeros([x.shape[0], ROWS], tl.float32)
    for start in range(0, num_columns, DEPTH):
        is_left = columns < num_columns - start
        inputs = tl.load(x + start, mask=is_live & is_left[None, :], other=0.0)
        weights = tl.load(matrices + start, mask=is_real[None, :] & is_left[:, None], other=0.0)
        sums = tl.dot(inputs, weights, sums, input_precision="ieee")
    return sums
