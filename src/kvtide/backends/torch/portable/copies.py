"""Copies of blocks and rows, as they are or squeezed."""

import numpy as np
import torch
from torch import Tensor

from kvtide.backends.torch.operands import Heads
from kvtide.contract.blocks import Repacking
from kvtide.contract.layout import BLOCK_TOKENS

_HALF_MAX = torch.finfo(torch.float16).max


def copy(source: Tensor, sources: Tensor, target: Tensor, targets: Tensor) -> None:
    """Copy rows of one matrix of bytes to rows of another. No target is also a source."""
    target[targets] = source[sources]


def repack(pool: Tensor, sources: Tensor, rows: Tensor, targets: Tensor, runs: Tensor, heads: Heads) -> None:
    """As `Repacking` says."""
    moves = Repacking(sources.numpy(), rows.numpy(), targets.numpy(), runs.numpy()).moves()
    heads.pages.move(pool.numpy().view(np.float16), *moves)


def squeeze(source: Tensor, sources: Tensor, target: Tensor, targets: Tensor, head_dim: int, bits: int) -> None:
    """As `copy`, from runs of 16-bit pages to a record for each channel of each page's keys, then values.

    A record is the channel's least number and its step, as float16, and then a code for each row. With 4 bits, a byte
    holds rows r and r + 16. These bytes never leave the process.
    """
    keys, values = source[sources].view(torch.float16).view(-1, 2, head_dim * BLOCK_TOKENS).unbind(1)
    sides = keys.view(-1, head_dim, BLOCK_TOKENS), values.view(-1, BLOCK_TOKENS, head_dim).mT
    numbers, top = torch.stack(sides, dim=1).float(), (1 << bits) - 1
    low, high = numbers.aminmax(dim=-1, keepdim=True)
    step = ((high - low) / top).half()
    codes = ((numbers - low) / step.float().clamp(min=1e-30) + 0.5).clamp(max=top).to(torch.uint8)
    if bits == 4:
        codes = codes[..., : BLOCK_TOKENS // 2] | codes[..., BLOCK_TOKENS // 2 :] << 4
    ranges = torch.cat([low.half(), step], dim=-1).view(torch.uint8)
    target[targets] = torch.cat([ranges, codes], dim=-1).view(len(targets), -1)


def expand(source: Tensor, sources: Tensor, target: Tensor, targets: Tensor, head_dim: int, bits: int) -> None:
    """The inverse of `squeeze`."""
    records = source[sources].view(-1, 2, head_dim, squeezed_channel_bytes(bits))
    low, step = records[..., :4].contiguous().view(torch.float16).float().split(1, dim=-1)
    codes = records[..., 4:] if bits == 8 else torch.cat([records[..., 4:] & 15, records[..., 4:] >> 4], dim=-1)
    keys, values = (low + codes * step).clamp(max=_HALF_MAX).half().unbind(1)
    target[targets] = torch.cat([keys.flatten(1), values.mT.flatten(1)], dim=1).view(torch.uint8).view(len(targets), -1)


# For the check at the start: the kernels' bytes may differ from these by rounding.
for _twin in (squeeze, expand):
    vars(_twin)["rounds_bytes"] = True


def squeezed_channel_bytes(bits: int) -> int:
    return 4 + BLOCK_TOKENS * bits // 8
