"""A program attends to one part of one tile's rows, for the tile's queries to one KV head. Another merges parts."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from kvtide.backends.torch import batch
from kvtide.backends.torch.kernels.attention.results import load_slots, store_plain_results, store_results, store_slots
from kvtide.backends.torch.kernels.attention.scoring import PART_FIELDS, find_tile, load_queries, pin, tile_queries
from kvtide.backends.torch.kernels.attention.softmax import STRETCH, attend_runs, join
from kvtide.backends.torch.kernels.chaining import follow, release, wait
from kvtide.backends.torch.kernels.paging import SEQUENCE_FIELDS, find_head

MERGE_FIELDS = tl.constexpr(batch.MERGE_FIELDS)
MERGED_QUERIES = tl.constexpr(batch.MERGED_QUERIES)


@triton.jit(do_not_specialize=["num_tokens", "layer", "window"])
def _attend(
    rotated, weights, factors, drifts, num_tokens, pool, sequences, tables, layer, window, scale, parts,
    slot_mixes, slot_totals, terms, mix_stats, sinks, output, totals, scratch,
    S: tl.constexpr, ROOM: tl.constexpr, TILE: tl.constexpr, PARKS: tl.constexpr,
):  # fmt: skip
    wait()
    count = pin(tl.load(parts + 5))
    for index in tl.range(tl.program_id(1), count, tl.num_programs(1), num_stages=1, disable_licm=True):
        if pin(index) < count:  # always: see `pin`
            sums = _attend_part(
                rotated, weights, factors, drifts, num_tokens, pool, sequences, tables, layer, window, scale,
                parts + index * PART_FIELDS, _find_room(scratch, ROOM, TILE, S), S, TILE, PARKS,
            )  # fmt: skip
            release()
            # The part is read again, so that no register holds it meanwhile.
            _finish(
                sums, parts + pin(index) * PART_FIELDS, sequences, (slot_mixes, slot_totals),
                _find_room(scratch, ROOM, TILE, S), num_tokens, scale, terms, mix_stats, sinks, output, totals, S,
            )  # fmt: skip


@triton.jit
def _find_room(scratch, ROOM: tl.constexpr, TILE: tl.constexpr, S: tl.constexpr):
    """This program's scratch memory: for a tile's mixes, and for STRETCH numbers of each query."""
    start = scratch + pin(tl.program_id(1) * S.num_kv_heads + tl.program_id(0)).to(tl.int64) * ROOM
    return start + TILE * STRETCH, start


@triton.jit
def _attend_part(
    rotated, weights, factors, drifts, num_tokens, pool, sequences, tables, layer, window, scale, part, room,
    S: tl.constexpr, TILE: tl.constexpr, PARKS: tl.constexpr,
):  # fmt: skip
    MASKED: tl.constexpr = TILE <= 32  # masks cost a small tile less than a second loop would
    kv_head, sequence, first = tl.program_id(0), sequences + tl.load(part) * SEQUENCE_FIELDS, tl.load(part + 1)
    num_rows, entries, factor, term = find_head(sequence, tables, layer, kv_head, S)
    num_old = num_rows - tl.load(sequence + 1)
    oldest = pin(num_old + first // S.gqa_size)
    newest = pin(tl.minimum(num_old + (first + TILE - 1) // S.gqa_size, num_rows - 1))
    head = entries, factor, term, tl.maximum(oldest - window + 1, 0), newest
    tile = find_tile(rotated, weights, factors, drifts, num_tokens, sequence, first, kv_head, TILE, S)
    # A small tile's queries are loaded for each loop, or they would wait for it in registers.
    query, own_rows = () if MASKED else load_queries(tile, S), num_old + (first + tl.arange(0, TILE)) // S.gqa_size
    work = tile, query, tl.minimum(own_rows, newest), pool, head, window, scale, (room[0],) if PARKS else ()

    run = tl.maximum(pin(tl.load(part + 2)), head[3]) // S.run_rows
    end = tl.cdiv(tl.minimum(pin(tl.load(part + 3)), newest + 1), S.run_rows)
    first_plain, end_plain = 1 if S.value_bits == 4 else 0, end  # the first run has fine codes
    if not MASKED:
        first_plain = tl.maximum(tl.cdiv(newest - window + 1, S.run_rows), first_plain)
        end_plain = (oldest + 1) // S.run_rows
    return attend_runs(work, room[1], run, end, first_plain, end_plain, S, MASKED)


@triton.jit
def _finish(
    sums, part, sequences, slots, room, num_tokens, scale, terms, mix_stats, sinks, output, totals, S: tl.constexpr
):
    TILE: tl.constexpr = sums[0].shape[0]
    kv_head, members, slot = tl.program_id(0), tl.arange(0, TILE), pin(tl.load(part + 4))
    sequence, first = sequences + tl.load(part) * SEQUENCE_FIELDS, tl.load(part + 1)
    _, queries, is_live = tile_queries(sequence, first + members, kv_head, S)
    if slot >= 0:
        store_slots(slots, (slot + members) * S.num_kv_heads + kv_head, sums, is_live, S)
    elif terms is None:
        store_plain_results(sums, queries, is_live, sinks, output, totals, S)
    else:
        # A rotation takes whole rows, which tensor cores leave spread over pieces and warps. They meet in `room`.
        ROWS: tl.constexpr = min(TILE, 4096 // S.lanes)
        tl.debug_barrier()
        store_slots(room, members, sums, is_live, S)
        tl.debug_barrier()
        for step in tl.range(TILE // ROWS * S.halves, num_stages=1, disable_licm=True):
            own, half = tl.arange(0, ROWS) + step // S.halves * ROWS, step % S.halves
            store_results(
                load_slots(room, own, half, tile_queries(sequence, first + own, kv_head, S)[2], S), half, sequence,
                first + own, kv_head, num_tokens, scale, terms, mix_stats, sinks, output, totals, S,
            )  # fmt: skip
        tl.debug_barrier()  # before the next part uses the room


@triton.jit(do_not_specialize=["num_tokens"])
def _merge(
    sequences, merges, slot_mixes, slot_totals, num_tokens, scale, terms, mix_stats, sinks, output, totals,
    S: tl.constexpr,
):  # fmt: skip
    """Join the parts of one half of a few queries."""
    follow()
    UNROLLED: tl.constexpr = min(16, 2048 // S.lanes)
    merge, kv_head, half = merges + tl.program_id(0) * MERGE_FIELDS, tl.program_id(1), tl.program_id(2)
    stride, num_parts = tl.load(merge + 3) * S.num_kv_heads, tl.load(merge + 4)
    if num_parts == 0:
        return
    sequence, slots = sequences + tl.load(merge) * SEQUENCE_FIELDS, (slot_mixes, slot_totals)
    members = tl.load(merge + 1) + tl.arange(0, MERGED_QUERIES)
    held = (tl.load(merge + 2) + tl.arange(0, MERGED_QUERIES)) * S.num_kv_heads + kv_head
    is_live = tile_queries(sequence, members, kv_head, S)[2]
    joined = load_slots(slots, held, half, is_live, S)
    for first in range(1, num_parts, UNROLLED):
        for i in tl.static_range(UNROLLED):  # so that the loads overlap
            is_real = is_live & (first + i < num_parts)
            joined = join(joined, load_slots(slots, held + (first + i) * stride, half, is_real, S))
    store_results(
        joined, half, sequence, members, kv_head, num_tokens, scale, terms, mix_stats, sinks, output, totals, S
    )
