"""What is done to each token's row by itself. The arithmetic is in float32."""

import torch
from torch import Tensor
from torch.nn import functional

from kvtide.backends.torch.operands import Norm
from kvtide.backends.torch.portable.activations import SQUASHES
from kvtide.models.operands import Squash


def normalize(x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """With a residual, (residual + the normalized rows) * scale."""
    runs = x.float().unflatten(1, (-1, norm.width))
    rows = functional.rms_norm(runs, [norm.width], eps=norm.eps).flatten(1).mul_(norm.gain)
    return (rows if residual is None else rows.add_(residual).mul_(scale)).to(x.dtype)


def add(x: Tensor, y: Tensor, scale: float) -> Tensor:
    return (x.float() + y).mul_(scale).to(x.dtype)


def gate(x: Tensor, by: Tensor, kind: Squash) -> Tensor:
    """`by` has x's width, or one column."""
    return (x * SQUASHES[kind](by.float())).to(x.dtype)


def score(x: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """A product with a few rows of float32, and in float32."""
    return functional.linear(x.float(), weights, biases)


def turns(positions: Tensor, rope: Tensor, trained_positions: int) -> tuple[Tensor, Tensor]:
    """The cosines and the sines. `rope` has the frequencies, and then the factor of each."""
    frequencies, factors = rope
    # The model was trained on float32 products. Beyond its length, their rounding would come to blur distances.
    exact = positions[:, None].double() * frequencies
    angles = torch.where(positions[:, None] < trained_positions, exact.float().double(), exact)
    return angles.cos().float() * factors, angles.sin().float() * factors
