"""From a tile's sums to its results. See `Epilogue`.

Whatever calls this is compiled without fused multiply-adds of the compiler's choosing, which could round one tile's
result otherwise than another's.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from kvtide.backends.torch.kernels.chaining import follow, is_hopper
from kvtide.backends.torch.operands import Epilogue
from kvtide.backends.torch.tiles import Tile

_FINISHED_ROWS = tl.constexpr(512)  # in a program
_MOST_WRITTEN = tl.constexpr(2**17)  # bits of results at once: more would not fit the registers


def launch_options(tile: Tile) -> dict[str, int]:
    return {
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "maxnreg": 255,  # all there are: left to itself, ptxas spills some to fit one more program
        "enable_fp_fusion": False,
        "launch_pdl": is_hopper(),
    }


def epilogue_arguments(epilogue: Epilogue) -> tuple[object, ...]:
    """bias, scale, adds, alpha, limit, ACTIVATION and HALVES: 2 if each result has a gate's row and up's."""
    bias, scale, adds, spec = epilogue
    alpha, limit = (spec and spec.clamp) or (0, 0)
    return bias, float(scale), int(adds), float(alpha), float(limit), spec and spec.activation, epilogue.halves


def add_parts(parts: Tensor, output: Tensor, epilogue: Epilogue) -> None:
    """Finish the sum of [parts, tokens, rows], taken in order."""
    grid = len(output), -(-parts.shape[2] // _FINISHED_ROWS.value)
    _add_parts[grid](
        parts, len(parts), output, output.stride(0), output.shape[1], *epilogue_arguments(epilogue),
        enable_fp_fusion=False, launch_pdl=is_hopper(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_parts", "adds"])
def _add_parts(
    parts, num_parts, output, stride, width, bias, scale, adds, alpha, limit,
    ACTIVATION: tl.constexpr, HALVES: tl.constexpr,
):  # fmt: skip
    follow()
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * (_FINISHED_ROWS // HALVES)
    rows, is_real = matrix_rows(first, width, _FINISHED_ROWS, HALVES)
    sums = tl.zeros([_FINISHED_ROWS], tl.float32)
    for part in tl.range(num_parts, loop_unroll_factor=4):
        sums += tl.load(parts + (part * tl.num_programs(0) + token) * HALVES * width + rows, mask=is_real, other=0.0)
    places = output + token * stride + tl.zeros([1, 1], tl.int32)
    finish(sums[None, :], places, True, first, width, bias, (scale, adds, alpha, limit), ACTIVATION, HALVES)


@triton.jit
def matrix_rows(first, width, ROWS: tl.constexpr, HALVES: tl.constexpr):
    """Those that give the results from `first` on, the gate's before up's, and whether each exists."""
    lanes = tl.arange(0, ROWS)
    results = first + lanes % (ROWS // HALVES)
    return results + lanes // (ROWS // HALVES) * width, results < width


@triton.jit
def finish(sums, places, is_live, first, width, bias, numbers, ACTIVATION: tl.constexpr, HALVES: tl.constexpr):
    """`sums` are [tokens, rows], as `matrix_rows` orders them. `places` point to each token's row of the output."""
    scale, adds, alpha, limit = numbers
    if bias is not None:
        rows, is_real = matrix_rows(first, width, sums.shape[1], HALVES)
        sums += tl.load(bias + rows, mask=is_real, other=0.0).to(tl.float32)[None, :]
    if HALVES == 2:
        gate, up = _halves(sums)
        if ACTIVATION == "clamped_swiglu":
            gate = tl.minimum(gate, limit)
            results = gate * tl.sigmoid(alpha * gate) * (tl.clamp(up, -limit, limit) + 1)
        else:
            results = squash(gate, "silu" if ACTIVATION == "swiglu" else "gelu") * up
    elif ACTIVATION == "relu2":
        results = sums * tl.maximum(sums, 0.0)
    else:
        results = sums
    _write(results * scale, places, is_live, first, width, adds)


@triton.jit
def squash(x, KIND: tl.constexpr):
    if KIND == "sigmoid":
        x = tl.sigmoid(x)
    elif KIND == "silu":
        x *= tl.sigmoid(x)
    elif KIND == "gelu":  # 1 + tanh(z) is 2 * sigmoid(2 * z)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x


@triton.jit
def _halves(tile):
    return tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), [0, 2, 1]))


@triton.jit
def _write(results, places, is_live, first, width, adds):
    if results.shape[0] * results.shape[1] * places.dtype.element_ty.primitive_bitwidth > _MOST_WRITTEN:
        left, right = _halves(results)
        _write(left, places, is_live, first, width, adds)
        _write(right, places, is_live, first + left.shape[1], width, adds)
    else:
        channels = (first + tl.arange(0, results.shape[1]))[None, :]
        mask = (channels < width) & is_live
        if adds:
            results += tl.load(places + channels, mask=mask, other=0.0).to(tl.float32)
        tl.store(places + channels, results.to(places.dtype.element_ty), mask=mask)
