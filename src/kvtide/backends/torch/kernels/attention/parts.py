"""A program attends to one part of one tile's rows, for the tile's queries to one KV head. Another merges parts."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import triton
import triton.language as tl

from kvtide.backends.torch import batch
from kvtide.backends.torch.kernels.attention.scoring import (
    FLOOR,
    PART_FIELDS,
    find_tile,
    load_queries,
    pin,
    tile_queries,
)
from kvtide.backends.torch.kernels.attention.softmax import STRETCH, attend_runs, join
from kvtide.backends.torch.kernels.chaining import follow, release, wait
from kvtide.backends.torch.kernels.coding import hadamard
from kvtide.backends.torch.kernels.paging import HALF_GAIN, SEQUENCE_FIELDS, find_head

MERGE_FIELDS = tl.constexpr(batch.MERGE_FIELDS)
MERGED_QUERIES = tl.constexpr(batch.MERGED_QUERIES)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit(do_not_specialize=["num_tokens", "layer", "window"])
def _attend(
    rotated, weights, factors, drifts, num_tokens, pool, sequences, tables, layer, window, scale, parts,
    slot_mixes, slot_totals, sinks, output, totals, scratch, S: tl.constexpr, TILE: tl.constexpr, PARKS: tl.constexpr,
):  # fmt: skip
    wait()
    MASKED: tl.constexpr = TILE <= 32  # masks cost a small tile less than a second loop would
    kv_head, members = tl.program_id(0), tl.arange(0, TILE)
    centres = scratch + (tl.program_id(1) * S.num_kv_heads + kv_head) * (TILE * (STRETCH + PARKS * S.halves * S.lanes))
    parking = (centres + TILE * STRETCH,) if PARKS else ()
    # What the compiler hoisted out of this loop would take registers from the inner ones.
    for index in tl.range(tl.program_id(1), tl.load(parts + 5), tl.num_programs(1), num_stages=1, disable_licm=True):
        part = parts + index * PART_FIELDS
        sequence, first = sequences + tl.load(part) * SEQUENCE_FIELDS, tl.load(part + 1)
        num_rows, entries, factor, term = find_head(sequence, tables, layer, kv_head, S)
        num_old = num_rows - tl.load(sequence + 1)
        oldest = num_old + first // S.gqa_size
        newest = tl.minimum(num_old + (first + TILE - 1) // S.gqa_size, num_rows - 1)
        head = entries, factor, term, tl.maximum(oldest - window + 1, 0), newest
        tile = find_tile(rotated, weights, factors, drifts, num_tokens, sequence, first, kv_head, TILE, S)
        # A small tile's queries are loaded for each loop, or they would wait for it in registers.
        query, own_rows = () if MASKED else load_queries(tile, S), num_old + (first + members) // S.gqa_size
        work = tile, query, tl.minimum(own_rows, newest), pool, head, window, scale, parking

        run = tl.maximum(tl.load(part + 2), head[3]) // S.run_rows
        end = tl.cdiv(tl.minimum(tl.load(part + 3), newest + 1), S.run_rows)
        first_plain, end_plain = 1 if S.value_bits == 4 else 0, end  # the first run has fine codes
        if not MASKED:
            first_plain = tl.maximum(tl.cdiv(newest - window + 1, S.run_rows), first_plain)
            end_plain = (oldest + 1) // S.run_rows
        sums = attend_runs(work, centres, run, end, first_plain, end_plain, S, MASKED)
        release()
        part = parts + pin(index) * PART_FIELDS
        _finish(sums, part, sequences, kv_head, slot_mixes, slot_totals, sinks, output, totals, S)


@triton.jit
def _finish(sums, part, sequences, kv_head, slot_mixes, slot_totals, sinks, output, totals, S: tl.constexpr):
    """The part is read again, so that no register holds it meanwhile."""
    peak, total, pieces = sums
    members, slot = tl.arange(0, peak.shape[0]), tl.load(part + 4)
    _, queries, is_live = tile_queries(
        sequences + tl.load(part) * SEQUENCE_FIELDS, tl.load(part + 1) + members, kv_head, S
    )
    if output is not None:  # noqa: SIM102 (decided when compiling)
        if slot < 0:
            share, logs = _denominators(peak, total, _load_sinks(sinks, queries, S))
            _store_pieces(output + queries * (S.halves * S.head_dim), pieces, share[:, None], is_live, S)
            tl.store(totals + queries, logs, mask=is_live)
    if slot >= 0:
        held = (slot + members).to(tl.int64) * S.num_kv_heads + kv_head
        _store_pieces(slot_mixes + held * (S.halves * S.stored_dim), pieces, 1.0, is_live, S)
        tl.store(slot_totals + 2 * held, peak, mask=is_live)
        tl.store(slot_totals + 2 * held + 1, total, mask=is_live)


@triton.jit(do_not_specialize=["num_tokens", "layer"])
def _merge(
    sequences, merges, slot_mixes, slot_totals, sinks, terms, num_tokens, scale,
    key_means, key_scales, value_means, value_scales, layer, output, totals, S: tl.constexpr,
):  # fmt: skip
    """Join the parts of one half of a few queries. Quantized rows' mixes are also brought back to the model's space."""
    follow()
    UNROLLED: tl.constexpr = min(16, 2048 // S.lanes)
    merge, kv_head, half = merges + tl.program_id(0) * MERGE_FIELDS, tl.program_id(1), tl.program_id(2)
    stride, num_parts = tl.load(merge + 3) * S.num_kv_heads, tl.load(merge + 4)
    if num_parts == 0:
        return
    members, lanes = tl.arange(0, MERGED_QUERIES), tl.arange(0, S.lanes)[None, :]
    sequence = sequences + tl.load(merge) * SEQUENCE_FIELDS
    _, queries, is_live = tile_queries(sequence, tl.load(merge + 1) + members, kv_head, S)
    held = (tl.load(merge + 2) + members) * S.num_kv_heads + kv_head
    joined = _load_slots(slot_mixes, slot_totals, held, half, is_live, S)
    for first in range(1, num_parts, UNROLLED):
        for i in tl.static_range(UNROLLED):  # so that the loads overlap
            is_real = is_live & (first + i < num_parts)
            joined = join(joined, _load_slots(slot_mixes, slot_totals, held + (first + i) * stride, half, is_real, S))

    total, mixed, sink = joined[1], joined[2][0], _load_sinks(sinks, queries, S)
    if terms is not None:  # the scores lack them
        at = (kv_head * num_tokens + tl.load(sequence)).to(tl.int64) * S.gqa_size + tl.load(merge + 1) + members
        for i in tl.static_range(tl.constexpr(S.halves)):
            sink -= scale * tl.load(terms + at * S.halves + i, mask=is_live, other=0.0)
        # A latent's key gets its mean unturned, which is its centre in all channels that the result keeps.
        own, is_of_values = (layer * S.num_kv_heads + kv_head) * S.head_dim + lanes, half == S.halves - 1
        means = tl.load(tl.where(is_of_values, value_means, key_means) + own, mask=lanes < S.head_dim, other=0.0)
        scales = tl.load(tl.where(is_of_values, value_scales, key_scales) + own, mask=lanes < S.head_dim, other=1.0)
        mixed = tl.fma(means, total[:, None], hadamard(mixed, S) / (scales * HALF_GAIN))
    share, logs = _denominators(joined[0], total, sink)
    places = output + (queries * S.halves + half)[:, None] * S.head_dim + lanes
    tl.store(places, (mixed * share[:, None]).to(output.dtype.element_ty), mask=is_live[:, None] & (lanes < S.head_dim))
    tl.store(totals + queries, logs, mask=is_live)


@triton.jit
def _load_slots(slot_mixes, slot_totals, held, half, is_real, S: tl.constexpr):
    lanes = tl.arange(0, S.lanes)[None, :]
    places = slot_mixes + (held.to(tl.int64) * S.halves + half)[:, None] * S.stored_dim + lanes
    peak = tl.load(slot_totals + 2 * held, mask=is_real, other=FLOOR)
    total = tl.load(slot_totals + 2 * held + 1, mask=is_real, other=0.0)
    return peak, total, (tl.load(places, mask=is_real[:, None] & (lanes < S.stored_dim), other=0.0),)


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
