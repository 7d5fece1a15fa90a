"""A tile of queries, and its scores for a run of rows.

A tensor core takes every sum. It adds in the same order whatever the tile's size, which `tl.sum` does not.
"""

# Triton gives annotations a meaning of its own, and its tuples grow as loops are unrolled.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code=assignment

import triton
import triton.language as tl

from kvtide.backends.torch import batch
from kvtide.backends.torch.kernels.paging import HAS_PTX, anchors_of, level_sizes, load_headers, load_keys, load_values

FLOOR = tl.constexpr(-1e30)  # where running maxima start: -inf would make NaN of a query that has seen no row yet
# A loop that never runs, since no grid is that deep. The assembler moves no instruction across it.
FENCE = tl.constexpr(
    "{ .reg .pred p; mov.u32 $0, %nctaid.z; setp.ne.u32 p, $0, 65536; "
    "again: @p bra.uni done; nanosleep.u32 1; bra.uni again; done: }"
)
PART_FIELDS = tl.constexpr(batch.PART_FIELDS)


@triton.jit
def multiply(left, right, sums):
    """A tensor core takes at least 16 rows but only 8 columns, so a few queries go in as columns."""
    if left.shape[0] < 16:
        sums = tl.trans(tl.dot(tl.trans(right), tl.trans(left), tl.trans(sums)))
    else:
        sums = tl.dot(left, right, sums)
    return sums


@triton.jit
def multiply_rows(left, rows, sums, S: tl.constexpr):
    """By a pool's keys or values, of which every tile must give the tensor cores the same 16 numbers at a time.

    Below 64 queries, Triton deals widened bytes to a thread in fours. Of each 32, it then multiplies every four's first
    pair, and afterwards the second pairs. Exchanging two of a thread's own pairs undoes that, and takes no instruction.
    """
    if HAS_PTX and S.key_bits < 16 and left.shape[0] < 64 and left.shape[1] >= 32:
        left = tl.reshape(left, [left.shape[0], left.shape[1] // 32, 2, 4, 2, 2])
        rows = tl.reshape(rows, [left.shape[1], 2, 4, 2, 2, rows.shape[1]])
        left = tl.reshape(tl.permute(left, (0, 1, 4, 3, 2, 5)), [left.shape[0], 32 * left.shape[1]])
        rows = tl.reshape(tl.permute(rows, (0, 3, 2, 1, 4, 5)), [left.shape[1], rows.shape[5]])
    sums = multiply(left, rows, sums)
    # The assembler would load the operands of all pieces first, for which these have no registers.
    if HAS_PTX and S.key_bits < 16 and (S.halves == 2 or left.shape[0] == 32):
        tl.inline_asm_elementwise(FENCE, "=r", [], tl.int32, False, 1)
    return sums


@triton.jit
def pin(number):
    """The same number. The assembler sees that a warp agrees on it, and nothing that depends on it is hoisted.

    What is hoisted out of an outer loop takes registers from the inner ones. Triton does that in spite of
    `disable_licm`, but not out of an `if` on a pinned number. After a shuffle, Ampere's warps would count as diverged.
    """
    if HAS_PTX:
        number = tl.inline_asm_elementwise("redux.sync.max.s32 $0, $1, -1;", "=r,r", [number], tl.int32, False, 1)
    return number


@triton.jit
def tile_queries(sequence, members, kv_head, S: tl.constexpr):
    """For a sequence's queries: the token within the sequence, the query within the step, and whether there is one."""
    tokens = members // S.gqa_size
    queries = (tl.load(sequence) + tokens).to(tl.int64) * S.num_heads + kv_head * S.gqa_size + members % S.gqa_size
    return tokens, queries, tokens < tl.load(sequence + 1)


@triton.jit
def find_tile(
    rotated, weights, factors, drifts, num_tokens, sequence, first, kv_head, TILE: tl.constexpr, S: tl.constexpr
):
    """Where the queries from a sequence's `first` on are. It is kept through loops, where it takes two registers."""
    sources = (rotated,)
    if weights is not None:
        sources += (weights, factors, drifts)
    at = (kv_head * num_tokens + tl.load(sequence)) * S.gqa_size + first
    return sources, tl.arange(0, TILE), at, tl.load(sequence + 1) * S.gqa_size - first


@triton.jit
def _load_piece(tile, SIDE: tl.constexpr, INDEX: tl.constexpr, S: tl.constexpr):
    """Of the queries. The channels that an earlier piece has too are 0, so that they count once."""
    sources, members, at, count = tile
    start = sources[0] + pin(at).to(tl.int64) * (S.halves * S.stored_dim) + SIDE * S.stored_dim
    channels = S.pieces[SIDE][INDEX][0] + tl.arange(0, S.pieces[SIDE][INDEX][1])[None, :]
    places = start + (members[:, None] * (S.halves * S.stored_dim) + channels)
    is_own = (channels >= S.pieces[SIDE][INDEX][0] + S.pieces[SIDE][INDEX][2]) & (channels < S.stored_dim)
    return tl.load(places, mask=(members < pin(count))[:, None] & is_own, other=0.0)


@triton.jit
def load_queries(tile, S: tl.constexpr):
    """The pieces that multiply the keys, and then those that multiply a latent's values."""
    pieces = ()
    for side in tl.static_range(tl.constexpr(S.halves)):
        for i in tl.static_range(len(S.pieces[side])):
            pieces += (_load_piece(tile, side, i, S),)
    return pieces


@triton.jit
def centre_scores(tile, anchors, S: tl.constexpr):
    """[queries, anchors]: each query's product with each anchor's centre, less its `terms`."""
    sources, members, at, count = tile
    at, count = pin(at).to(tl.int64), pin(count)
    weights, factors, drifts = sources[1] + at * S.head_dim, sources[2] + at, sources[3]
    WIDTH: tl.constexpr = min(S.lanes, 4096 // max(members.shape[0], anchors.shape[0]), 128)
    scores = tl.zeros([members.shape[0], anchors.shape[0]], tl.float32)
    end = pin(tl.full([], S.head_dim, tl.int32)) if S.head_dim > WIDTH else S.head_dim  # unrolled, it would spill
    for first in tl.range(0, end, WIDTH, num_stages=1, disable_licm=True):
        channels = (first + tl.arange(0, WIDTH))[None, :]
        is_real = channels < S.head_dim
        own = tl.load(weights + (members[:, None] * S.head_dim + channels), (members < count)[:, None] & is_real, 0.0)
        turned = tl.load(drifts + anchors[:, None] * S.head_dim + channels, mask=is_real, other=0.0)
        scores = multiply(own, tl.trans(turned), scores)
    return scores * tl.load(factors + members, mask=members < count, other=0.0)[:, None]


@triton.jit
def score_run(tile, query, centres, pool, pages, run, head, S: tl.constexpr, MASKED: tl.constexpr):
    """The scores, and then the keys and a latent's values as `paging` gives them.

    `centres` are the rows' `centre_scores`. With None they are computed here, and fine codes are read too.
    An empty `query` is loaded here, as late as it can be.
    """
    IS_GENERAL: tl.constexpr = centres is None
    if IS_GENERAL and S.key_bits < 16:
        centres = centre_scores(tile, anchors_of(load_headers(pool, pages, 0, S)), S)
    keys = load_keys(pool, pages, run, S, IS_GENERAL)
    scores = tl.zeros([tile[1].shape[0], keys[0].shape[1]], tl.float32)
    for i in tl.static_range(len(keys)):
        scores = multiply_rows(query[i] if len(query) else _load_piece(tile, 0, i, S), keys[i], scores, S)
    if S.key_bits < 16:
        scores = tl.fma(scores, level_sizes(load_headers(pool, pages, 0, S, True), S.key_bits)[None, :], centres)
    values = ()
    if S.halves == 2:
        values, of_values = load_values(pool, pages, run, head, S, MASKED, IS_GENERAL), tl.zeros_like(scores)
        for i in tl.static_range(len(values)):
            piece = query[len(keys) + i] if len(query) else _load_piece(tile, 1, i, S)
            of_values = multiply_rows(piece, tl.trans(values[i]), of_values, S)
        if S.value_bits < 16:
            sizes = level_sizes(load_headers(pool, pages, 1, S, True), S.value_bits)
            scores = tl.fma(of_values, sizes[None, :], scores)
        else:
            scores += of_values
    return scores, keys, values
