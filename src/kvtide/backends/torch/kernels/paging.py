"""Finding a head's pages in a batch, and reading and scoring their rows in place. pages.py defines the bytes."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from kvtide.backends.torch import batch
from kvtide.backends.torch.kernels.coding import STEP_BITS, step_sizes
from kvtide.contract import layout, pages

PAGE_ROWS = tl.constexpr(layout.BLOCK_TOKENS)
FINE_ROWS = tl.constexpr(layout.FINE_ROWS)
ANCHOR_SHIFT = tl.constexpr(pages.ANCHOR_SHIFT)
NO_ANCHOR = tl.constexpr(pages.ANCHORS)
HALF_MAX = tl.constexpr(65504.0)
FLOOR = tl.constexpr(-1e30)  # where running maxima start: -inf would make NaN of a query that has seen no row yet
SEQUENCE_FIELDS = tl.constexpr(batch.SEQUENCE_FIELDS)
PART_FIELDS = tl.constexpr(batch.PART_FIELDS)


@triton.jit
def find_head(sequence, tables, layer, kv_head, S: tl.constexpr):
    """A head's row count, its entries, and the factor and term that turn an entry into a page, in the shape's units."""
    width = tl.load(sequence + 4)
    is_listed = width > 0
    head = layer * S.num_kv_heads + kv_head
    entries = tables + tl.load(sequence + 3) + tl.where(is_listed, head * (1 + width) + 1, 0)
    num_rows = tl.where(is_listed, tl.load(entries - 1, mask=is_listed, other=0), tl.load(sequence + 2))
    factor, term = tl.where(is_listed, S.page_units, S.block_units), tl.where(is_listed, 0, head * S.page_units)
    return num_rows, entries, factor, term


@triton.jit
def pages_of(rows, head):
    """Outside the rows that may be read the nearest page is read again, so that loads of keys need no mask."""
    entries, factor, term, first_row, last_row = head
    places = tl.minimum(tl.maximum(rows // PAGE_ROWS, first_row // PAGE_ROWS), last_row // PAGE_ROWS)
    return tl.load(entries + places).to(tl.int64) * factor + term


@triton.jit
def channels_of(S: tl.constexpr, BITS: tl.constexpr):
    """The channel that each lane of an unpacked row holds, and whether it holds one."""
    lanes = tl.arange(0, S.lanes)
    if BITS == 4 and S.lanes != S.stored_dim:
        byte = lanes % (S.lanes // 2)
        channels, is_real = lanes // (S.lanes // 2) * (S.stored_dim // 2) + byte, byte < S.stored_dim // 2
    else:
        channels, is_real = lanes, lanes < S.stored_dim
    return channels, is_real


@triton.jit
def _levels(codes, zeros, BITS: tl.constexpr):
    """code - zero. The bits make a float16 of 1024 + code, or 16 + code: converting would be slower than the memory."""
    bias: tl.constexpr = 0x6400 if BITS == 8 else 0x4C00
    codes = ((codes << (0 if BITS == 8 else 6)) | bias).to(tl.int16).to(tl.float16, bitcast=True)
    return codes - ((zeros << (0 if BITS == 8 else 2)) | bias).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _fine_levels(pool, pages, rows, AT: tl.constexpr, S: tl.constexpr):
    """[rows, lanes]: what the fine codes add."""
    lanes = tl.arange(0, S.lanes)
    byte = lanes % (S.lanes // 2)
    is_fine = (rows < FINE_ROWS)[:, None] & (byte < S.stored_dim // 2)[None, :]
    starts = pages * S.unit + AT + rows * (S.stored_dim // 2)
    packed = tl.load(pool + starts[:, None] + byte[None, :], mask=is_fine, other=0).to(tl.int32)
    codes = (packed >> (lanes // (S.lanes // 2) * 4)[None, :]) & 15
    return tl.where(is_fine, (codes.to(tl.float32) - 8) / 16, 0.0).to(tl.float16)


@triton.jit
def load_headers(pool, pages, rows, S: tl.constexpr):
    """Of the keys, and of the values."""
    headers = pool.to(tl.pointer_type(tl.int32)) + pages * (S.unit // 4) + rows % PAGE_ROWS
    return tl.load(headers), tl.load(headers + PAGE_ROWS)


@triton.jit
def load_half_keys(pool, pages, rows, S: tl.constexpr):
    """[lanes, rows]. A row that was never written may be NaN, which stays in its own column of the scores."""
    lanes = tl.arange(0, S.lanes)
    offsets = (pages * (S.unit // 2) + rows % PAGE_ROWS)[None, :] + lanes[:, None] * PAGE_ROWS
    return tl.load(pool.to(tl.pointer_type(tl.float16)) + offsets, mask=(lanes < S.head_dim)[:, None], other=0.0)


@triton.jit
def load_half_values(pool, pages, rows, is_written, S: tl.constexpr):
    """[rows, lanes]. Here a NaN would spread, even with a weight of 0."""
    lanes = tl.arange(0, S.lanes)
    starts = pages * (S.unit // 2) + S.values_at // 2 + rows % PAGE_ROWS * S.head_dim
    mask = is_written[:, None] & (lanes < S.head_dim)[None, :]
    return tl.load(pool.to(tl.pointer_type(tl.float16)) + starts[:, None] + lanes[None, :], mask=mask, other=0.0)


@triton.jit
def load_key_levels(pool, pages, rows, headers, S: tl.constexpr, FINE: tl.constexpr):
    """[lanes, rows], in steps."""
    columns = tl.arange(0, S.lanes * S.key_bits // 32)
    offsets = (pages * (S.unit // 4) + S.keys_at // 4 + rows % PAGE_ROWS)[None, :] + columns[:, None] * PAGE_ROWS
    is_real = (columns < S.stored_dim * S.key_bits // 32)[:, None]
    words = tl.load(pool.to(tl.pointer_type(tl.int32)) + offsets, mask=is_real, other=0)
    shifts = tl.arange(0, 8 // S.key_bits)[:, None, None, None] * 4 + tl.arange(0, 4)[None, None, :, None] * 8
    codes = (words[None, :, None, :] >> shifts) & ((1 << S.key_bits) - 1)  # [half, word, byte, row]
    levels = _levels(tl.reshape(codes, [S.lanes, rows.shape[0]]), ((headers >> STEP_BITS) & 255)[None, :], S.key_bits)
    if FINE and S.key_bits == 4:
        levels += tl.trans(_fine_levels(pool, pages, rows, S.fine_keys_at, S))
    return levels


@triton.jit
def load_value_words(pool, quad_pages, quads, S: tl.constexpr):
    """[quads, bytes]: each word holds one byte of four rows."""
    columns = tl.arange(0, S.lanes * S.value_bits // 8)
    row_bytes: tl.constexpr = S.stored_dim * S.value_bits // 8
    starts = quad_pages * (S.unit // 4) + S.values_at // 4 + quads % (PAGE_ROWS // 4) * row_bytes
    words = pool.to(tl.pointer_type(tl.int32)) + starts[:, None] + columns[None, :]
    return tl.load(words, mask=(columns < row_bytes)[None, :], other=0)


@triton.jit
def unpack_values(words, pool, pages, rows, headers, is_written, S: tl.constexpr, FINE: tl.constexpr):
    """[rows, lanes], still rotated and scaled."""
    shifts = tl.arange(0, 4)[None, :, None, None] * 8 + tl.arange(0, 8 // S.value_bits)[None, None, :, None] * 4
    codes = (words[:, None, None, :] >> shifts) & ((1 << S.value_bits) - 1)  # [quad, row, half, byte]
    levels = _levels(tl.reshape(codes, [rows.shape[0], S.lanes]), ((headers >> STEP_BITS) & 255)[:, None], S.value_bits)
    if FINE and S.value_bits == 4:
        levels += _fine_levels(pool, pages, rows, S.fine_values_at, S)
    return levels * half_steps(headers, is_written, S.value_bits)[:, None]


@triton.jit
def half_steps(headers, is_written, BITS: tl.constexpr):
    """In float16, and such that no level times its step is infinite or NaN."""
    return tl.where(is_written, tl.minimum(step_sizes(headers), HALF_MAX / (1 << BITS)), 0.0).to(tl.float16)


@triton.jit
def add_centres(scores, weights, anchors, turns, known_anchor, known, S: tl.constexpr):
    """Add each query's product with each row's key centre. `known` is that product for `known_anchor`.

    A dense context changes its anchor every eighth page, so most calls find nothing new to multiply.
    """
    lanes = tl.arange(0, S.lanes)
    anchor = tl.min(anchors)
    while anchor < NO_ANCHOR:
        if anchor != known_anchor:
            turn = tl.load(turns + anchor * S.head_dim + lanes, mask=lanes < S.head_dim, other=0.0)
            known = tl.sum(weights * turn[None, :], axis=1)
            known_anchor = anchor
        scores += tl.where((anchors == anchor)[None, :], known[:, None], 0.0)
        anchor = tl.min(tl.where(anchors > anchor, anchors, NO_ANCHOR))
    return scores, known_anchor, known


@triton.jit
def tile_queries(sequence, members, kv_head, S: tl.constexpr):
    """For a sequence's queries: the token within the sequence, the query within the step, and whether there is one."""
    tokens = members // S.gqa_size
    queries = (tl.load(sequence) + tokens).to(tl.int64) * S.num_heads + kv_head * S.gqa_size + members % S.gqa_size
    return tokens, queries, tokens < tl.load(sequence + 1)


@triton.jit
def _load_half(rotated, halves, is_live, S: tl.constexpr, BITS: tl.constexpr):
    channels, is_real = channels_of(S, BITS)
    mask = is_live[:, None] & is_real[None, :]
    return tl.load(rotated + halves[:, None] * S.stored_dim + channels[None, :], mask=mask, other=0.0)


@triton.jit
def load_queries(rotated, centre_weights, queries, is_live, S: tl.constexpr):
    """What multiplies the keys, the values of a latent, and the turn of the keys' centre."""
    for_keys, for_values, weights = _load_half(rotated, queries * S.halves, is_live, S, S.key_bits), 0.0, 0.0
    if S.halves == 2:
        for_values = _load_half(rotated, queries * 2 + 1, is_live, S, S.value_bits)
    if centre_weights is not None:
        lanes = tl.arange(0, S.lanes)[None, :]
        mask = is_live[:, None] & (lanes < S.head_dim)
        weights = tl.load(centre_weights + queries[:, None] * (S.halves * S.head_dim) + lanes, mask=mask, other=0.0)
    return for_keys, for_values, weights


@triton.jit
def score_run(query, centre, run, head, turns, pool, S: tl.constexpr, ROWS: tl.constexpr, FINE: tl.constexpr):
    """Of one run of the rows: the scores, and the keys and values as [rows, lanes]. Only a latent's keys are whole."""
    for_keys, for_values, weights = query
    rows = run * ROWS + tl.arange(0, ROWS)
    pages, is_read = pages_of(rows, head), (rows >= head[3]) & (rows <= head[4])
    if turns is None:
        values = load_half_values(pool, pages, rows, is_read, S)
        keys = load_half_keys(pool, pages, rows, S)
        scores = tl.dot(for_keys, keys)
        if S.halves == 2:
            keys = tl.where(is_read[None, :], keys, tl.zeros_like(keys))
    else:
        quads = run * (ROWS // 4) + tl.arange(0, ROWS // 4)
        words = load_value_words(pool, pages_of(quads * 4, head), quads, S)
        headers, value_headers = load_headers(pool, pages, rows, S)
        keys = load_key_levels(pool, pages, rows, headers, S, FINE)
        scores = tl.dot(for_keys, keys) * step_sizes(headers)[None, :]
        anchors = tl.where(is_read, (headers >> ANCHOR_SHIFT) & (NO_ANCHOR - 1), NO_ANCHOR)
        scores, known_anchor, known = add_centres(scores, weights, anchors, turns, centre[0], centre[1], S)
        centre = known_anchor, known
        values = unpack_values(words, pool, pages, rows, value_headers, is_read, S, FINE)
        if S.halves == 2:
            keys *= half_steps(headers, is_read, S.key_bits)[None, :]
    if S.halves == 2:
        scores = tl.dot(for_values, tl.trans(values), scores)
    return scores, tl.trans(keys), values, centre
