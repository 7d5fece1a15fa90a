"""`--quantization`: floats to codes, on the device and without calibration text."""

from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from kvtide.models.checkpoints.codes import Scheme

VERSION = 1  # raise it whenever the same floats come to give other codes: stored blocks must then miss
_GROUP, _SPAN, _MOST = 16, 256, 15  # of int4, whose codes and factors both have four bits
SCHEMES = {
    "int8": Scheme(8, 32, 32, "bfloat16", zero=128),
    "int4": Scheme(4, _GROUP, _SPAN, "bfloat16", has_factors=True, has_offsets=True),
}
_TINY = 1e-30

Quantized = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, None]  # the arrays of `Codes`


def quantize(rows: Tensor, target: str) -> Quantized:
    """`rows` are float32. Each is quantized by itself."""
    columns, group = rows.shape[1], SCHEMES[target].group
    groups = functional.pad(rows, (0, -columns % group)).unflatten(1, (-1, group))
    codes, *others = _to_int8(groups) if target == "int8" else _to_int4(groups)
    return codes.to(torch.uint8).flatten(1)[:, :columns], *others  # type: ignore[return-value]


def _to_int8(groups: Tensor) -> Quantized:
    scales = (groups.abs().amax(dim=2) / 127).bfloat16()
    codes = (groups / scales.float().clamp(min=_TINY)[..., None]).round_().clamp_(-128, 127).add_(128)
    return codes, scales, None, None, None, None


def _to_int4(groups: Tensor) -> Quantized:
    """A group tries the grids nearest to the one that spans its range, and takes the one that misses least."""
    low, high = groups.amin(dim=2).clamp_(max=0), groups.amax(dim=2).clamp_(min=0)
    (scales, units), (offsets, depths) = _scales((high - low) / _MOST), _scales(-low)

    def encode(factors: Tensor, offset_factors: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, and each group's squared error, in units."""
        places = (groups + (depths * offset_factors)[..., None]).div_((units * factors)[..., None])
        codes = places.round().clamp_(0, _MOST)
        return codes, places.sub_(codes).square_().sum(dim=2) * factors.square()

    best, least = torch.ones((2, *low.shape), device=low.device), torch.full_like(low, torch.inf)
    for wider, deeper in product((-1, 0, 1), (0, 1)):
        factors = ((high - low) / _MOST / units).round_().add_(wider).clamp_(1, _MOST)
        centring = (units * factors * _MOST - high - low) / 2
        tried = torch.stack([factors, (centring / depths).floor_().add_(deeper).clamp_(0, _MOST)])
        errors = encode(*tried)[1]
        best, least = tried.where(errors < least, best), errors.minimum(least)
    return encode(*best)[0], scales, best[0].to(torch.int8), offsets, best[1].to(torch.uint8), None


def _scales(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """For each span, the scale whose greatest multiple is its greatest size. And the same for each group, above 0."""
    count, each = sizes.shape[1], _SPAN // _GROUP
    scales = (functional.pad(sizes, (0, -count % each)).unflatten(1, (-1, each)).amax(dim=2) / _MOST).bfloat16()
    return scales, scales.float().clamp_(min=_TINY).repeat_interleave(each, dim=1)[:, :count]
