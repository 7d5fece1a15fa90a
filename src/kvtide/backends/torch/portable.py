"""The kernels in plain operations, for a CPU. `kernels/` has the same functions in Triton."""

import math
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvtide.backends.torch.batch import SEQUENCE, Batch
from kvtide.backends.torch.heads import Heads, Rope, Routing, Shape, Site
from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.step import Ints, Longs

_HALF_MAX = torch.finfo(torch.float16).max


def attend(qkv: Tensor, rope: Rope, batch: Batch[Tensor], site: Site, observed: Tensor | None) -> Tensor:
    """Turn the queries and keys, store the keys and values, and return [tokens, heads * head_dim].

    `observed` gets, for each page of each sequence with observers, the attention that they gave to its rows.
    """
    shape, pages, pool = site.heads.shape, site.heads.pages, site.pool.numpy().view(np.float16)
    split = shape.num_heads, shape.num_kv_heads, shape.num_kv_heads
    queries, keys, values = qkv.float().view(len(qkv), -1, shape.head_dim).split(split, dim=1)
    queries, keys = _normalize(queries, rope.query_gain, rope.eps), _normalize(keys, rope.key_gain, rope.eps)
    if site.uses_rope:
        queries, keys = _turn(queries, rope), _turn(keys, rope)
    if site.position_scaling:
        beta, period = site.position_scaling
        queries = queries * (1 + beta * (batch.positions // period).log1p())[:, None, None]
    divisor = math.sqrt(shape.head_dim) if site.scale is None else 1 / site.scale
    heads = site.layer * shape.num_kv_heads + np.arange(shape.num_kv_heads)
    sequences = [each for each in batch.sequences.numpy().view(SEQUENCE) if each["num_tokens"]]
    spans = [slice(each["first_token"], each["first_token"] + each["num_tokens"]) for each in sequences]
    found = [_find_rows(each, batch.tables.numpy(), heads, shape) for each in sequences]

    for sequence, span, (addresses, counts) in zip(sequences, spans, found, strict=True):
        if sequence["width"]:
            slots = np.take_along_axis(addresses, counts[:, None] + np.arange(span.start - span.stop, 0), axis=1).T
        else:
            blocks, offsets = np.divmod(batch.slots.numpy()[span, None].astype(np.int64), BLOCK_TOKENS)
            slots = (blocks * shape.num_layers * shape.num_kv_heads + heads) * BLOCK_TOKENS + offsets
        new_keys, new_values = (x[span].flatten(0, 1).numpy() for x in (keys, values))
        positions = batch.positions.numpy()[span].repeat(len(heads))
        if not pages.write(pool, slots.ravel(), np.tile(heads, len(slots)), new_keys, new_values, positions).all():
            site.out_of_range[batch.owners[span.start]] = 1

    mixed = torch.zeros_like(queries)
    for sequence, span, (addresses, counts) in zip(sequences, spans, found, strict=True):
        stored = [pages.read(pool, rows, int(head)) for rows, head in zip(addresses, heads, strict=True)]
        old_keys, old_values = (
            torch.from_numpy(np.stack(x, dtype=np.float32))[:, None] for x in zip(*stored, strict=True)
        )
        own = queries[span].unflatten(1, (shape.num_kv_heads, shape.group)).permute(1, 2, 0, 3)
        own_rows = torch.from_numpy(counts)[:, None, None, None] + torch.arange(span.start - span.stop, 0)[:, None]
        ages = own_rows - torch.arange(addresses.shape[1])
        scores = own @ old_keys.mT / divisor  # [KV heads, group, tokens, rows]
        weights = scores.masked_fill_((ages < 0) | (ages >= (site.window or math.inf)), -math.inf).softmax(dim=-1)
        mixed[span] = (weights @ old_values).flatten(0, 1).transpose(0, 1)
        if observed is not None and sequence["num_observers"]:
            width = int(sequence["width"]) * BLOCK_TOKENS
            start = int(sequence["first_observed"]) * BLOCK_TOKENS + int(heads[0]) * width
            sums = weights[:, :, -sequence["num_observers"] :].sum(dim=(1, 2))
            observed[start : start + len(heads) * width].view(len(heads), width)[:, : sums.shape[1]] = sums
    return mixed.flatten(1).to(qkv.dtype)


def route(logits: Tensor, owners: Tensor, top_k: int, renormalize: bool) -> Routing:
    """The likeliest experts by float32 `logits`, the lowest among equals. `owners` is negative for padding.

    Their weights are a softmax over the chosen logits if `renormalize`, and otherwise over all.
    """
    ranked, choices = logits.sort(dim=1, descending=True, stable=True)
    weights = (ranked[:, :top_k] if renormalize else ranked).softmax(dim=1)[:, :top_k]
    return Routing(choices[:, :top_k].int().masked_fill_(owners[:, None] < 0, -1), weights)


def experts(x: Tensor, routing: Routing, gate_ups: Tensor, downs: Tensor, residual: Tensor, scale: float) -> Tensor:
    """Add `scale` times the weighted sum of each token's experts, best first, to `residual` in place.

    Each is a SwiGLU. `gate_ups` is [experts, 2 * width, hidden], gates first, and `downs` is [experts, hidden, width].
    """
    outputs = routing.weights.new_zeros((*routing.choices.shape, x.shape[1]))
    for expert in sorted({*routing.choices.flatten().tolist()} - {-1}):
        tokens, ranks = torch.nonzero(routing.choices == expert, as_tuple=True)
        gate, up = functional.linear(x[tokens], gate_ups[expert]).chunk(2, dim=1)
        output = functional.linear(functional.silu(gate).mul_(up), downs[expert])
        outputs[tokens, ranks] = routing.weights[tokens, ranks, None] * output
    return residual.add_(reduce(torch.add, outputs.unbind(1)), alpha=scale)


def copy(source: Tensor, sources: Tensor, target: Tensor, targets: Tensor) -> None:
    """Copy rows of one matrix of bytes to rows of another. No target is also a source."""
    target[targets] = source[sources]


def move_rows(pool: Tensor, sources: Tensor, targets: Tensor, heads: Heads) -> None:
    """As `Pages.move`."""
    heads.pages.move(pool.numpy().view(np.float16), sources.numpy(), targets.numpy())


def squeeze(source: Tensor, sources: Tensor, target: Tensor, targets: Tensor, shape: Shape, bits: int) -> None:
    """As `copy`, from runs of 16-bit pages to a record for each channel of each page's keys, then values.

    A record is the channel's least number and its step, as float16, and then a code for each row. With 4 bits, a byte
    holds rows r and r + 16. These bytes never leave the process.
    """
    keys, values = source[sources].view(torch.float16).view(-1, 2, shape.head_dim * BLOCK_TOKENS).unbind(1)
    sides = keys.view(-1, shape.head_dim, BLOCK_TOKENS), values.view(-1, BLOCK_TOKENS, shape.head_dim).mT
    numbers, top = torch.stack(sides, dim=1).float(), (1 << bits) - 1
    low, high = numbers.aminmax(dim=-1, keepdim=True)
    step = ((high - low) / top).half()
    codes = ((numbers - low) / step.float().clamp(min=1e-30) + 0.5).clamp(max=top).to(torch.uint8)
    if bits == 4:
        codes = codes[..., : BLOCK_TOKENS // 2] | codes[..., BLOCK_TOKENS // 2 :] << 4
    ranges = torch.cat([low.half(), step], dim=-1).view(torch.uint8)
    target[targets] = torch.cat([ranges, codes], dim=-1).view(len(targets), -1)


def expand(source: Tensor, sources: Tensor, target: Tensor, targets: Tensor, shape: Shape, bits: int) -> None:
    """The inverse of `squeeze`."""
    records = source[sources].view(-1, 2, shape.head_dim, squeezed_channel_bytes(bits))
    low, step = records[..., :4].contiguous().view(torch.float16).float().split(1, dim=-1)
    codes = records[..., 4:] if bits == 8 else torch.cat([records[..., 4:] & 15, records[..., 4:] >> 4], dim=-1)
    keys, values = (low + codes * step).clamp(max=_HALF_MAX).half().unbind(1)
    target[targets] = torch.cat([keys.flatten(1), values.mT.flatten(1)], dim=1).view(torch.uint8).view(len(targets), -1)


def squeezed_channel_bytes(bits: int) -> int:
    return 4 + BLOCK_TOKENS * bits // 8


def _normalize(heads: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    return heads if gain is None else functional.rms_norm(heads, gain.shape, gain.float(), eps)


def _turn(heads: Tensor, rope: Rope) -> Tensor:
    (first, second), cosines, sines = heads.chunk(2, dim=-1), rope.cosines[:, None], rope.sines[:, None]
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], dim=-1)


def _find_rows(sequence: np.void, tables: Ints, heads: Longs, shape: Shape) -> tuple[Longs, Longs]:
    """The addresses of each head's rows, and their number. A shorter head repeats its last, which is never NaN."""
    table, width, num_heads = (
        tables[sequence["first_entry"] :],
        sequence["width"],
        shape.num_layers * shape.num_kv_heads,
    )
    if width:
        counts, pages = table[heads].astype(np.int64), table[num_heads + heads[:, None] * width + np.arange(width)]
    else:
        counts = np.full(len(heads), sequence["num_rows"], np.int64)
        pages = table[: blocks_for(counts[0])].astype(np.int64) * num_heads + heads[:, None]
    entries, offsets = np.divmod(np.minimum(np.arange(counts.max()), counts[:, None] - 1), BLOCK_TOKENS)
    return np.take_along_axis(pages, entries, axis=1).astype(np.int64) * BLOCK_TOKENS + offsets, counts
