"""Ragged paged attention. A program takes one part of one tile's rows, for all the query heads of one KV head."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtide.backends.torch.batch import Batch
from kvtide.backends.torch.heads import Rope, Site
from kvtide.backends.torch.kernels.coding import step_sizes
from kvtide.backends.torch.kernels.paging import (
    ANCHOR_SHIFT,
    NO_ANCHOR,
    PAGE_ROWS,
    PART_FIELDS,
    SEQUENCE_FIELDS,
    add_centres,
    channels_of,
    find_head,
    load_half_keys,
    load_half_values,
    load_headers,
    load_key_levels,
    load_value_words,
    pages_of,
    unpack_values,
)
from kvtide.backends.torch.kernels.store import Queries, store

FLOOR = tl.constexpr(-1e30)  # where running maxima start: -inf would make NaN of a query that has seen no row yet
FINE_RUN = tl.constexpr(16)  # the rows that are read apart, since the first of them have fine codes
MERGED_PARTS = tl.constexpr(16)  # at a time
_NO_WINDOW = 2**30
_OBSERVING_PROGRAMS = 64  # for each head of each sequence


def attend(qkv: Tensor, rope: Rope, batch: Batch[Tensor], site: Site, observed: Tensor | None) -> Tensor:
    return attend_stored(store(qkv, rope, batch, site), batch, site, observed, qkv.dtype)


def attend_stored(
    queries: Queries, batch: Batch[Tensor], site: Site, observed: Tensor | None, dtype: torch.dtype
) -> Tensor:
    shape, stats, rotated = site.heads.shape, site.heads.stats, queries.rotated
    mixed = torch.empty_like(rotated, dtype=torch.float32 if stats else dtype)
    totals = rotated.new_empty(rotated.shape[:2], dtype=torch.float32)  # the base-2 log of each softmax's denominator
    scale = math.log2(math.e) * (shape.head_dim**-0.5 if site.scale is None else site.scale)
    window = site.window or _NO_WINDOW
    common = (*queries, site.turns, site.pool, batch.sequences, batch.tables, site.layer, window, scale)
    rows = 2 * PAGE_ROWS.value if shape.lanes <= 128 else PAGE_ROWS.value
    for parts, merges, tile in (
        (batch.short_parts, batch.short_merges, shape.short_tile),
        (batch.long_parts, batch.long_merges, shape.long_tile),
    ):
        if num_parts := len(parts) // PART_FIELDS.value:
            held = (num_parts if len(merges) else 1, shape.num_kv_heads, tile)
            outputs = mixed, totals, totals.new_empty((*held, shape.lanes)), totals.new_empty(held)
            # Two stages keep a program within the 99 KiB of shared memory that the smaller cards have.
            options = {"num_warps": 4 if tile * shape.lanes <= 4096 else 8, "num_stages": 2 + (tile < 64)}
            _attend[num_parts, shape.num_kv_heads](*common, parts, *outputs, shape, tile, rows, **options)
            if len(merges):
                _merge[len(merges), shape.num_kv_heads, tile](batch.sequences, parts, merges, *outputs, shape, tile)
    if observed is not None:
        grid = _OBSERVING_PROGRAMS, shape.num_kv_heads, len(batch.observers)
        _observe[grid](*common, batch.observers, totals, observed, shape, shape.short_tile)
    if stats:
        unrotated = (mixed @ stats.unrotate).view(len(mixed), shape.num_kv_heads, shape.group, shape.head_dim)
        means, scales = stats.value_means[site.layer, :, None], stats.value_scales[site.layer, :, None]
        mixed = torch.addcdiv(means, unrotated, scales).to(dtype)
    return mixed.view(len(mixed), -1)


@triton.jit
def _tile_queries(sequence, first, kv_head, members, S: tl.constexpr, TILE: tl.constexpr):
    """For members of a tile: the token within the sequence, the query within the step, and whether there is one."""
    tokens = first + members // S.group
    is_live = (members < TILE // S.group * S.group) & (tokens < tl.load(sequence + 1))
    queries = (tl.load(sequence) + tokens).to(tl.int64) * S.num_heads + kv_head * S.group + members % S.group
    return tokens, queries, is_live


@triton.jit
def _load_queries(rotated, centre_weights, queries, is_live, S: tl.constexpr):
    channels, is_real = channels_of(S, S.key_bits)
    mask = is_live[:, None] & is_real[None, :]
    query = tl.load(rotated + queries[:, None] * S.stored_dim + channels[None, :], mask=mask, other=0.0)
    weights = 0.0
    if centre_weights is not None:
        lanes = tl.arange(0, S.lanes)[None, :]
        mask = is_live[:, None] & (lanes < S.head_dim)
        weights = tl.load(centre_weights + queries[:, None] * S.head_dim + lanes, mask=mask, other=0.0)
    return query, weights


@triton.jit
def _quantized_scores(query, weights, centre, turns, pool, pages, rows, headers, is_written, S, FINE):
    scores = tl.dot(query, load_key_levels(pool, pages, rows, headers, S, FINE)) * step_sizes(headers)[None, :]
    anchors = tl.where(is_written, (headers >> ANCHOR_SHIFT) & (NO_ANCHOR - 1), NO_ANCHOR)
    scores, known_anchor, known = add_centres(scores, weights, anchors, turns, centre[0], centre[1], S)
    return scores, (known_anchor, known)


@triton.jit
def _absorb(
    state, centre, query, weights, own_rows, start, last_row, head, turns, pool, window, scale,
    S: tl.constexpr, ROWS: tl.constexpr, FINE: tl.constexpr,
):  # fmt: skip
    """One step of the online softmax, over run `start` of the rows."""
    peak, total, mixed = state
    entries, factor, term = head
    rows = start * ROWS + tl.arange(0, ROWS)
    pages = pages_of(rows, last_row, entries, factor, term)
    is_written = rows <= last_row
    if turns is None:
        values = load_half_values(pool, pages, rows, is_written, S)
        scores = tl.dot(query, load_half_keys(pool, pages, rows, S))
    else:
        quads = start * (ROWS // 4) + tl.arange(0, ROWS // 4)
        words = load_value_words(pool, pages_of(quads * 4, last_row, entries, factor, term), quads, S)
        headers, value_headers = load_headers(pool, pages, rows, S)
        scores, centre = _quantized_scores(
            query, weights, centre, turns, pool, pages, rows, headers, is_written, S, FINE
        )
        values = unpack_values(words, pool, pages, rows, value_headers, is_written, S, FINE)
    ages = own_rows[:, None] - rows[None, :]
    is_seen = (ages >= 0) & (ages < window)
    if S.value_bits == 4 and not FINE:
        is_seen &= rows[None, :] >= FINE_RUN
    scores = tl.where(is_seen, scores * scale, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, axis=1))
    shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    mixed = tl.dot(shares.to(tl.float16), values, mixed * decay[:, None])
    return (new_peak, total * decay + tl.sum(shares, axis=1), mixed), centre


@triton.jit(do_not_specialize=["layer", "window"])
def _attend(
    rotated, centre_weights, turns, pool, sequences, tables, layer, window, scale,
    parts, output, totals, part_outputs, part_totals,
    S: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    part, kv_head = parts + tl.program_id(0) * PART_FIELDS, tl.program_id(1)
    num_parts = tl.load(part + 3)
    if num_parts == 0:
        return
    sequence, first = sequences + tl.load(part) * SEQUENCE_FIELDS, tl.load(part + 1)
    members = tl.arange(0, TILE)
    tokens, queries, is_live = _tile_queries(sequence, first, kv_head, members, S, TILE)
    query, weights = _load_queries(rotated, centre_weights, queries, is_live, S)
    num_rows, entries, factor, term = find_head(sequence, tables, layer, kv_head, S)
    num_old = num_rows - tl.load(sequence + 1)
    own_rows = tl.where(is_live, num_old + tokens, -1)
    last_row = tl.minimum(num_old + first + TILE // S.group, num_rows) - 1

    # In runs of ROWS. Heads with page lists differ in length, so each finds its own part's bounds.
    lowest, end = tl.maximum(num_old + first - window + 1, 0) // ROWS, last_row // ROWS + 1
    share = tl.cdiv(end - lowest, num_parts)
    start = lowest + tl.load(part + 2) * share
    end = tl.minimum(start + share, end)

    state = tl.full([TILE], FLOOR, tl.float32), tl.zeros([TILE], tl.float32), tl.full([TILE, S.lanes], 0, tl.float32)
    centre = tl.full([], NO_ANCHOR, tl.int32), tl.zeros([TILE], tl.float32)
    head = entries, factor, term
    if S.value_bits == 4:  # noqa: SIM102 (decided when compiling)
        if start == 0:
            state, centre = _absorb(
                state, centre, query, weights, own_rows, 0, last_row, head, turns, pool, window, scale, S, FINE_RUN, 1
            )
    for at in range(start, end):
        state, centre = _absorb(
            state, centre, query, weights, own_rows, at, last_row, head, turns, pool, window, scale, S, ROWS, 0
        )

    peak, total, mixed = state
    total = tl.maximum(total, 1e-30)
    mixed, total = mixed / total[:, None], peak + tl.log2(total)
    channels, is_real = channels_of(S, S.value_bits)
    mask = is_live[:, None] & is_real[None, :]
    if num_parts == 1:
        places = output + queries[:, None] * S.stored_dim + channels[None, :]
        tl.store(places, mixed.to(output.dtype.element_ty), mask=mask)
        tl.store(totals + queries, total, mask=is_live)
    else:
        held = (tl.program_id(0).to(tl.int64) * S.num_kv_heads + kv_head) * TILE + members
        tl.store(part_outputs + held[:, None] * S.lanes + channels[None, :], mixed, mask=mask)
        tl.store(part_totals + held, total, mask=is_live)


@triton.jit
def _merge(sequences, parts, merges, output, totals, part_outputs, part_totals, S: tl.constexpr, TILE: tl.constexpr):
    """Join the parts of one query."""
    first_part, kv_head, member = tl.load(merges + tl.program_id(0)), tl.program_id(1), tl.program_id(2)
    if first_part < 0:
        return
    part = parts + first_part * PART_FIELDS
    sequence, num_parts = sequences + tl.load(part) * SEQUENCE_FIELDS, tl.load(part + 3)
    _, query, is_live = _tile_queries(sequence, tl.load(part + 1), kv_head, member, S, TILE)
    if not is_live:
        return
    lanes = tl.arange(0, S.lanes)
    peak, total, mixed = tl.full([], FLOOR, tl.float32), tl.zeros([], tl.float32), tl.full([S.lanes], 0, tl.float32)
    for start in range(0, num_parts, MERGED_PARTS):
        indices = start + tl.arange(0, MERGED_PARTS)
        held = ((first_part + indices).to(tl.int64) * S.num_kv_heads + kv_head) * TILE + member
        logs = tl.load(part_totals + held, mask=indices < num_parts, other=-float("inf"))
        mask = (indices < num_parts)[:, None] & (lanes < S.stored_dim)[None, :]
        outputs = tl.load(part_outputs + held[:, None] * S.lanes + lanes[None, :], mask=mask, other=0.0)
        new_peak = tl.maximum(peak, tl.max(logs))
        shares, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        mixed = mixed * decay + tl.sum(outputs * shares[:, None], axis=0)
        peak, total = new_peak, total * decay + tl.sum(shares)
    mixed = (mixed / total).to(output.dtype.element_ty)
    tl.store(output + query * S.stored_dim + lanes, mixed, mask=lanes < S.stored_dim)
    tl.store(totals + query, peak + tl.log2(total))


@triton.jit(do_not_specialize=["layer", "window"])
def _observe(
    rotated, centre_weights, turns, pool, sequences, tables, layer, window, scale,
    observers, totals, observed, S: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Sum the attention that a sequence's last tokens gave to each row. A page has one program, so no sum races."""
    kv_head, sequence = tl.program_id(1), sequences + tl.load(observers + tl.program_id(2)) * SEQUENCE_FIELDS
    num_rows, entries, factor, term = find_head(sequence, tables, layer, kv_head, S)
    num_tokens, width = tl.load(sequence + 1), tl.load(sequence + 4)
    first_observed = tl.load(sequence + 6).to(tl.int64) + (layer * S.num_kv_heads + kv_head) * width
    for entry in range(tl.program_id(0), tl.cdiv(num_rows, PAGE_ROWS), tl.num_programs(0)):
        rows = entry * PAGE_ROWS + tl.arange(0, PAGE_ROWS)
        pages = pages_of(rows, num_rows - 1, entries, factor, term)
        sums = tl.zeros([PAGE_ROWS], tl.float32)
        for first in range(num_tokens - tl.load(sequence + 5), num_tokens, TILE // S.group):
            tokens, queries, is_live = _tile_queries(sequence, first, kv_head, tl.arange(0, TILE), S, TILE)
            query, weights = _load_queries(rotated, centre_weights, queries, is_live, S)
            if turns is None:
                scores = tl.dot(query, load_half_keys(pool, pages, rows, S))
            else:
                centre = tl.full([], NO_ANCHOR, tl.int32), tl.zeros([TILE], tl.float32)
                headers, _ = load_headers(pool, pages, rows, S)
                scores, centre = _quantized_scores(
                    query, weights, centre, turns, pool, pages, rows, headers, rows < num_rows, S, 1
                )
            ages = tl.where(is_live, num_rows - num_tokens + tokens, -1)[:, None] - rows[None, :]
            logs = scores * scale - tl.load(totals + queries, mask=is_live, other=0.0)[:, None]
            sums += tl.sum(tl.exp2(tl.where((ages >= 0) & (ages < window), logs, -float("inf"))), axis=0)
        tl.store(observed + first_observed * PAGE_ROWS + rows, sums)
