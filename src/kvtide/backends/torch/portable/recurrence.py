"""Convolutions and scans, a sequence at a time. Each reads and writes states as `States` says."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from kvtide.backends.torch.batch import SEQUENCE_FIELDS, Batch
from kvtide.backends.torch.operands import ScanVectors, Strips
from kvtide.backends.torch.portable.activations import SQUASHES
from kvtide.contract.state import STRIP_CHANNELS, StateArray
from kvtide.models.operands import Scan, Squash


def convolve(
    x: Tensor, weights: Tensor, bias: Tensor | None, squash: Squash, batch: Batch[Tensor], strips: Strips
) -> Tensor:
    """As a Convolution with these float32 vectors."""
    array, targets = StateArray(1, len(weights) - 1, x.shape[1]), batch.targets.tolist()
    output = torch.zeros(x.shape)
    for first, count, source in _sequences(batch):
        inputs = torch.cat([_load(source, array, batch, strips)[0], x[first : first + count].float()])
        for tap, weight in enumerate(weights):
            output[first : first + count] += weight * inputs[tap : tap + count]
        for end, target in enumerate(targets[first : first + count], 1):
            _store(inputs[None, end : end + array.rows], target, batch, strips)
    return SQUASHES[squash](output if bias is None else output + bias).to(x.dtype)


def scan(qkv: Tensor, rates: Tensor, spec: Scan, vectors: ScanVectors, batch: Batch[Tensor], strips: Strips) -> Tensor:
    array, targets = StateArray(spec.num_heads, spec.key_dim, spec.value_dim), batch.targets.tolist()
    key_size = spec.num_key_heads * spec.key_dim
    both = qkv[:, : 2 * key_size].float().unflatten(1, (2, spec.num_key_heads, 1, spec.key_dim))
    if spec.is_delta:
        both = both * (both.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
        both[:, 0] *= spec.key_dim**-0.5
    queries, keys = both.repeat_interleave(spec.num_heads // spec.num_key_heads, dim=2).unbind(1)
    values = qkv[:, 2 * key_size :].float().unflatten(1, (spec.num_heads, 1, spec.value_dim))
    steps = functional.softplus(rates[:, : spec.num_heads].float() + vectors.step_bias).clamp(*spec.step_limits)
    decays = (steps * vectors.decay).exp()[..., None, None]
    strengths = (rates[:, spec.num_heads :].float().sigmoid() if spec.is_delta else steps)[..., None, None]
    output = torch.zeros_like(values)
    for first, count, source in _sequences(batch):
        state = _load(source, array, batch, strips)
        for token in range(first, first + count):
            state = state * decays[token]
            news = values[token] - keys[token] @ state if spec.is_delta else values[token]
            state.addcmul_(keys[token].mT, strengths[token] * news)
            output[token] = queries[token] @ state
            _store(state, targets[token], batch, strips)
    output = output if vectors.skip is None else output + vectors.skip[:, None, None] * values
    return output.flatten(1).to(qkv.dtype)


def _sequences(batch: Batch[Tensor]) -> Iterator[tuple[int, int, int]]:
    """Each one's first token, number of tokens, and source."""
    spans = batch.groups[0].sequences.view(-1, SEQUENCE_FIELDS)[:, :2].tolist()
    return ((first, count, at) for (first, count), at in zip(spans, batch.sources.tolist(), strict=True) if count)


def _locate(entry: int, rows: int, batch: Batch[Tensor], strips: Strips) -> tuple[Tensor, Tensor]:
    """A view of a strip at every place where one can start, and which of those a state has."""
    blocks, offsets = strips.places.long().T
    starts = batch.tables[entry + blocks].long() * (strips.block_bytes // 4) + offsets
    return strips.pool.view(-1).view(torch.float32).unfold(0, rows * STRIP_CHANNELS, 1), starts


def _load(entry: int, array: StateArray, batch: Batch[Tensor], strips: Strips) -> Tensor:
    if entry < 0:
        return torch.zeros(array)
    pool, starts = _locate(entry, array.rows, batch, strips)
    own = pool[starts].view(array.heads, array.strips_per_head, array.rows, STRIP_CHANNELS)
    return own.transpose(1, 2).flatten(2)[..., : array.channels]


def _store(state: Tensor, entry: int, batch: Batch[Tensor], strips: Strips) -> None:
    if entry >= 0:
        pool, starts = _locate(entry, state.shape[1], batch, strips)
        padded = functional.pad(state, (0, -state.shape[2] % STRIP_CHANNELS)).unflatten(2, (-1, STRIP_CHANNELS))
        pool.numpy()[starts.numpy()] = padded.transpose(1, 2).reshape(len(starts), -1).numpy()
