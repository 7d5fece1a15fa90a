"""The DRAW and EDIT contract of `Step`, on the device. The host picks the stages and never waits for one."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvtide.backends.torch.devices.base import Device
from kvtide.backends.torch.weights.packed import Matrix
from kvtide.contract.step import Step

CHUNK_LOGITS = 2**24  # at a time: sorting them takes ten times their size
_UNIT = 2.0**40  # weights are summed as integers, whose running sum never falls and does not depend on its order


class Drawn(NamedTuple):
    """As StepResult, but None where no draw asked."""

    tokens: Tensor
    logprobs: Tensor | None
    top_tokens: Tensor | None
    top_logprobs: Tensor | None
    logits: Tensor | None


def sample(hidden: Tensor, head: Matrix, step: Step, device: Device, cap: float | None = None) -> Drawn:
    """For the compute stream's work. `hidden` has a row for each draw, and there is at least one."""
    draws, size = step.draws, max(1, CHUNK_LOGITS // len(head))
    most_logprobs = int(draws["num_logprobs"].max())
    editing_draws = np.repeat(np.arange(len(draws)), draws["num_edits"])
    chunks = []
    for start in range(0, len(draws), size):
        own = draws[start : start + size]
        logits = device.logits(hidden[start : start + size], head)
        logits = edited = logits.div_(cap).tanh_().mul_(cap) if cap else logits
        if (mine := np.flatnonzero(editing_draws // size == start // size)).size:
            edited = _edit(edited, editing_draws[mine] - start, step.edits[mine], device)
        if step.masks and (mine := np.flatnonzero(step.masks.draws // size == start // size)).size:
            edited = _mask(edited, step.masks.draws[mine] - start, step.masks.allowed[mine], device)
        tokens = _choose(edited, own, device)
        chunks.append((tokens, *_report(logits, tokens, most_logprobs), logits if step.wants_logits else None))
    joined = [
        parts[0] if len(parts) == 1 or parts[0] is None else torch.cat(parts) for parts in zip(*chunks, strict=True)
    ]
    return Drawn(*joined)


def _edit(logits: Tensor, rows: NDArray[np.int64], edits: NDArray[np.void], device: Device) -> Tensor:
    places = device.compute.upload(rows * logits.shape[1] + edits["token"])
    penalties, biases = device.compute.upload(np.stack([edits["penalty"], edits["bias"]]))
    old = logits.view(-1).index_select(0, places)
    new = (torch.where(old > 0, old / penalties, old * penalties) + biases).clamp_(max=torch.finfo(old.dtype).max)
    # A ban holds even where an extreme penalty has overflowed.
    return logits.view(-1).index_copy(0, places, torch.where(biases == -math.inf, biases, new)).view_as(logits)


def _mask(logits: Tensor, rows: NDArray[np.int32], allowed: NDArray[np.int32], device: Device) -> Tensor:
    words = np.full((len(logits), allowed.shape[1]), -1, np.int32)
    words[rows] = allowed
    bits = device.compute.upload(words)[:, :, None] >> torch.arange(32, dtype=torch.int32, device=logits.device)
    return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] & 1 == 0, -math.inf)


def _choose(logits: Tensor, draws: NDArray[np.void], device: Device) -> Tensor:
    tokens = logits.argmax(dim=1)  # the first among equals
    if (rows := np.flatnonzero((draws["temperature"] > 0) & (draws["forced"] < 0))).size:
        places = device.compute.upload(rows)
        drawn = _draw(logits if len(rows) == len(draws) else logits.index_select(0, places), draws[rows], device)
        tokens.index_copy_(0, places, torch.where(drawn < 0, tokens.index_select(0, places), drawn))
    if (draws["forced"] >= 0).any():
        forced = device.compute.upload(draws["forced"].astype(np.int64))
        tokens = torch.where(forced < 0, tokens, forced)
    return tokens


def _draw(logits: Tensor, draws: NDArray[np.void], device: Device) -> Tensor:
    """Negative where nothing can be drawn: all tokens are banned, or the weights are damaged."""
    vocabulary = logits.shape[1]
    kept = np.where(draws["top_k"] > 0, np.minimum(draws["top_k"], vocabulary), vocabulary)
    columns = np.stack([draws["temperature"], draws["top_p"], draws["min_p"], draws["uniform"], kept], dtype=np.float32)
    temperature, top_p, min_p, uniform, top_k = device.compute.upload(columns)[:, :, None]
    peak = logits.amax(dim=1, keepdim=True)

    def weigh(row: Tensor, least: Tensor | None, least_weight: Tensor | None) -> Tensor:
        weights = ((row - peak) / temperature).exp_().nan_to_num_(0)
        if least is not None:
            weights.masked_fill_(row < least, 0)
        if least_weight is not None:
            weights.masked_fill_(weights < least_weight, 0)
        mass: Tensor = weights.mul_(_UNIT).ceil_().long().cumsum_(dim=1)
        return mass

    least = None
    if (width := int(kept.max()) if (draws["top_p"] >= 1).all() else vocabulary) < vocabulary:
        least = logits.topk(width, dim=1).values.gather(1, top_k.long() - 1)
    elif (kept < vocabulary).any() or (draws["top_p"] < 1).any():
        ranked = logits.sort(dim=1, descending=True).values
        least = ranked.gather(1, top_k.long() - 1)
        mass = weigh(ranked, least, None)
        needed = torch.searchsorted(mass, (top_p.double() * mass[:, -1:]).ceil_().long()).clamp_(max=vocabulary - 1)
        least = torch.where(top_p < 1, ranked.gather(1, needed), least)
    mass = weigh(logits, least, min_p if draws["min_p"].any() else None)
    tokens = torch.searchsorted(mass, (uniform.double() * mass[:, -1:]).long(), right=True)
    return tokens.masked_fill_(~peak.isfinite() | (tokens == vocabulary), -1)[:, 0]


def _report(logits: Tensor, tokens: Tensor, num_top: int) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    if num_top < 0:
        return None, None, None
    logprobs, vocabulary = logits.log_softmax(dim=1), logits.shape[1]
    own = logprobs.gather(1, tokens[:, None])[:, 0]
    if not num_top:
        return own, None, None
    # topk orders ties as it likes. So rank by the logit's bits, made to sort as integers, and then by the token.
    bits = (logits + 0.0).view(torch.int32).long()
    keys = (torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32) - torch.arange(vocabulary, device=logits.device)
    top = keys.topk(min(num_top, vocabulary), dim=1).indices
    return own, top, logprobs.gather(1, top)
