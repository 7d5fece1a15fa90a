"""The nonlinear functions of the decoder."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from kvtide.models.layers import ExpertsSpec, MlpSpec
from kvtide.models.operands import Squash

SQUASHES: dict[Squash, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
}


def activate(x: Tensor, spec: MlpSpec | ExpertsSpec) -> Tensor:
    """`x` has the gate's channels, if there is one, and then up's."""
    if spec.activation == "relu2":
        return x.relu().square_()
    gate, up = x.chunk(2, dim=1)
    if spec.activation != "clamped_swiglu":
        return SQUASHES["silu" if spec.activation == "swiglu" else "gelu"](gate).mul_(up)
    assert spec.clamp
    alpha, limit = spec.clamp
    gate = gate.clamp(max=limit)
    return (alpha * gate).sigmoid_().mul_(gate).mul_(up.clamp(-limit, limit).add_(1))
