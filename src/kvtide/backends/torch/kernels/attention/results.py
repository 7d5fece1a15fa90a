"""From a query's sums to its result. Sums are as in softmax.py, and wait in slots where the rows were split.

Slots are two arrays: each query's mix, as [halves, stored_dim], and its peak and total.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import triton
import triton.language as tl

from kvtide.backends.torch.kernels.attention.scoring import FLOOR, tile_queries
from kvtide.backends.torch.kernels.coding import hadamard
from kvtide.backends.torch.kernels.paging import HALF_GAIN

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def store_slots(slots, held, sums, is_live, S: tl.constexpr):
    _store_pieces(slots[0] + held.to(tl.int64) * (S.halves * S.stored_dim), sums[2], 1.0, is_live, S)
    tl.store(slots[1] + 2 * held, sums[0], mask=is_live)
    tl.store(slots[1] + 2 * held + 1, sums[1], mask=is_live)


@triton.jit
def load_slots(slots, held, half, is_live, S: tl.constexpr):
    """Sums whose one piece is that half of the mix, in whole rows."""
    lanes = tl.arange(0, S.lanes)[None, :]
    places = slots[0] + (held.to(tl.int64) * S.halves + half)[:, None] * S.stored_dim + lanes
    peak = tl.load(slots[1] + 2 * held, mask=is_live, other=FLOOR)
    total = tl.load(slots[1] + 2 * held + 1, mask=is_live, other=0.0)
    return peak, total, (tl.load(places, mask=is_live[:, None] & (lanes < S.stored_dim), other=0.0),)


@triton.jit
def store_results(
    sums, half, sequence, members, kv_head, num_tokens, scale, terms, mix_stats, sinks, output, totals, S: tl.constexpr
):
    """From sums as `load_slots` gives them. Quantized rows' mixes are brought back to the model's space."""
    _, queries, is_live = tile_queries(sequence, members, kv_head, S)
    lanes, mixed, sink = tl.arange(0, S.lanes)[None, :], sums[2][0], _load_sinks(sinks, queries, S)
    if terms is not None:  # the scores lack them
        at = (kv_head * num_tokens + tl.load(sequence)).to(tl.int64) * S.gqa_size + members
        for i in tl.static_range(tl.constexpr(S.halves)):
            sink -= scale * tl.load(terms + at * S.halves + i, mask=is_live, other=0.0)
        own = mix_stats + (kv_head * S.halves + half) * (2 * S.head_dim) + lanes
        means = tl.load(own, mask=lanes < S.head_dim, other=0.0)
        factors = tl.load(own + S.head_dim, mask=lanes < S.head_dim, other=0.0) * (1 / HALF_GAIN)
        mixed = tl.fma(means, sums[1][:, None], hadamard(mixed, S) * factors)
    share, logs = _denominators(sums[0], sums[1], sink)
    places = output + (queries * S.halves + half)[:, None] * S.head_dim + lanes
    tl.store(places, (mixed * share[:, None]).to(output.dtype.element_ty), mask=is_live[:, None] & (lanes < S.head_dim))
    tl.store(totals + queries, logs, mask=is_live)


@triton.jit
def store_plain_results(sums, queries, is_live, sinks, output, totals, S: tl.constexpr):
    """The same bits from all of a float16 pool's pieces, which need no rotation."""
    share, logs = _denominators(sums[0], sums[1], _load_sinks(sinks, queries, S))
    _store_pieces(output + queries * (S.halves * S.head_dim), sums[2], share[:, None], is_live, S)
    tl.store(totals + queries, logs, mask=is_live)


@triton.jit
def _store_pieces(starts, pieces, factors, is_live, S: tl.constexpr):
    for i in tl.static_range(len(pieces)):
        _store_piece(starts, pieces[i] * factors, is_live, i - len(pieces) + len(S.pieces[1]), S)


@triton.jit
def _store_piece(starts, piece, is_live, INDEX: tl.constexpr, S: tl.constexpr):
    """A latent's keys come before the values, and their indices below 0."""
    channels = tl.arange(0, piece.shape[1])[None, :]
    if INDEX < 0:
        channels += S.pieces[0][INDEX + len(S.pieces[0])][0]
    else:
        channels += S.pieces[1][INDEX][0]
        starts += (S.halves - 1) * S.stored_dim
    tl.store(
        starts[:, None] + channels, piece.to(starts.dtype.element_ty), mask=is_live[:, None] & (channels < S.stored_dim)
    )


@triton.jit
def _denominators(peak, total, sink):
    """What the mix is multiplied by, and the base-2 log of the softmax's denominator."""
    whole = tl.maximum(peak, sink)
    own = tl.exp2(peak - whole)
    total = tl.maximum(tl.fma(total, own, tl.exp2(sink - whole)), 1e-30)  # padding has no rows
    return own / total, whole + tl.log2(total)


@triton.jit
def _load_sinks(sinks, queries, S: tl.constexpr):
    logs = tl.full(queries.shape, -float("inf"), tl.float32)
    if sinks is not None:
        logs = tl.load(sinks + queries % S.num_heads) * LOG2_E
    return logs
