"""The online softmax of a tile over its runs.

Its sums are a tuple: each query's peak score, the total of its shares, and the pieces of its mix of the values.
`work` is what stays the same: the tile, its queries if they are loaded once, each one's own row, the pool, the head,
the window, the scores' scale, and where to park.
"""

# Triton gives annotations a meaning of its own, and its tuples grow as loops are unrolled.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code=assignment

import triton
import triton.language as tl

from kvtide.backends.torch import batch
from kvtide.backends.torch.kernels.attention.scoring import (
    FLOOR,
    centre_scores,
    load_queries,
    multiply,
    multiply_rows,
    pin,
    score_run,
)
from kvtide.backends.torch.kernels.paging import (
    ANCHORS,
    PAGE_ROWS,
    anchors_of,
    by_page,
    find_page,
    find_run,
    half_sizes,
    is_read,
    load_headers,
    load_values,
    page_start,
)

SPAN_ROWS = tl.constexpr(batch.SPAN_ROWS)
STRETCH = tl.constexpr(32)  # the pages whose anchors are looked at together
COLUMNS = tl.constexpr(8)  # a tensor core totals the shares, in each of as few columns as it can


@triton.jit
def attend_runs(work, centres, run, end, first_plain, end_plain, S: tl.constexpr, MASKED: tl.constexpr):
    """Plain runs go through a loop whose loads are pipelined, and any others through one that can do everything.

    A plain run lies within those bounds, and each of its pages has one anchor. Unless MASKED, every query sees all its
    rows. `centres` has room for STRETCH scores of each query.
    """
    span, parking = _no_sums(work[2].shape[0], S), work[7]
    joined = _park(_close(span), parking)
    if len(parking):
        tl.debug_barrier()  # later, a run's own barriers lie between parking and reading back
    if S.key_bits == 16 and MASKED:
        joined, span = _absorb_plain(joined, span, work, None, run, end, S, True)
    else:
        for _ in tl.range(run, end, num_stages=1, disable_licm=True):  # a `while` has no such option
            if run < end:
                if S.key_bits == 16:
                    middle = tl.where(run >= first_plain, tl.maximum(tl.minimum(end_plain, end), run), run)
                    stop = tl.where(run >= first_plain, end, tl.minimum(first_plain, end))
                    joined, span = _absorb_plain(joined, span, work, None, run, middle, S, False)
                else:
                    own, middle, stop = _find_plain(work, centres, run, end, first_plain, end_plain, S)
                    joined, span = _absorb_plain(joined, span, work, own, run, middle, S, MASKED)
                for other in tl.range(middle, stop, num_stages=1, disable_licm=True):
                    if pin(other) < stop:  # always: see `pin`
                        pages = find_run(other, work[4], S.run_rows)
                        joined, span = _absorb(joined, span, work, work[1], None, pages, other, S, True)
                run = stop
    return join(_unpark(joined, span, parking), _close(span))


@triton.jit
def join(earlier, later):
    peak = tl.maximum(earlier[0], later[0])
    old, new, pieces = tl.exp2(earlier[0] - peak), tl.exp2(later[0] - peak), ()
    for i in tl.static_range(len(earlier[2])):
        pieces += (tl.fma(later[2][i], new[:, None], earlier[2][i] * old[:, None]),)
    return peak, tl.fma(later[1], new, earlier[1] * old), pieces


@triton.jit
def _no_sums(TILE: tl.constexpr, S: tl.constexpr):
    """Of an open span, whose totals are still in columns."""
    pieces = ()
    if S.halves == 2:
        for i in tl.static_range(len(S.pieces[0])):
            pieces += (tl.full([TILE, S.pieces[0][i][1]], 0, tl.float32),)
    for i in tl.static_range(len(S.pieces[1])):
        pieces += (tl.full([TILE, S.pieces[1][i][1]], 0, tl.float32),)
    return tl.full([TILE], FLOOR, tl.float32), tl.zeros([TILE, COLUMNS], tl.float32), pieces


@triton.jit
def _close(sums):
    return sums[0], tl.max(sums[1], axis=1), sums[2]


@triton.jit
def _absorb_plain(joined, span, work, centres, first, end, S: tl.constexpr, MASKED: tl.constexpr):
    """`centres` points to the first page's centre scores, which the other pages' follow. Float16 pages have None."""
    query, pages = work[1] if len(work[1]) else load_queries(work[0], S), find_run(first, work[4], S.run_rows)
    for run in range(first, end):
        # Found a step ahead. Triton would otherwise spend half of the stages on loading the entries.
        following = find_run(run + 1, work[4], S.run_rows)
        if centres is None:
            joined, span = _absorb(joined, span, work, query, None, pages, run, S, MASKED)
        else:
            own = ()
            for i in tl.static_range(len(pages)):
                own += (tl.load(centres + ((run - first) * len(pages) + i) * work[2].shape[0])[:, None],)
            by_row = by_page(own, tl.arange(0, S.run_rows)[None, :])
            joined, span = _absorb(joined, span, work, query, by_row, pages, run, S, MASKED)
        pages = following
    return joined, span


@triton.jit
def _absorb(joined, span, work, query, centres, pages, run, S: tl.constexpr, MASKED: tl.constexpr):
    """One step of the online softmax. `span` has the sums of the run's span, and `joined` those of the earlier ones."""
    tile, _query, own_rows, pool, head, window, scale, parking = work
    start = run * S.run_rows
    if start % SPAN_ROWS == 0:
        joined = _park(join(_unpark(joined, span, parking), _close(span)), parking)
        span = _no_sums(own_rows.shape[0], S)
    scores, keys, values = score_run(tile, query, centres, pool, pages, run, head, S, MASKED)
    rows = start + tl.arange(0, S.run_rows)
    if MASKED:
        ages = own_rows[:, None] - rows[None, :]
        scores = tl.where(ages.to(tl.uint32) < window.to(tl.uint32), scores, -float("inf"))
    peak = tl.maximum(span[0], tl.max(scores, axis=1) * scale)
    shares, decay = tl.exp2(tl.fma(scores, scale, -peak[:, None])).to(tl.float16), tl.exp2(span[0] - peak)[:, None]
    total = multiply(shares, tl.full([S.run_rows, COLUMNS], 1, tl.float16), span[1] * decay)
    pieces = ()
    if S.halves == 2:
        of_keys = _weigh(shares, pool, pages, 0, S)
        for i in tl.static_range(len(S.pieces[0])):
            piece = tl.trans(keys[i])
            if MASKED and S.key_bits == 16:
                piece = tl.where(is_read(rows, head)[:, None], piece, tl.zeros_like(piece))
            pieces += (multiply_rows(of_keys, piece, span[2][i] * decay, S),)
    else:
        values = load_values(pool, pages, run, head, S, MASKED, centres is None)
    of_values = _weigh(shares, pool, pages, 1, S)
    for i in tl.static_range(len(S.pieces[1])):
        pieces += (multiply_rows(of_values, values[i], span[2][len(pieces)] * decay, S),)
    return joined, (peak, total, pieces)


@triton.jit
def _weigh(shares, pool, pages, SIDE: tl.constexpr, S: tl.constexpr):
    """Shares of rows, as shares of their levels."""
    if S.key_bits < 16:
        shares *= half_sizes(load_headers(pool, pages, SIDE, S, True), S.value_bits if SIDE else S.key_bits)[None, :]
    return shares


@triton.jit
def _find_plain(work, centres, run, end, first_plain, end_plain, S: tl.constexpr):
    """Of a stretch from `run` on: its pages' centre scores, where its plain runs end, and where the next ones start."""
    tile, _query, own_rows, pool, head, _window, _scale, _parking = work
    PAGES: tl.constexpr = S.run_rows // PAGE_ROWS
    places, offsets = run * PAGES + tl.arange(0, STRETCH), tl.arange(0, PAGE_ROWS)[None, :]
    headers = page_start(pool, find_page(places, head), tl.int32, S)[:, None] + offsets
    anchors = anchors_of(tl.load(headers, mask=(places < end * PAGES)[:, None], other=0))
    is_counted = is_read(places[:, None] * PAGE_ROWS + offsets, head)
    highest = tl.max(tl.where(is_counted, anchors, 0), axis=1)
    is_mixed = highest > tl.min(tl.where(is_counted, anchors, ANCHORS), axis=1)

    runs, stop = run + tl.arange(0, STRETCH // PAGES), tl.minimum(run + STRETCH // PAGES, end)
    is_plain = tl.max(tl.reshape(is_mixed.to(tl.int32), [STRETCH // PAGES, PAGES]), axis=1) == 0
    is_plain &= (runs >= first_plain) & (runs < end_plain)
    middle = pin(tl.minimum(tl.min(tl.where(is_plain, stop, runs)), stop))
    stop = pin(tl.minimum(tl.min(tl.where(is_plain & (runs > middle), runs, stop)), stop))

    scores, own = centre_scores(tile, highest, S), centres + tl.arange(0, own_rows.shape[0])
    tl.debug_barrier()
    tl.store(own[:, None] + tl.arange(0, STRETCH)[None, :] * own_rows.shape[0], scores)
    tl.debug_barrier()  # other threads read them
    return own, middle, stop


@triton.jit
def _park(sums, parking):
    """Where registers are short, the joined spans' pieces wait in memory, in the order in which threads hold them."""
    if len(parking):
        place = parking[0]
        for i in tl.static_range(len(sums[2])):
            piece = tl.reshape(sums[2][i], [sums[0].shape[0] // 16, 2, 8, sums[2][i].shape[1] // 8, 4, 2])
            tl.store(place + tl.arange(0, piece.numel), tl.ravel(tl.permute(piece, (3, 0, 2, 4, 1, 5))))
            place += piece.numel
        sums = sums[0], sums[1], ()
    return sums


@triton.jit
def _unpark(sums, like, parking):
    if len(parking):
        place, pieces = parking[0], ()
        for i in tl.static_range(len(like[2])):
            piece = tl.load(place + tl.arange(0, like[2][i].numel))
            piece = tl.reshape(piece, [like[2][i].shape[1] // 8, sums[0].shape[0] // 16, 8, 4, 2, 2])
            pieces += (tl.reshape(tl.permute(piece, (1, 4, 2, 0, 3, 5)), like[2][i].shape),)
            place += piece.numel
        sums = sums[0], sums[1], pieces
    return sums
