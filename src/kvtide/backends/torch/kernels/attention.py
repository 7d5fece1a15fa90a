"""Ragged paged attention. A program takes one part of one tile's rows, for the tile's queries to one KV head."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtide.backends.torch.batch import NO_WINDOW, Batch
from kvtide.backends.torch.kernels import skipping
from kvtide.backends.torch.kernels.paging import (
    FLOOR,
    NO_ANCHOR,
    PAGE_ROWS,
    PART_FIELDS,
    SEQUENCE_FIELDS,
    channels_of,
    find_head,
    load_queries,
    score_run,
    tile_queries,
)
from kvtide.backends.torch.kernels.store import Queries, store
from kvtide.backends.torch.operands import MIN_TILE, Rope, Site

FINE_RUN = tl.constexpr(16)  # the rows that are read apart, since the first of them have fine codes
MERGED_PARTS = tl.constexpr(16)  # at a time
_RUN_NUMBERS = 2**13  # of the keys that a step of the softmax takes, and of the values


def attend(qkv: Tensor, rope: Rope, batch: Batch[Tensor], site: Site, observed: Tensor | None) -> Tensor:
    return attend_stored(store(qkv, rope, batch, site), batch, site, observed, qkv.dtype)


def attend_stored(
    queries: Queries, batch: Batch[Tensor], site: Site, observed: Tensor | None, dtype: torch.dtype
) -> Tensor:
    shape, stats, tiling, group = site.heads.shape, site.heads.stats, site.heads.tiling, batch.groups[site.group]
    mixed = torch.empty_like(queries.rotated, dtype=torch.float32 if stats else dtype)
    totals = mixed.new_empty(mixed.shape[:2], dtype=torch.float32)  # the base-2 log of each softmax's denominator
    scale, window = math.log2(math.e) * site.scale, site.spec.window or NO_WINDOW
    rows = max(MIN_TILE, min(2 * PAGE_ROWS.value, _RUN_NUMBERS // shape.lanes))

    def attend_tiles(sequences: Tensor, tables: Tensor, layer: int, parts: Tensor, merges: Tensor, tile: int) -> None:
        if not (num_parts := len(parts) // PART_FIELDS.value):
            return
        held = (min(num_parts, tiling.parts_wanted) if len(merges) else 1, shape.num_kv_heads, tile)
        inputs = *queries, site.turns, site.pool, sequences, tables, layer, window, scale
        outputs = mixed, totals, totals.new_empty((*held, shape.halves, shape.lanes)), totals.new_empty(held)
        # Few stages keep a program within the 99 KiB of shared memory that the smaller cards have.
        is_small = tile * shape.lanes * shape.halves <= 4096
        options = {"num_warps": 4 if is_small else 8, "num_stages": 2 + (is_small and tile < 64)}
        _attend[num_parts, shape.num_kv_heads](*inputs, parts, *outputs, shape, tile, rows, **options)
        if len(merges):
            _merge[len(merges), shape.num_kv_heads, tile * shape.halves](
                sequences, parts, merges, *outputs, shape, tile
            )

    budgeted = site.skipping and batch.budgeted
    tiles, own = budgeted.others if budgeted else group, (group.sequences, batch.tables, site.layer)
    attend_tiles(*own, tiles.short_parts, tiles.short_merges, tiling.short_tile)
    attend_tiles(*own, tiles.long_parts, tiles.long_merges, tiling.long_tile)
    if budgeted:  # afterwards: a tile of the others may reach into the readers
        skipping.sketch(batch, site)
        for readers in budgeted.waves:
            lists = skipping.choose(queries, readers, batch, site)
            attend_tiles(readers.listed, lists, 0, readers.parts, readers.merges, tiling.short_tile)
    if site.sinks is not None:
        sinks = math.log2(math.e) * site.sinks
        if queries.centre_weights is not None:  # the kernels leave out what all of a query's scores have in common
            sinks = sinks - scale * queries.centre_weights[:, :, 1:].sum(dim=(2, 3))
        of_rows, totals = totals, torch.logaddexp2(totals, sinks)
    if observed is not None:
        grid = triton.cdiv(tiling.parts_wanted, len(batch.observers)), shape.num_kv_heads, len(batch.observers)
        constants = shape, MIN_TILE, min(rows, PAGE_ROWS.value)
        inputs = *queries, site.turns, site.pool, *own, window, scale
        _observe[grid](*inputs, batch.observers, totals, observed, *constants, num_stages=1)
    if stats:
        unrotated = (mixed @ stats.unrotate).unflatten(1, (shape.num_kv_heads, shape.gqa_size))
        mixed = torch.addcdiv(stats.result_means[site.layer], unrotated, stats.result_scales[site.layer]).flatten(1, 2)
    if site.sinks is not None:
        mixed.mul_((of_rows - totals).exp2_()[..., None, None])
    return mixed.to(dtype).flatten(1)


@triton.jit
def _absorb(
    state, centre, query, own_rows, run, head, turns, pool, window, scale,
    S: tl.constexpr, ROWS: tl.constexpr, FINE: tl.constexpr,
):  # fmt: skip
    """One step of the online softmax."""
    peak, total, of_keys, of_values = state
    scores, keys, values, centre = score_run(query, centre, run, head, turns, pool, S, ROWS, FINE)
    rows = run * ROWS + tl.arange(0, ROWS)
    ages = own_rows[:, None] - rows[None, :]
    is_seen = (ages >= 0) & (ages < window)
    if S.value_bits == 4 and not FINE:
        is_seen &= rows[None, :] >= FINE_RUN
    scores = tl.where(is_seen, scores * scale, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, axis=1))
    shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    of_values = tl.dot(shares.to(tl.float16), values, of_values * decay[:, None])
    if S.halves == 2:
        of_keys = tl.dot(shares.to(tl.float16), keys, of_keys * decay[:, None])
    return (new_peak, total * decay + tl.sum(shares, axis=1), of_keys, of_values), centre


@triton.jit
def _store_half(output, halves, mixed, is_live, S: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr):
    channels, is_real = channels_of(S, BITS)
    places = output + halves[:, None] * WIDTH + channels[None, :]
    tl.store(places, mixed.to(output.dtype.element_ty), mask=is_live[:, None] & is_real[None, :])


@triton.jit
def _store_results(output, totals, queries, state, is_live, S: tl.constexpr, WIDTH: tl.constexpr):
    peak, total, of_keys, of_values = state
    total = tl.maximum(total, 1e-30)
    if S.halves == 2:
        _store_half(output, queries * 2, of_keys / total[:, None], is_live, S, S.key_bits, WIDTH)
    _store_half(output, (queries + 1) * S.halves - 1, of_values / total[:, None], is_live, S, S.value_bits, WIDTH)
    tl.store(totals + queries, peak + tl.log2(total), mask=is_live)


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
    tokens, queries, is_live = tile_queries(sequence, first + members, kv_head, S)
    query = load_queries(rotated, centre_weights, queries, is_live, S)
    num_rows, entries, factor, term = find_head(sequence, tables, layer, kv_head, S)
    num_old = num_rows - tl.load(sequence + 1)
    own_rows = tl.where(is_live, num_old + tokens, -1)
    first_row = tl.maximum(num_old + first // S.gqa_size - window + 1, 0)
    last_row = tl.minimum(num_old + (first + TILE - 1) // S.gqa_size, num_rows - 1)
    head = entries, factor, term, first_row, last_row

    # In runs of ROWS. Heads with page lists differ in length, so each finds its own part's bounds.
    lowest, end = first_row // ROWS, last_row // ROWS + 1
    share = tl.cdiv(end - lowest, num_parts)
    start = lowest + tl.load(part + 2) * share
    end = tl.minimum(start + share, end)

    zeros, sums = tl.zeros([TILE], tl.float32), tl.full([TILE, S.lanes], 0, tl.float32)
    state, centre = (zeros + FLOOR, zeros, sums, sums), (tl.full([], NO_ANCHOR, tl.int32), zeros)
    if S.value_bits == 4:  # noqa: SIM102 (decided when compiling)
        if start == 0:
            state, centre = _absorb(state, centre, query, own_rows, 0, head, turns, pool, window, scale, S, FINE_RUN, 1)
    for run in range(start, end):
        state, centre = _absorb(state, centre, query, own_rows, run, head, turns, pool, window, scale, S, ROWS, 0)

    if num_parts == 1:
        _store_results(output, totals, queries, state, is_live, S, S.stored_dim)
    else:
        held = (tl.program_id(0).to(tl.int64) * S.num_kv_heads + kv_head) * TILE + members
        _store_results(part_outputs, part_totals, held, state, is_live, S, S.lanes)


@triton.jit
def _merge(sequences, parts, merges, output, totals, part_outputs, part_totals, S: tl.constexpr, TILE: tl.constexpr):
    """Join the parts of one half of a query."""
    first_part, kv_head = tl.load(merges + tl.program_id(0)), tl.program_id(1)
    member, half = tl.program_id(2) // S.halves, tl.program_id(2) % S.halves
    if first_part < 0:
        return
    part = parts + first_part * PART_FIELDS
    sequence, num_parts = sequences + tl.load(part) * SEQUENCE_FIELDS, tl.load(part + 3)
    _, query, is_live = tile_queries(sequence, tl.load(part + 1) + member, kv_head, S)
    if not is_live:
        return
    lanes = tl.arange(0, S.lanes)
    peak, total, mixed = tl.full([], FLOOR, tl.float32), tl.zeros([], tl.float32), tl.full([S.lanes], 0, tl.float32)
    for start in range(0, num_parts, MERGED_PARTS):
        indices = start + tl.arange(0, MERGED_PARTS)
        held = ((first_part + indices).to(tl.int64) * S.num_kv_heads + kv_head) * TILE + member
        logs = tl.load(part_totals + held, mask=indices < num_parts, other=-float("inf"))
        mask = (indices < num_parts)[:, None] & (lanes < S.stored_dim)[None, :]
        outputs = tl.load(
            part_outputs + (held[:, None] * S.halves + half) * S.lanes + lanes[None, :], mask=mask, other=0.0
        )
        new_peak = tl.maximum(peak, tl.max(logs))
        shares, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        mixed = mixed * decay + tl.sum(outputs * shares[:, None], axis=0)
        peak, total = new_peak, total * decay + tl.sum(shares)
    mixed = (mixed / total).to(output.dtype.element_ty)
    tl.store(output + (query * S.halves + half) * S.stored_dim + lanes, mixed, mask=lanes < S.stored_dim)
    tl.store(totals + query, peak + tl.log2(total))


@triton.jit(do_not_specialize=["layer", "window"])
def _observe(
    rotated, centre_weights, turns, pool, sequences, tables, layer, window, scale,
    observers, totals, observed, S: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Sum the attention that a sequence's last tokens gave to each row. A row has one program, so no sum races."""
    if tl.load(observers + tl.program_id(2)) < 0:
        return
    kv_head, sequence = tl.program_id(1), sequences + tl.load(observers + tl.program_id(2)) * SEQUENCE_FIELDS
    num_rows, entries, factor, term = find_head(sequence, tables, layer, kv_head, S)
    num_tokens, width = tl.load(sequence + 1), tl.load(sequence + 4)
    first_observed = tl.load(sequence + 6).to(tl.int64) + (layer * S.num_kv_heads + kv_head) * width
    num_old, first_observer = num_rows - num_tokens, num_tokens - tl.load(sequence + 5)
    first_row = tl.maximum(num_old + first_observer - window + 1, 0)
    head = entries, factor, term, first_row, num_rows - 1
    for run in range(first_row // ROWS + tl.program_id(0), tl.cdiv(num_rows, ROWS), tl.num_programs(0)):
        rows = run * ROWS + tl.arange(0, ROWS)
        sums = tl.zeros([ROWS], tl.float32)
        for first in range(first_observer * S.gqa_size, num_tokens * S.gqa_size, TILE):
            tokens, queries, is_live = tile_queries(sequence, first + tl.arange(0, TILE), kv_head, S)
            query = load_queries(rotated, centre_weights, queries, is_live, S)
            centre = tl.full([], NO_ANCHOR, tl.int32), tl.zeros([TILE], tl.float32)
            scores = score_run(query, centre, run, head, turns, pool, S, ROWS, 1)[0]
            ages = tl.where(is_live, num_old + tokens, -1)[:, None] - rows[None, :]
            logs = scores * scale - tl.load(totals + queries, mask=is_live, other=0.0)[:, None]
            sums += tl.sum(tl.exp2(tl.where((ages >= 0) & (ages < window), logs, -float("inf"))), axis=0)
        tl.store(observed + first_observed * PAGE_ROWS + rows, sums)
