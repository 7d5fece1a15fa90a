"""A tile of queries, and its scores for a run of rows.

A tensor core takes every sum. It adds in the same order whatever the tile's size, which `tl.sum` does not.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from kvtide.backends.torch import batch
from kvtide.backends.torch.kernels.paging import anchors_of, level_sizes, load_headers, load_keys, load_values

FLOOR = tl.constexpr(-1e30)  # where running maxima start: -inf would make NaN of a query that has seen no row yet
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
def tile_queries(sequence, members, kv_head, S: tl.constexpr):
    """For a sequence's queries: the token within the sequence, the query within the step, and whether there is one."""
    tokens = members // S.gqa_size
    queries = (tl.load(sequence) + tokens).to(tl.int64) * S.num_heads + kv_head * S.gqa_size + members % S.gqa_size
    return tokens, queries, tokens < tl.load(sequence + 1)


@triton.jit
def load_pieces(starts, is_live, SIDE: tl.constexpr, S: tl.constexpr):
    pieces = ()
    for i in tl.static_range(len(S.pieces[SIDE])):
        channels = S.pieces[SIDE][i][0] + tl.arange(0, S.pieces[SIDE][i][1])[None, :]
        pieces += (tl.load(starts[:, None] + channels, mask=is_live[:, None] & (channels < S.stored_dim), other=0.0),)
    return pieces


@triton.jit
def load_queries(rotated, queries, is_live, S: tl.constexpr):
    """The pieces that multiply the keys, and those that multiply a latent's values."""
    starts, for_values = rotated + queries * (S.halves * S.stored_dim), ()
    if S.halves == 2:
        for_values = load_pieces(starts + S.stored_dim, is_live, 1, S)
    return load_pieces(starts, is_live, 0, S), for_values


@triton.jit
def load_centring(weights, factors, drifts, sequence, first, kv_head, TILE: tl.constexpr, S: tl.constexpr):
    """For `centre_scores`. It is kept through a tile's loops, so its pointers are scalars."""
    centring, count = (), tl.load(sequence + 1) * S.gqa_size
    if weights is not None:
        at = tl.load(sequence).to(tl.int64) * S.num_heads + kv_head * count + first
        centring = weights + at * S.head_dim, factors + at, drifts, tl.arange(0, TILE), count - first
    return centring


@triton.jit
def centre_scores(centring, anchors, S: tl.constexpr):
    """[queries, anchors]: each query's product with each anchor's centre, but for its common term."""
    weights, factors, drifts, members, count = centring
    WIDTH: tl.constexpr = min(S.lanes, 4096 // max(members.shape[0], anchors.shape[0]), 128)
    scores = tl.zeros([members.shape[0], anchors.shape[0]], tl.float32)
    for first in tl.range(0, S.head_dim, WIDTH, num_stages=1, disable_licm=True):
        channels = (first + tl.arange(0, WIDTH))[None, :]
        is_real = channels < S.head_dim
        own = tl.load(weights + (members[:, None] * S.head_dim + channels), (members < count)[:, None] & is_real, 0.0)
        turned = tl.load(drifts + anchors[:, None] * S.head_dim + channels, mask=is_real, other=0.0)
        scores = multiply(own, tl.trans(turned), scores)
    return scores * tl.load(factors + members, mask=members < count, other=0.0)[:, None]


@triton.jit
def score_run(query, centres, centring, pool, pages, run, head, S: tl.constexpr, MASKED: tl.constexpr):
    """The scores, and then the keys and the values as `paging` gives them.

    `centres` is a column of `centre_scores`, if all the rows have that anchor and none has fine codes. Else it is None.
    """
    for_keys, for_values = query
    keys = load_keys(pool, pages, run, S, centres is None)
    values = load_values(pool, pages, run, head, S, MASKED, centres is None)
    scores = tl.zeros([for_keys[0].shape[0], keys[0].shape[1]], tl.float32)
    for i in tl.static_range(len(keys)):
        scores = multiply(for_keys[i], keys[i], scores)
    if S.key_bits < 16:
        if centres is None:
            centres = centre_scores(centring, anchors_of(load_headers(pool, pages, 0, S)), S)
        scores = tl.fma(scores, level_sizes(load_headers(pool, pages, 0, S, True), S.key_bits)[None, :], centres)
    if S.halves == 2:
        of_values = tl.zeros_like(scores)
        for i in tl.static_range(len(values)):
            of_values = multiply(for_values[i], tl.trans(values[i]), of_values)
        if S.value_bits < 16:
            scores = tl.fma(
                of_values, level_sizes(load_headers(pool, pages, 1, S, True), S.value_bits)[None, :], scores
            )
        else:
            scores += of_values
    return scores, keys, values
