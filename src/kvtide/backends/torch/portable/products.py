"""Reads packed weights. A few rows at a time are widened, so no float copy of a matrix is ever whole."""

import torch
from torch import Tensor

from kvtide.backends.torch.weights.packed import Packed

_WIDENED_WEIGHTS = 2**19


def multiply(
    x: Tensor, matrix: Packed, output: Tensor, bias: Tensor | None = None, scale: float = 1.0, adds: bool = False
) -> Tensor:
    """scale * (x @ matrix.T + bias), written or added to `output`.

    Weights are computed in float32 and rounded to the type of `x`. The sums are in float32.
    """
    sums = product(x, matrix, 0, bias).mul_(scale)
    return output.copy_(sums.add_(output) if adds else sums)


def look_up(table: Packed, tokens: Tensor) -> Tensor:
    rows = torch.empty((len(tokens), table.shape[1]), dtype=table.dtype, device=tokens.device)
    for run in table.runs:
        is_own = (tokens >= run.rows.start) & (tokens < run.rows.stop)
        if is_own.any():
            found = run.floats(0, tokens[is_own] - run.first_row).to(table.dtype)
            rows[is_own] = found if run.orders is None else found[:, run.orders[0].argsort()]
    return rows


def product(x: Tensor, matrix: Packed, expert: int, bias: Tensor | None) -> Tensor:
    """With one expert's rows, in float32."""
    sums = x.new_empty((len(x), matrix.shape[-2]), dtype=torch.float32)
    for run in matrix.runs:
        if expert not in (experts := run.experts.tolist()):
            continue
        index, step = experts.index(expert), max(1, _WIDENED_WEIGHTS // run.columns)
        inputs = (x if run.orders is None else x[:, run.orders[index]]).float()
        for start in range(0, run.num_rows, step):
            rows = slice(start, start + step)
            sums[:, run.rows][:, rows] = inputs @ run.floats(index, rows).to(x.dtype).float().T
    return sums if bias is None else sums.add_(bias)
