"""The DRAW and EDIT contract of `Step`, on the device. All that it takes is sent in one copy."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvtide.backends.torch.devices.base import Device
from kvtide.backends.torch.operands import PLACED_DRAW, Draws
from kvtide.backends.torch.weights.packed import Matrix
from kvtide.contract.step import Step

CHUNK_LOGITS = 2**26  # at a time. Each chunk reads the whole head, so 256 draws from the largest vocabularies are one


class Drawn(NamedTuple):
    """Each is None if no draw asked."""

    tokens: Tensor  # [draws, 1 + the most top logprobs]: the token, and then the likeliest
    logprobs: Tensor | None  # of those
    logits: Tensor | None


def sample(hidden: Tensor, head: Matrix, step: Step, device: Device, cap: float | None = None) -> Drawn:
    """For the compute stream's work. `hidden` has a row for each draw, and there is at least one."""
    draws, size, chunks = _upload(step, device), max(1, CHUNK_LOGITS // len(head)), []
    for rows, records in zip(hidden.split(size), draws.records.split(size), strict=True):
        logits = device.logits(rows, head)
        logits = logits.div_(cap).tanh_().mul_(cap) if cap else logits
        tokens, logprobs = device.kernels.sample(logits, draws._replace(records=records))
        chunks.append((tokens, logprobs, logits if step.wants_logits else None))
    joined = [
        parts[0] if len(parts) == 1 or parts[0] is None else torch.cat(parts) for parts in zip(*chunks, strict=True)
    ]
    return Drawn(*joined)


def _upload(step: Step, device: Device) -> Draws:
    draws, masks = step.draws, step.masks
    records = np.full((len(draws), PLACED_DRAW.itemsize // 4), -1, np.int32)
    records[:, :-2] = np.ascontiguousarray(draws).view(np.int32).reshape(len(draws), -1)
    records[:, -2] = draws["num_edits"].cumsum() - draws["num_edits"]
    if masks:
        records[masks.draws, -1] = np.arange(len(masks.draws))
    parts = records.ravel(), step.edits.view(np.int32), (masks.allowed if masks else records[:0]).ravel()
    sent, edits, allowed = device.compute.upload(np.concatenate(parts)).split([*map(len, parts)])
    return Draws(sent.view(records.shape), edits, allowed, int(draws["num_logprobs"].max()))
