"""A layer's launches: store, attend, and merge where rows were split."""

import math
from functools import partial

import torch
from torch import Tensor

from kvtide.backends.torch.batch import MERGE_FIELDS, NO_WINDOW, PART_FIELDS, Batch, Parts
from kvtide.backends.torch.kernels.attention import skipping
from kvtide.backends.torch.kernels.attention.observing import _observe
from kvtide.backends.torch.kernels.attention.parts import _attend, _merge
from kvtide.backends.torch.kernels.attention.softmax import STRETCH
from kvtide.backends.torch.kernels.attention.store import Queries, store
from kvtide.backends.torch.kernels.chaining import is_hopper
from kvtide.backends.torch.operands import MIN_TILE, Rope, Site

_MOST_PROGRAMS = 1024  # for each KV head: they bound the scratch memory


def attend(qkv: Tensor, rope: Rope, batch: Batch[Tensor], site: Site, observed: Tensor | None) -> Tensor:
    return attend_stored(store(qkv, rope, batch, site), batch, site, observed, qkv.dtype)


def attend_stored(
    queries: Queries, batch: Batch[Tensor], site: Site, observed: Tensor | None, dtype: torch.dtype
) -> Tensor:
    shape, tiling, group = site.heads.shape, site.heads.tiling, batch.groups[site.group]
    num_tokens, empty = queries.num_tokens, partial(queries.rotated.new_empty, dtype=torch.float32)
    mixed = empty((num_tokens, shape.num_heads * shape.halves * shape.head_dim), dtype=dtype)
    totals = empty((num_tokens, shape.num_heads))  # the base-2 log of each softmax's denominator
    scale, window = math.log2(math.e) * site.scale, site.spec.window or NO_WINDOW
    inputs = queries.rotated, queries.weights, queries.factors, site.drifts, num_tokens, site.pool
    results = queries.terms, site.mix_stats, site.sinks, mixed, totals
    options = {"launch_pdl": is_hopper(), "enable_fp_fusion": False}

    def attend_parts(sequences: Tensor, tables: Tensor, layer: int, parts: Parts[Tensor]) -> None:
        kinds = [(own, tile) for own, tile in zip(parts[:2], tiling.tiles, strict=True) if len(own)]
        num_slots = (num_tokens * shape.gqa_size + sum(tile.split_slots for _, tile in kinds)) * shape.num_kv_heads
        slots = empty((num_slots, shape.halves, shape.stored_dim)), empty((num_slots, 2))
        for own, tile in kinds:
            # A graph's grid is smaller than its parts could be, since idle programs take time too.
            count = min(len(own) // PART_FIELDS, tiling.most_tiles(tile, num_tokens) + tile.wanted, _MOST_PROGRAMS)
            has_mixes = tile.parks or shape.key_bits < 16
            room = tile.queries * (STRETCH.value + has_mixes * shape.halves * shape.lanes)
            _attend[shape.num_kv_heads, count](
                *(*inputs, sequences, tables, layer, window, scale, own, *slots, *results),
                *(empty((count, shape.num_kv_heads, room)), shape, room, tile.queries, tile.parks),
                num_warps=tile.warps,
                num_stages=tile.stages,
                maxnreg=tile.registers,
                **options,
            )
        if count := len(parts.merges) // MERGE_FIELDS:
            _merge[count, shape.num_kv_heads, shape.halves](
                sequences, parts.merges, *slots, num_tokens, scale, *results, shape, **options
            )

    budgeted, own = site.skipping and batch.budgeted, (group.sequences, batch.tables, site.layer)
    attend_parts(*own, budgeted.others if budgeted else group.parts)
    if budgeted:  # afterwards: a tile of the others may reach into the readers
        skipping.sketch(batch, site)
        for readers in budgeted.waves:
            attend_parts(readers.listed, skipping.choose(queries, readers, batch, site), 0, readers.parts)
    if observed is not None and (count := len(batch.observers)):
        _observe[tiling.short.wanted, shape.num_kv_heads](
            *(*inputs, *own, window, scale, batch.observers, count, totals, observed, shape, MIN_TILE),
            num_stages=1,
            **options,
        )
    return mixed
