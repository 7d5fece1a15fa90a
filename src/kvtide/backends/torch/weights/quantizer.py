"""`--quantization`: floats to codes, on the device and without calibration text."""

import torch
from torch import Tensor
from torch.nn import functional

from kvtide.models.checkpoints.codes import Scheme

VERSION = 1  # raise it whenever the same floats come to give other codes: stored blocks must then miss
_GROUP, _SPAN = 32, 256
SCHEMES = {
    "int8": Scheme(8, _GROUP, _GROUP, "bfloat16", zero=128),
    "int4": Scheme(4, _GROUP, _SPAN, "bfloat16", has_factors=True, has_offsets=True),
}
# Grids to try: how many steps a group's range takes, and the place of its least weight.
_GRIDS = ((15.0, 0.0), (14.6, 0.2), (15.4, -0.4), (15.4, 0.0), (15.8, -0.4), (16.2, -0.4), (16.2, -0.8))
_TINY = 1e-30

Quantized = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, None]  # the arrays of `Codes`


def quantize(rows: Tensor, target: str) -> Quantized:
    """`rows` are float32. Each is quantized by itself."""
    columns = rows.shape[1]
    groups = functional.pad(rows, (0, -columns % _GROUP)).unflatten(1, (-1, _GROUP))
    codes, *others = _to_int8(groups) if target == "int8" else _to_int4(groups)
    return codes.to(torch.uint8).flatten(1)[:, :columns], *others  # type: ignore[return-value]


def _to_int8(groups: Tensor) -> Quantized:
    scales = (groups.abs().amax(dim=2) / 127).bfloat16()
    codes = (groups / scales.float().clamp(min=_TINY)[..., None]).round_().clamp_(-128, 127).add_(128)
    return codes, scales, None, None, None, None


def _to_int4(groups: Tensor) -> Quantized:
    """For each grid's codes, least squares give a step and an offset. A group takes those that miss least."""
    low, mean = groups.amin(dim=2).clamp_(max=0), groups.mean(dim=2)
    extent = (groups.amax(dim=2) - low).clamp_(min=_TINY)
    shares, centred = (groups - low[..., None]).div_(extent[..., None]), groups - mean[..., None]
    steps, lows, most = extent / 15, low, torch.zeros_like(low)
    for count, shift in _GRIDS:
        codes = (shares * count).add_(shift).round_().clamp_(0, 15)
        middle, along = codes.mean(dim=2), (codes * centred).mean(dim=2)
        step = along / (codes.square_().mean(dim=2) - middle.square()).clamp_(min=1e-3)
        explained, least = step * along, mean - step * middle
        is_better = (explained > most) & (least <= 0)  # an offset's factor has no sign
        steps, lows, most = step.where(is_better, steps), least.where(is_better, lows), explained.where(is_better, most)
    (scales, factors, steps), (offsets, offset_factors, depths) = _factor(steps, 127), _factor(-lows, 255)
    codes = (groups + depths[..., None]).div_(steps.clamp_(min=_TINY)[..., None]).round_().clamp_(0, 15)
    return codes, scales, factors.to(torch.int8), offsets, offset_factors.to(torch.uint8), None


def _factor(sizes: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """A scale for each span, a whole number for each group, and their product, which is near the group's size."""
    count, each = sizes.shape[1], _SPAN // _GROUP
    scales = (functional.pad(sizes, (0, -count % each)).unflatten(1, (-1, each)).amax(dim=2) / most).bfloat16()
    wide = scales.float().repeat_interleave(each, dim=1)[:, :count]
    factors = (sizes / wide.clamp(min=_TINY)).round_().clamp_(1, most)
    return scales, factors, wide * factors
