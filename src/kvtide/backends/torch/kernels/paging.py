"""Finding a head's pages in a batch, and reading their rows in place. pages.py defines the bytes."""

# Triton gives annotations a meaning of its own, and its tuples grow as loops are unrolled.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code=assignment

import triton
import triton.language as tl

from kvtide.backends.torch import batch
from kvtide.backends.torch.kernels.coding import MAX_STEP, STEP_BIAS, STEP_BITS
from kvtide.contract import layout, pages

PAGE_ROWS = tl.constexpr(layout.BLOCK_TOKENS)
FINE_ROWS = tl.constexpr(layout.FINE_ROWS)
ANCHOR_SHIFT = tl.constexpr(pages.ANCHOR_SHIFT)
ANCHORS = tl.constexpr(pages.ANCHORS)
HALF_MAX = tl.constexpr(65504.0)
SEQUENCE_FIELDS = tl.constexpr(batch.SEQUENCE_FIELDS)
HALF_GAIN = tl.constexpr(256)  # keeps a small share times its row's step out of float16's subnormals
HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret)
# Each byte of a word, as the float16 1024 + byte. Converting them would be slower than the memory.
WIDEN = tl.constexpr(
    "{ .reg .b32 low, high; prmt.b32 low, $4, 0x64, 0x4140; prmt.b32 high, $4, 0x64, 0x4342; "
    "mov.b32 {$0, $1}, low; mov.b32 {$2, $3}, high; }"
)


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
def find_page(place, head):
    """Where the head's page at this place of its entries starts, in units. The nearest that may be read stands in for
    one that may not, so that loads of keys need no mask."""
    entries, factor, term, first_row, last_row = head
    return (
        tl.load(entries + tl.minimum(tl.maximum(place, first_row // PAGE_ROWS), last_row // PAGE_ROWS)) * factor + term
    )


@triton.jit
def find_run(run, head, ROWS: tl.constexpr):
    """Its pages, as scalars: a tensor of them would be loaded again for each row that a thread has."""
    pages = ()
    for i in tl.static_range(ROWS // PAGE_ROWS):
        pages += (find_page(run * (ROWS // PAGE_ROWS) + i, head),)
    return pages


@triton.jit
def page_start(pool, page, TYPE: tl.constexpr, S: tl.constexpr):
    return pool.to(tl.pointer_type(TYPE)) + page.to(tl.int64) * (S.unit * 8 // TYPE.primitive_bitwidth)


@triton.jit
def by_page(choices, rows):
    """For each of a run's `rows`, the choice that belongs to its page."""
    own = tl.broadcast(choices[0], rows)[0]
    for i in tl.static_range(1, len(choices)):
        own = tl.where(rows >= i * PAGE_ROWS, choices[i], own)
    return own


@triton.jit
def _starts(pool, pages, rows, TYPE: tl.constexpr, S: tl.constexpr):
    return page_start(pool, by_page(pages, rows), TYPE, S)


@triton.jit
def load_headers(pool, pages, SIDE: tl.constexpr, S: tl.constexpr, AGAIN: tl.constexpr = False):
    """Side 0 is the keys', and side 1 the values'. AGAIN keeps the compiler from holding on to an earlier load."""
    rows = tl.arange(0, len(pages) * PAGE_ROWS)
    places = _starts(pool + SIDE * PAGE_ROWS * 4, pages, rows, tl.int32, S) + rows % PAGE_ROWS
    return tl.load(places, cache_modifier=".ca" if AGAIN else "")


@triton.jit
def anchors_of(headers):
    return (headers >> ANCHOR_SHIFT) & (ANCHORS - 1)


@triton.jit
def level_sizes(headers, BITS: tl.constexpr):
    """A 4-bit code counts as the upper half of a byte, whose lower half is its fine code."""
    return (((headers & MAX_STEP) << 16) + (STEP_BIAS - ((8 - BITS) << 23))).to(tl.float32, bitcast=True)


@triton.jit
def half_sizes(headers, BITS: tl.constexpr):
    """`level_sizes` times HALF_GAIN, as a float16, whose exponent a step has. Finite even for an unwritten row."""
    codes = tl.minimum(headers.to(tl.int16) & MAX_STEP, tl.full([], ((31 - BITS) << 7) - 1, tl.int16))
    return ((codes << 3) + (BITS << 10)).to(tl.float16, bitcast=True)


@triton.jit
def load_keys(pool, pages, run, S: tl.constexpr, FINE: tl.constexpr):
    """Each piece as [channels, rows] of float16. Quantized keys count in `level_sizes`.

    A float16 row that was never written may be NaN, which stays in its own column of the scores.
    """
    ROWS: tl.constexpr = len(pages) * PAGE_ROWS
    rows, pieces = tl.arange(0, ROWS), ()
    if S.key_bits == 16:
        starts = _starts(pool, pages, rows, tl.float16, S) + rows % PAGE_ROWS
        for i in tl.static_range(len(S.pieces[0])):
            channels = S.pieces[0][i][0] + tl.arange(0, S.pieces[0][i][1])[:, None]
            pieces += (tl.load(starts[None, :] + channels * PAGE_ROWS, mask=channels < S.head_dim, other=0.0),)
    else:
        zeros = _zeros(load_headers(pool, pages, 0, S), rows + run * ROWS, S.key_bits, FINE)[None, :]
        for i in tl.static_range(0, len(S.pieces[0]), 8 // S.key_bits):
            columns, own = _word_grid(S.pieces[0][i][1] // 4, ROWS)
            first = pool + S.keys_at + S.pieces[0][i][0] * PAGE_ROWS
            words, fine = tl.load(_starts(first, pages, own, tl.int32, S) + (columns * PAGE_ROWS + own % PAGE_ROWS)), 0
            if FINE and S.key_bits == 4:
                places = page_start(pool + S.fine_keys_at + S.pieces[0][i][0], pages[0], tl.int32, S) + columns
                for row in tl.static_range(FINE_ROWS):
                    fine = tl.where(own + run * ROWS == row, tl.load(places + row * (S.stored_dim // 8)), fine)
            for half in tl.static_range(8 // S.key_bits):
                pieces += (_widen(_bytes(words, fine, half, S.key_bits, FINE)) - zeros,)
    return pieces


@triton.jit
def load_values(pool, pages, run, head, S: tl.constexpr, MASKED: tl.constexpr, FINE: tl.constexpr):
    """As `load_keys`, but each piece is [rows, channels], and has no NaN, which would spread even with a share of 0."""
    ROWS: tl.constexpr = len(pages) * PAGE_ROWS
    rows, pieces = tl.arange(0, ROWS), ()
    if S.value_bits == 16:
        starts = _starts(pool + S.values_at, pages, rows, tl.float16, S) + rows % PAGE_ROWS * S.head_dim
        for i in tl.static_range(len(S.pieces[1])):
            channels = S.pieces[1][i][0] + tl.arange(0, S.pieces[1][i][1])[None, :]
            mask = channels < S.head_dim
            if MASKED:
                mask &= is_read(rows + run * ROWS, head)[:, None]
            pieces += (tl.load(starts[:, None] + channels, mask=mask, other=0.0),)
    else:
        row_bytes: tl.constexpr = S.stored_dim * S.value_bits // 8
        zeros = _zeros(load_headers(pool, pages, 1, S), rows + run * ROWS, S.value_bits, FINE)[:, None]
        for i in tl.static_range(0, len(S.pieces[1]), 8 // S.value_bits):
            quads, columns = _word_grid(ROWS // 4, S.pieces[1][i][1])
            starts = _starts(pool + S.values_at + 4 * S.pieces[1][i][0], pages, 4 * quads, tl.int32, S)
            words, fine = tl.load(starts + (quads % (PAGE_ROWS // 4) * row_bytes + columns)), 0
            if FINE and S.value_bits == 4:
                # As words: after a load of bytes, Triton would give the tensor cores the rows in another order.
                places = page_start(pool + S.fine_values_at + S.pieces[1][i][0], pages[0], tl.int32, S) + columns // 4
                for row in tl.static_range(FINE_ROWS):
                    fine |= (tl.load(places + row * (row_bytes // 4)) >> (columns % 4 * 8) & 255) << (8 * row)
                fine = tl.where(quads + run == 0, fine, 0)
            for half in tl.static_range(8 // S.value_bits):
                pieces += (_widen(_bytes(words, fine, half, S.value_bits, FINE)) - zeros,)
    return pieces


@triton.jit
def _word_grid(HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Indices into [HEIGHT, WIDTH] words, cut into the 4 by 8 that a warp gives a tensor core at once.

    Loaded in this shape, words come to shared memory 16 bytes at a time, and leave it without bank conflicts. The
    axis of length 1 keeps Triton from choosing a transposed layout there, which it would fill a word at a time.
    """
    down = tl.arange(0, HEIGHT // 4)[:, None, None] * 4 + tl.arange(0, 4)[None, None, :]
    across = tl.arange(0, WIDTH // 8)[:, None, None] * 8 + tl.arange(0, 8)[None, None, :]
    return down[:, :, :, None, None], across[None, :, None, :, :]


@triton.jit
def is_read(rows, head):
    return (rows >= head[3]) & (rows <= head[4])


@triton.jit
def _bytes(words, fine, HALF: tl.constexpr, BITS: tl.constexpr, FINE: tl.constexpr):
    """Words of four 8-bit codes. With 4 bits, those that one half of each byte gives."""
    if BITS == 4:
        words = ((words >> (4 * HALF)) & 0x0F0F0F0F) << 4
        if FINE:
            words |= (fine >> (4 * HALF)) & 0x0F0F0F0F
    return words


@triton.jit
def _zeros(headers, rows, BITS: tl.constexpr, FINE: tl.constexpr):
    """What `_widen` gives for a number of 0."""
    zeros = (headers >> STEP_BITS) & 255
    if FINE and BITS == 4:
        zeros += tl.where(rows < FINE_ROWS, 8, 0)
    return _biased(zeros)


@triton.jit
def _biased(codes):
    """1024 + code, in float16."""
    return (codes | 0x6400).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _widen(words):
    """From a `_word_grid` of [n, m] to [4 n, m] of `_biased` bytes. Joins leave each in its word's thread."""
    if HAS_PTX:
        a, b, c, d = tl.inline_asm_elementwise(WIDEN, "=h,=h,=h,=h,r", [words], (tl.float16,) * 4, True, 1)
    else:
        a, b, c, d = (
            _biased(words & 255),
            _biased(words >> 8 & 255),
            _biased(words >> 16 & 255),
            _biased(words >> 24 & 255),
        )
    joined = tl.permute(tl.join(tl.join(a, c), tl.join(b, d)), (0, 2, 3, 5, 6, 1, 4))
    return tl.reshape(joined, [16 * words.shape[0], 8 * words.shape[1]])
