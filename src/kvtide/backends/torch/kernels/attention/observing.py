"""The attention that a sequence's last tokens gave to each row, for retention."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from kvtide.backends.torch.kernels.attention.scoring import find_tile, score_run, tile_queries
from kvtide.backends.torch.kernels.chaining import wait
from kvtide.backends.torch.kernels.paging import PAGE_ROWS, SEQUENCE_FIELDS, find_head, find_page

# Each share is rounded to a multiple of this. Float32 then adds them exactly up to 4, so it does not matter which
# observers share a step. A larger sum is among a head's few best, whose order decides nothing.
GRAIN = tl.constexpr(2.0**-22)


@triton.jit(do_not_specialize=["num_tokens", "layer", "window", "num_observers"])
def _observe(
    rotated, weights, factors, drifts, num_tokens, pool, sequences, tables, layer, window, scale,
    observers, num_observers, totals, observed, S: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A page has one program, which adds all its observers."""
    wait()
    kv_head, index, owner = tl.program_id(1), 0, tl.load(observers)
    skipped = tl.program_id(0)  # pages are dealt to the programs in turn, through all the sequences
    while owner >= 0:
        sequence = sequences + owner * SEQUENCE_FIELDS
        index += 1
        owner = tl.load(observers + index, mask=index < num_observers, other=-1)
        num_rows, entries, factor, term = find_head(sequence, tables, layer, kv_head, S)
        num_new, width = tl.load(sequence + 1), tl.load(sequence + 4)
        first_observed = tl.load(sequence + 6).to(tl.int64) + (layer * S.num_kv_heads + kv_head) * width
        num_old, first_observer = num_rows - num_new, num_new - tl.load(sequence + 5)
        first_row = tl.maximum(num_old + first_observer - window + 1, 0)
        head, page, end = (
            (entries, factor, term, first_row, num_rows - 1),
            first_row // PAGE_ROWS + skipped,
            tl.cdiv(num_rows, PAGE_ROWS),
        )
        while page < end:
            rows, sums = page * PAGE_ROWS + tl.arange(0, PAGE_ROWS), tl.zeros([TILE, PAGE_ROWS], tl.float32)
            for first in range(first_observer * S.gqa_size, num_new * S.gqa_size, TILE):
                tokens, queries, is_live = tile_queries(sequence, first + tl.arange(0, TILE), kv_head, S)
                tile = find_tile(rotated, weights, factors, drifts, num_tokens, sequence, first, kv_head, TILE, S)
                scores = score_run(tile, (), None, pool, (find_page(page, head),), page, head, S, True)[0]
                ages = tl.where(is_live, num_old + tokens, -1)[:, None] - rows[None, :]
                logs = scores * scale - tl.load(totals + queries, mask=is_live, other=0.0)[:, None]
                shares = tl.exp2(tl.where((ages >= 0) & (ages < window), logs, -float("inf")))
                sums += tl.floor(shares * (1 / GRAIN) + 0.5) * GRAIN
            tl.store(observed + first_observed * PAGE_ROWS + rows, tl.sum(sums, axis=0))
            page += tl.num_programs(0)
        skipped = page - end
