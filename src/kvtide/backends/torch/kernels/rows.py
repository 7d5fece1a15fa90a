"""What is done to each token's row by itself. A program has one token, so its sums cannot depend on the batch."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtide.backends.torch.kernels.chaining import follow, is_hopper
from kvtide.backends.torch.kernels.products.epilogue import squash
from kvtide.backends.torch.operands import Norm, power_of_two
from kvtide.models.operands import Squash

_CHANNELS = tl.constexpr(1024)  # of a program that sums nothing
_WARP_CHANNELS = 512  # of one that does


def normalize(x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
    output, (num_tokens, size), lanes = x.new_empty(x.shape), x.shape, power_of_two(norm.width)
    _normalize[num_tokens, size // norm.width](
        x, x.stride(0), norm.gain, float(norm.eps), residual, 0 if residual is None else residual.stride(0),
        float(scale), output, norm.width, lanes, num_warps=_warps(lanes), launch_pdl=is_hopper(),
    )  # fmt: skip
    return output


def add(x: Tensor, y: Tensor, scale: float) -> Tensor:
    return _combine(x, y, scale, None)


def gate(x: Tensor, by: Tensor, kind: Squash) -> Tensor:
    return _combine(x, by, 1, kind)


def score(x: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    output, lanes = weights.new_empty((len(x), len(weights))), power_of_two(x.shape[1])
    _score_rows[len(x), len(weights)](
        x, x.stride(0), weights, biases, output, x.shape[1], lanes, num_warps=_warps(lanes), launch_pdl=is_hopper()
    )
    return output


def turns(positions: Tensor, rope: Tensor, trained_positions: int) -> tuple[Tensor, Tensor]:
    count = rope.shape[1]
    cosines, sines = (rope.new_empty((len(positions), count), dtype=torch.float32) for _ in range(2))
    _turn[(len(positions),)](positions, rope, trained_positions, cosines, sines, count, power_of_two(count))
    return cosines, sines


def _combine(x: Tensor, y: Tensor, scale: float, kind: Squash | None) -> Tensor:
    output, (num_tokens, width) = x.new_empty(x.shape), x.shape
    _combine_rows[num_tokens, -(-width // _CHANNELS.value)](
        x, x.stride(0), y, y.stride(0), float(scale), output, width, y.shape[1] < width, kind, launch_pdl=is_hopper()
    )
    return output


def _warps(lanes: int) -> int:
    return min(16, max(1, lanes // _WARP_CHANNELS))


@triton.jit
def _normalize(
    x, stride, gain, eps, residual, residual_stride, scale, output, WIDTH: tl.constexpr, LANES: tl.constexpr
):
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    channels, mask = tl.program_id(1) * WIDTH + lanes, lanes < WIDTH
    follow()
    row = tl.load(x + token * stride + channels, mask=mask, other=0.0).to(tl.float32)
    gains = tl.load(gain + channels, mask=mask, other=0.0).to(tl.float32)
    row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gains
    if residual is not None:
        row = (row + tl.load(residual + token * residual_stride + channels, mask=mask, other=0.0)) * scale
    tl.store(output + token * tl.num_programs(1) * WIDTH + channels, row.to(output.dtype.element_ty), mask=mask)


@triton.jit
def _combine_rows(x, x_stride, y, y_stride, scale, output, width, IS_COLUMN: tl.constexpr, SQUASH: tl.constexpr):
    """A gate if there is a squash, and otherwise a sum."""
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)
    mask = channels < width
    follow()
    row = tl.load(x + token * x_stride + channels, mask=mask, other=0.0).to(tl.float32)
    y += token * y_stride
    other = (tl.load(y) if IS_COLUMN else tl.load(y + channels, mask=mask, other=0.0)).to(tl.float32)
    row = (row + other) * scale if SQUASH is None else row * squash(other, SQUASH)
    tl.store(output + token * width + channels, row.to(output.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize_on_alignment=["biases"])
def _score_rows(x, stride, weights, biases, output, WIDTH: tl.constexpr, LANES: tl.constexpr):
    token, head, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, LANES)
    follow()
    row = tl.load(x + token * stride + lanes, mask=lanes < WIDTH, other=0.0).to(tl.float32)
    total = tl.sum(row * tl.load(weights + head * WIDTH + lanes, mask=lanes < WIDTH, other=0.0))
    tl.store(output + token * tl.num_programs(1) + head, total + tl.load(biases + head))


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _turn(positions, rope, trained_positions, cosines, sines, COUNT: tl.constexpr, LANES: tl.constexpr):
    token, lanes = tl.program_id(0), tl.arange(0, LANES)
    position, mask = tl.load(positions + token), lanes < COUNT
    exact = position.to(tl.float64) * tl.load(rope + lanes, mask=mask, other=0.0).to(tl.float64)
    angles = tl.where(position < trained_positions, exact.to(tl.float32).to(tl.float64), exact)
    factors = tl.load(rope + COUNT + lanes, mask=mask, other=0.0)
    tl.store(cosines + token * COUNT + lanes, tl.cos(angles).to(tl.float32) * factors, mask=mask)
    tl.store(sines + token * COUNT + lanes, tl.sin(angles).to(tl.float32) * factors, mask=mask)
