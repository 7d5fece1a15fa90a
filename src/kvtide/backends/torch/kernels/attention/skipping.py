"""Chooses each reader's pages, as sketches.py defines it, and leaves them as page lists for attention.

Scores are base-2 logarithms of what a page adds to a softmax's denominator. A reader has one for each query head and
candidate. In the first page's place is that of all the rows which are always read.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtide.backends.torch import batch as batches
from kvtide.backends.torch import operands
from kvtide.backends.torch.batch import Batch, Readers
from kvtide.backends.torch.kernels.attention.scoring import (
    FLOOR,
    PART_FIELDS,
    find_tile,
    score_run,
)
from kvtide.backends.torch.kernels.attention.store import Queries
from kvtide.backends.torch.kernels.coding import STEP_BITS, hadamard
from kvtide.backends.torch.kernels.paging import (
    HALF_MAX,
    PAGE_ROWS,
    SEQUENCE_FIELDS,
    anchors_of,
    find_head,
    find_page,
    level_sizes,
    load_headers,
)
from kvtide.backends.torch.operands import Site, power_of_two
from kvtide.contract import sketches as definition

LATEST_PAGES = tl.constexpr(definition.LATEST_PAGES)
READER_FIELDS = tl.constexpr(batches.READER_FIELDS)
SKETCH_WORDS = tl.constexpr(operands.SKETCH_WORDS)
WORD_ROWS = tl.constexpr(16)
LOG2_E = tl.constexpr(math.log2(math.e))
RANKED = tl.constexpr(256)  # pages at a time
RANK_DIGITS = tl.constexpr(7)  # of 4 bits: a share's float32 without its sign and its last three bits
_TILE_NUMBERS = 2**13
_FETCHING_PROGRAMS = 4  # for each reader and KV head


def sketch(batch: Batch[Tensor], site: Site) -> None:
    """The stale blocks' pages in this layer. The grid is fixed, since a graph may find any number of them."""
    assert batch.budgeted and site.skipping
    shape, stats, words = site.heads.shape, site.heads.stats, site.skipping.sketches
    _sketch[site.heads.tiling.short.wanted, shape.num_kv_heads](
        *(site.pool, batch.groups[0].sequences, batch.tables, site.layer, batch.budgeted.stale),
        *(*(stats[:4] if stats else [None] * 4), site.turns, words, words.stride(0), shape),
        num_warps=4 if shape.lanes <= 128 else 8,
        num_stages=1,
    )


def choose(queries: Queries, readers: Readers[Tensor], batch: Batch[Tensor], site: Site) -> Tensor:
    """The tables that `readers.listed` point into, as those of a model with one layer."""
    assert site.skipping
    shape, tiling, words = site.heads.shape, site.heads.tiling, site.skipping.sketches
    owners = batch.groups[0].sequences, batch.tables, site.layer
    scores = words.new_empty(tiling.scored_pages * shape.num_heads, dtype=torch.float32)
    ranks, lists = (words.new_empty(tiling.scored_pages * shape.num_kv_heads) for _ in range(2))
    run_rows = _TILE_NUMBERS // (shape.lanes * shape.halves)
    _score_pages[len(readers.scoring) // PART_FIELDS.value, shape.num_kv_heads](
        *(*queries, site.drifts, queries.num_tokens, site.pool, *owners, math.log2(math.e) * site.scale),
        *(
            readers.records,
            readers.listed,
            readers.scoring,
            words,
            words.stride(0),
            scores,
            shape,
            tiling.short.queries,
        ),
        PAGES=min(4, max(1, run_rows // PAGE_ROWS.value)),
        num_warps=4 if shape.lanes <= 256 else 8,
        num_stages=1,
        enable_fp_fusion=False,
    )
    grid, members = (len(readers.records) // READER_FIELDS.value, shape.num_kv_heads), power_of_two(shape.gqa_size)
    summed = min(RANKED.value, _TILE_NUMBERS // (4 * members))
    _choose[grid](*owners, readers.records, scores, site.sinks, ranks, lists, shape, members, summed)
    if far := site.skipping.far:
        pool, host = site.pool.view(torch.int32), far.pages.view(torch.int32)
        width = site.heads.pages.layout.page_bytes // 4
        stride = 0 if far.bring else host.stride(0)
        _fetch[(*grid, _FETCHING_PROGRAMS)](
            *(readers.records, lists, pool, far.first_page, far.blocks, host, stride),
            *(shape.num_kv_heads, width, power_of_two(min(width, _TILE_NUMBERS // 2))),
            num_warps=8,
        )
        if far.bring:
            far.bring()
    return lists


@triton.jit
def _load_page(pool, page, SIDE: tl.constexpr, S: tl.constexpr):
    """Its keys or, as side 1, its values: [rows, lanes] of float32, which are still centred and scaled."""
    rows, lanes = tl.arange(0, PAGE_ROWS)[:, None], tl.arange(0, S.lanes)[None, :]
    bits: tl.constexpr = S.value_bits if SIDE else S.key_bits
    if bits == 16:
        places = S.values_at // 2 + rows * S.head_dim + lanes if SIDE else lanes * PAGE_ROWS + rows
        places += page * (S.unit // 2)
        numbers = tl.load(pool.to(tl.pointer_type(tl.float16)) + places, mask=lanes < S.head_dim, other=0.0)
    else:
        row_bytes: tl.constexpr = S.stored_dim * bits // 8
        byte, headers = lanes % row_bytes, load_headers(pool, (page,), SIDE, S)[:, None]
        if SIDE:
            places = S.values_at + (rows // 4 * row_bytes + byte) * 4 + rows % 4
        else:
            places = S.keys_at + (byte // 4 * PAGE_ROWS + rows) * 4 + byte % 4
        codes = tl.load(pool + page * S.unit + places).to(tl.int32)
        if bits == 4:
            codes = tl.where(lanes < row_bytes, codes << 4, codes) & 0xF0
        numbers = hadamard((codes - ((headers >> STEP_BITS) & 255)).to(tl.float32) * level_sizes(headers, bits), S)
    return numbers.to(tl.float32)


@triton.jit
def _store_sketch(place, keys, S: tl.constexpr):
    rows, lanes = tl.arange(0, PAGE_ROWS)[:, None], tl.arange(0, S.lanes)
    means = tl.clamp(tl.sum(keys, axis=0) / PAGE_ROWS, -HALF_MAX, HALF_MAX).to(tl.float16)
    centred = keys - means.to(tl.float32)[None, :]
    steps = tl.minimum(tl.sqrt(tl.sum(centred * centred, axis=0) / PAGE_ROWS), HALF_MAX).to(tl.float16)
    edge = steps.to(tl.float32)[None, :]
    codes = (centred >= -edge).to(tl.int32) + (centred >= 0).to(tl.int32) + (centred >= edge).to(tl.int32)
    codes <<= rows % WORD_ROWS * 2
    for word in tl.static_range(2):
        packed = tl.sum(tl.where(rows // WORD_ROWS == word, codes, 0), axis=0)
        tl.store(place + word * S.head_dim + lanes, packed, mask=lanes < S.head_dim)
    low, high = means.to(tl.int16, bitcast=True).to(tl.int32), steps.to(tl.int16, bitcast=True).to(tl.int32)
    tl.store(place + 2 * S.head_dim + lanes, (low & 0xFFFF) | (high << 16), mask=lanes < S.head_dim)


@triton.jit(do_not_specialize=["layer"])
def _sketch(
    pool, sequences, tables, layer, stale,
    key_means, key_scales, value_means, value_scales, turns, sketches, stride, S: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(1)
    head = layer * S.num_kv_heads + kv_head
    lanes = tl.arange(0, S.lanes)[None, :]
    half: tl.constexpr = S.head_dim // 2
    is_real, own = lanes < S.head_dim, head * S.head_dim
    for at in range(tl.program_id(0), tl.load(stale + 1), tl.num_programs(0)):
        record = tables + tl.load(stale) + 3 * at
        _, entries, factor, term = find_head(sequences + tl.load(record) * SEQUENCE_FIELDS, tables, layer, kv_head, S)
        page = tl.load(entries + tl.load(record + 1)).to(tl.int64) * factor + term
        place = sketches + tl.load(record + 2).to(tl.int64) * stride + own * (S.halves * SKETCH_WORDS)
        keys = _load_page(pool, page, 0, S)
        if turns is not None:
            keys /= tl.load(key_scales + own + lanes, mask=is_real, other=1.0)
            turn = turns + anchors_of(load_headers(pool, (page,), 0, S))[:, None] * S.head_dim + lanes % half
            partners = tl.load(key_means + own + (lanes + half) % S.head_dim) * tl.where(lanes < half, -1.0, 1.0)
            keys += tl.load(key_means + own + lanes, mask=is_real, other=0.0) * tl.load(turn)
            keys += partners * tl.load(turn + half)
        _store_sketch(place, keys, S)
        if S.halves == 2:
            values = _load_page(pool, page, 1, S)
            if turns is not None:
                values /= tl.load(value_scales + own + lanes, mask=is_real, other=1.0)
                values += tl.load(value_means + own + lanes, mask=is_real, other=0.0)
            _store_sketch(place + SKETCH_WORDS * S.head_dim, values, S)


@triton.jit
def _load_sketched(places, S: tl.constexpr):
    """[lanes, rows] of the pages whose sketches start there."""
    lanes, rows = tl.arange(0, S.lanes)[:, None], tl.arange(0, PAGE_ROWS)[None, None, :]
    words, is_real = places[None, :] + lanes, lanes < S.head_dim
    early = tl.load(words, mask=is_real, other=0)[:, :, None]
    late = tl.load(words + S.head_dim, mask=is_real, other=0)[:, :, None]
    moments = tl.load(words + 2 * S.head_dim, mask=is_real, other=0)[:, :, None]
    means = moments.to(tl.int16).to(tl.float16, bitcast=True)
    steps = (moments >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    # The bits make a float16 of 4 + code, which is quicker than converting.
    codes = (((tl.where(rows < WORD_ROWS, early, late) >> (rows % WORD_ROWS * 2)) & 3) << 8) | 0x4400
    levels = codes.to(tl.int16).to(tl.float16, bitcast=True) - tl.full([], 5.5, tl.float16)
    return tl.reshape(means + steps * levels, [S.lanes, places.shape[0] * PAGE_ROWS])


@triton.jit
def _load_plain(plain, halves, is_live, S: tl.constexpr):
    lanes = tl.arange(0, S.lanes)[None, :]
    return tl.load(
        plain + halves[:, None] * S.head_dim + lanes, mask=is_live[:, None] & (lanes < S.head_dim), other=0.0
    )


@triton.jit
def _add_logs(peak, total, logs):
    """One step of an online sum of powers of two, along each row."""
    new_peak = tl.maximum(peak, tl.max(logs, axis=1))
    return new_peak, total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(logs - new_peak[:, None]), axis=1)


@triton.jit
def _score_certain(tile, head, pool, scale, S: tl.constexpr):
    """The first page and the latest ones, by their stored rows."""
    row, peak, total = head[4], tl.full(tile[1].shape, FLOOR, tl.float32), tl.zeros(tile[1].shape, tl.float32)
    for at in range(1 + LATEST_PAGES):
        page = tl.where(at == 0, 0, row // PAGE_ROWS - LATEST_PAGES + at)
        logits = score_run(tile, (), None, pool, (find_page(page, head),), page, head, S, True)[0]
        is_seen = page * PAGE_ROWS + tl.arange(0, PAGE_ROWS)[None, :] <= row
        peak, total = _add_logs(peak, total, tl.where(is_seen, logits * scale, -float("inf")))
    return peak + tl.log2(total)


@triton.jit(do_not_specialize=["num_tokens", "layer"])
def _score_pages(
    rotated, weights, factors, terms, plain, drifts, num_tokens, pool, sequences, tables, layer, scale,
    readers, listed, parts, sketches, stride, scores,
    S: tl.constexpr, TILE: tl.constexpr, PAGES: tl.constexpr,
):  # fmt: skip
    """A program takes a part of one reader's candidates, for a tile of its queries to one KV head."""
    part, kv_head = parts + tl.program_id(0) * PART_FIELDS, tl.program_id(1)
    first_page, end_page = tl.load(part + 2) // PAGE_ROWS, tl.load(part + 3) // PAGE_ROWS
    if end_page == 0:
        return
    reader, members = readers + tl.load(part) * READER_FIELDS, tl.load(part + 1) + tl.arange(0, TILE)
    sequence = listed + tl.load(part) * SEQUENCE_FIELDS
    tile = find_tile(rotated, weights, factors, drifts, num_tokens, sequence, tl.load(part + 1), kv_head, TILE, S)
    queries, is_live = tile[2].to(tl.int64) + tile[1], tile[1] < tile[3]
    row = tl.load(reader + 2)
    num_pages = row // PAGE_ROWS + 1
    scores += tl.load(reader + 5) * S.num_heads + kv_head * S.gqa_size * num_pages

    if end_page >= num_pages:  # the last part has the fewest candidates
        owner = sequences + tl.load(reader + 1) * SEQUENCE_FIELDS
        _rows, entries, factor, term = find_head(owner, tables, layer, kv_head, S)
        certain = _score_certain(tile, (entries, factor, term, row * 0, row), pool, scale, S)
        if terms is not None:  # unlike sketches, stored rows lack the channels' means
            for i in tl.static_range(tl.constexpr(S.halves)):
                certain += scale * tl.load(terms + queries * S.halves + i, mask=is_live, other=0.0)
        tl.store(scores + members * num_pages, certain, mask=is_live)

    if plain is None:
        plain = rotated
    for_keys = _load_plain(plain, queries * S.halves, is_live, S)
    if S.halves == 2:
        for_values = _load_plain(plain, queries * 2 + 1, is_live, S)
    blocks, end = tables + tl.load(reader + 4), num_pages - LATEST_PAGES
    sketches += (layer * S.num_kv_heads + kv_head) * (S.halves * SKETCH_WORDS * S.head_dim)
    for first in range(first_page, tl.minimum(end_page, end), PAGES):
        pages = first + tl.arange(0, PAGES)
        places = sketches + tl.load(blocks + tl.minimum(pages, end - 1)).to(tl.int64) * stride
        logits = tl.dot(for_keys, _load_sketched(places, S))
        if S.halves == 2:
            logits = tl.dot(for_values, _load_sketched(places + SKETCH_WORDS * S.head_dim, S), logits)
        logits = tl.reshape(logits * scale, [TILE, PAGES, PAGE_ROWS])
        peaks = tl.max(logits, axis=2)
        logs = peaks + tl.log2(tl.sum(tl.exp2(logits - peaks[:, :, None]), axis=2))
        is_stored = is_live[:, None] & ((pages > 0) & (pages < end))[None, :]
        tl.store(scores + members[:, None] * num_pages + pages[None, :], logs, mask=is_stored)


@triton.jit
def _rank(scores, sinks, ranks, num_pages, kv_head, S: tl.constexpr, MEMBERS: tl.constexpr, SUMMED: tl.constexpr):
    """Give each candidate an integer that grows with its share. NaN, from a row out of range, ranks as any other."""
    members, end = tl.arange(0, MEMBERS), num_pages - LATEST_PAGES
    is_live, own = members < S.gqa_size, scores + ((kv_head * S.gqa_size + members) * num_pages)[:, None]
    peak, total = tl.full([MEMBERS], FLOOR, tl.float32), tl.full([MEMBERS], 1, tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + kv_head * S.gqa_size + members, mask=is_live, other=0.0) * LOG2_E
    for first in range(0, end, SUMMED):
        pages = first + tl.arange(0, SUMMED)[None, :]
        logs = tl.load(own + pages, mask=is_live[:, None] & (pages < end), other=-float("inf"))
        peak, total = _add_logs(peak, total, logs)
    totals = (peak + tl.log2(total))[:, None]
    for first in range(1, end, SUMMED):
        others = first + tl.arange(0, SUMMED)
        logs = tl.load(own + others[None, :], mask=is_live[:, None] & (others < end)[None, :], other=-float("inf"))
        shares = tl.sum(tl.exp2(logs - totals), axis=0)
        tl.store(ranks + others, (shares.to(tl.int32, bitcast=True) & 0x7FFFFFFF) >> 3, mask=others < end)


@triton.jit
def _least_chosen(ranks, end, count):
    """The least of the `count` greatest ranks, found a digit at a time, and how many are greater than it."""
    digits, least, num_above = tl.arange(0, 16), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for place in range(RANK_DIGITS):
        trials, reached = least + (digits << 4 * (RANK_DIGITS - 1 - place)), tl.zeros([16], tl.int32)
        for first in range(1, end, RANKED):
            pages = first + tl.arange(0, RANKED)
            found = tl.load(ranks + pages, mask=pages < end, other=-1)
            reached += tl.sum((found[None, :] >= trials[:, None]).to(tl.int32), axis=1)
        least = tl.max(tl.where(reached >= count, trials, 0))
        num_above = tl.max(tl.where(reached < count, reached, num_above))
    return least, num_above


@triton.jit(do_not_specialize=["layer"])
def _choose(
    sequences, tables, layer, readers, scores, sinks, ranks, lists,
    S: tl.constexpr, MEMBERS: tl.constexpr, SUMMED: tl.constexpr,
):  # fmt: skip
    """List one reader's pages for one KV head, in their order."""
    reader, kv_head = readers + tl.program_id(0) * READER_FIELDS, tl.program_id(1)
    row, budget, first_page = tl.load(reader + 2), tl.load(reader + 3), tl.load(reader + 5)
    if budget == 0:
        return
    num_pages = row // PAGE_ROWS + 1
    own, end, count = first_page * S.num_kv_heads + kv_head * num_pages, num_pages - LATEST_PAGES, budget - LATEST_PAGES
    _rank(scores + first_page * S.num_heads, sinks, ranks + own, num_pages, kv_head, S, MEMBERS, SUMMED)
    tl.debug_barrier()  # other threads read those ranks
    least, num_above = _least_chosen(ranks + own, end, count - 1)

    _, entries, factor, term = find_head(sequences + tl.load(reader + 1) * SEQUENCE_FIELDS, tables, layer, kv_head, S)
    num_listed, num_ties = tl.zeros([], tl.int32), count - 1 - num_above
    for first in range(0, num_pages, RANKED):
        pages = first + tl.arange(0, RANKED)
        is_candidate = (pages > 0) & (pages < end)
        found = tl.load(ranks + own + pages, mask=is_candidate, other=-1)
        ties = (found == least).to(tl.int32)
        is_read = (found > least) | ((found == least) & (tl.cumsum(ties) <= num_ties))
        is_read |= (pages == 0) | ((pages >= end) & (pages < num_pages))
        numbers = (tl.load(entries + pages, mask=is_read, other=0).to(tl.int64) * factor + term) // S.page_units
        tl.store(lists + own + num_listed + tl.cumsum(is_read.to(tl.int32)), numbers.to(tl.int32), mask=is_read)
        num_listed += tl.sum(is_read.to(tl.int32))
        num_ties -= tl.sum(ties)
    tl.store(lists + own, (num_listed - 1) * PAGE_ROWS + row % PAGE_ROWS + 1)


@triton.jit(do_not_specialize=["first_page"])
def _fetch(
    readers, lists, pool, first_page, blocks, host, stride, HEADS: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr
):
    """Copy the chosen pages that are still in host memory to their places in the layer's buffer.

    With a `stride` of 0 only mark them in `host`: see `FarPages`.
    """
    reader, kv_head = readers + tl.program_id(0) * READER_FIELDS, tl.program_id(1)
    own = lists + tl.load(reader + 5) * HEADS + kv_head * (tl.load(reader + 2) // PAGE_ROWS + 1)
    for at in range(tl.program_id(2), tl.cdiv(tl.load(own), PAGE_ROWS), tl.num_programs(2)):
        page = tl.load(own + 1 + at).to(tl.int64)
        block = tl.load(blocks + (page - first_page) // HEADS, mask=page >= first_page, other=-1)
        if stride == 0:
            tl.store(host + page - first_page, 1, mask=block >= 0)
        elif block >= 0:
            for start in range(0, WIDTH, SPAN):
                columns = start + tl.arange(0, SPAN)
                words = tl.load(host + block * stride + kv_head * WIDTH + columns, mask=columns < WIDTH)
                tl.store(pool + page * WIDTH + columns, words, mask=columns < WIDTH)
