"""Matrix products. A few rows at a time are widened, so no float32 copy of a matrix is ever whole."""

import torch
from torch import Tensor

from kvtide.backends.torch.operands import Epilogue
from kvtide.backends.torch.portable.activations import activate
from kvtide.backends.torch.tiles import Tile
from kvtide.backends.torch.weights.packed import Matrix, Packed

_WIDENED_WEIGHTS = 2**19
_WIDENED_FLOATS = 2**24


def multiply(x: Tensor, matrix: Matrix, output: Tensor, epilogue: Epilogue, tile: Tile) -> Tensor:
    """x @ matrix.T, and then the epilogue. Each of [heads, out, in] takes its own run of a row.

    Packed weights are computed in float32 and rounded to the type of `x`. The sums are in float32.
    """
    if len(matrix.shape) == 3:
        sums = torch.cat([product(own, matrix, head) for head, own in enumerate(x.chunk(len(matrix), dim=1))], dim=1)
    else:
        sums = product(x, matrix, 0, epilogue.bias)
    results = (activate(sums, epilogue.activation) if epilogue.activation else sums).mul_(epilogue.scale)
    return output.copy_(results.add_(output) if epilogue.adds else results)


def look_up(table: Packed, tokens: Tensor) -> Tensor:
    rows = torch.empty((len(tokens), table.shape[1]), dtype=table.dtype, device=tokens.device)
    for run in table.runs:
        is_own = (tokens >= run.rows.start) & (tokens < run.rows.stop)
        if is_own.any():
            found = run.floats(0, tokens[is_own] - run.first_row).to(table.dtype)
            rows[is_own] = found if run.orders is None else found[:, run.orders[0].argsort()]
    return rows


def product(x: Tensor, matrix: Matrix, expert: int, bias: Tensor | None = None) -> Tensor:
    """With one expert's rows, in float32."""
    sums = x.new_empty((len(x), matrix.shape[-2]), dtype=torch.float32)
    if isinstance(matrix, Tensor):
        own, inputs = matrix[expert] if matrix.ndim == 3 else matrix, x.float()
        step = len(own) if own.dtype == torch.float32 else max(1, _WIDENED_FLOATS // own.shape[1])
        for start in range(0, len(own), step):
            sums[:, start : start + step] = inputs @ own[start : start + step].float().T
    for run in matrix.runs if isinstance(matrix, Packed) else ():
        if expert not in (experts := run.experts.tolist()):
            continue
        index, step = experts.index(expert), max(1, _WIDENED_WEIGHTS // run.columns)
        inputs = (x if run.orders is None else x[:, run.orders[index]]).float()
        for start in range(0, run.num_rows, step):
            rows = slice(start, start + step)
            sums[:, run.rows][:, rows] = inputs @ run.floats(index, rows).to(x.dtype).float().T
    return sums if bias is None else sums.add_(bias)
