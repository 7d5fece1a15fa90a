"""One kernel from a layer's projections to the pool: norm, RoPE, quantization and the page write."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtide.backends.torch.batch import Batch
from kvtide.backends.torch.kernels.chaining import follow, is_hopper
from kvtide.backends.torch.kernels.coding import encode, hadamard, step_sizes
from kvtide.backends.torch.kernels.paging import (
    ANCHOR_SHIFT,
    ANCHORS,
    FINE_ROWS,
    HALF_MAX,
    PAGE_ROWS,
    SEQUENCE_FIELDS,
    find_head,
)
from kvtide.backends.torch.operands import Rope, Site
from kvtide.contract import pages

ANCHOR_TOKENS = tl.constexpr(pages.ANCHOR_TOKENS)
_PROGRAM_NUMBERS = 2048  # a program takes one head of at most 16 tokens, and fewer if they are wider than this
_CODED_TOKENS = 4  # a quantized row takes many sums, which are quick if it has a warp to itself


class Queries(NamedTuple):
    """Each starts with the axes [KV heads, tokens, heads of each]. All but the first are for quantized pages."""

    rotated: Tensor  # then [halves, stored_dim], of float16, in the space of the stored rows
    # Then [head_dim], of float16. Times an anchor's drift and the query's factor, they give its product with that
    # anchor's centre, less its `terms`.
    weights: Tensor | None = None
    factors: Tensor | None = None  # of float32
    terms: Tensor | None = None  # then [halves], of float32: each half's product with the channels' means
    plain: Tensor | None = None  # then [halves, head_dim], of float16, as the model made them: for sketches

    @property
    def num_tokens(self) -> int:
        return self.rotated.shape[1]


def store(qkv: Tensor, rope: Rope, batch: Batch[Tensor], site: Site) -> Queries:
    shape, stats, spec, group = site.heads.shape, site.heads.stats, site.spec, batch.groups[site.group]
    beta, period = spec.position_scaling or (0, 1)
    num_tokens, tokens_at_once = len(qkv), _CODED_TOKENS if stats else max(1, min(16, _PROGRAM_NUMBERS // shape.lanes))
    heads, empty = (shape.num_kv_heads, num_tokens, shape.gqa_size), partial(qkv.new_empty, dtype=torch.float16)
    queries = Queries(empty((*heads, shape.halves, shape.stored_dim)))
    if stats:
        queries = queries._replace(
            weights=empty((*heads, shape.head_dim)),
            factors=empty(heads, dtype=torch.float32),
            terms=empty((*heads, shape.halves), dtype=torch.float32),
            plain=empty((*heads, shape.halves, shape.head_dim)),
        )
    num_heads = shape.num_heads * shape.halves + 2 * shape.num_kv_heads * (spec.keys_from is None)
    _store[triton.cdiv(num_tokens, tokens_at_once), num_heads](
        qkv,
        qkv.stride(0),
        *(rope if spec.keys_from is None else rope._replace(key_gain=rope.query_gain)),
        int(spec.rope is not None),
        int(spec.value_norm),
        float(beta),
        period,
        *(stats[:5] if stats else [None] * 5),
        site.turns,
        batch.positions,
        group.slots,
        batch.owners,
        group.sequences,
        batch.tables,
        site.pool,
        site.out_of_range,
        *queries,
        num_tokens,
        site.layer,
        shape,
        tokens_at_once,
        launch_pdl=is_hopper(),
        enable_fp_fusion=False,  # it could round a token differently by its place among the program's
    )
    return queries


# A layer's options are plain arguments, since each variant of this kernel takes long to compile.
@triton.jit(do_not_specialize=["uses_rope", "value_norm", "period", "num_tokens", "layer"])
def _store(
    qkv, stride, cosines, sines, query_gain, key_gain, eps, uses_rope, value_norm, beta, period,
    key_means, key_scales, value_means, value_scales, query_means, turns,
    positions, slots, owners, sequences, tables,
    pool, out_of_range, rotated, weights, factors, terms, plain,
    num_tokens, layer, S: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    follow()
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    head = tl.program_id(1)  # a half of a query head, after those a head's keys, and after those its values
    num_halves: tl.constexpr = S.num_heads * S.halves
    is_query, is_value = head < num_halves, head >= num_halves + S.num_kv_heads
    is_of_values = is_value | (is_query & (head % S.halves == 1))
    is_turned = (uses_rope != 0) & (is_of_values == 0)
    kv_head = tl.where(is_query, head // (S.gqa_size * S.halves), (head - num_halves) % S.num_kv_heads)
    owner = tl.load(owners + tokens, mask=tokens < num_tokens, other=-1)
    is_live = owner >= 0

    lanes = tl.arange(0, S.lanes)[None, :]
    half: tl.constexpr = S.head_dim // 2
    is_real = lanes < S.head_dim
    mask = (tokens < num_tokens)[:, None] & is_real  # so that no load waits for the owners
    partners = (lanes + half) % S.head_dim
    signs = tl.where(lanes < half, -1.0, 1.0)
    row = qkv + tokens.to(tl.int64)[:, None] * stride + head * S.head_dim
    x = tl.load(row + lanes, mask=mask, other=0.0).to(tl.float32)
    partner = tl.load(row + partners, mask=mask & is_turned, other=0.0).to(tl.float32)
    angle = tokens[:, None] * half + lanes % half
    cosine = tl.load(cosines + angle, mask=mask & is_turned, other=1.0)
    sine = signs * tl.load(sines + angle, mask=mask & is_turned, other=0.0)
    position = tl.load(positions + tokens, mask=tokens < num_tokens, other=0)[:, None]
    page, offset = _find_slots(tokens, owner, slots, sequences, tables, layer, kv_head, S)
    if is_value:
        if value_norm != 0:
            x *= tl.rsqrt(tl.sum(x * x, axis=1) / S.head_dim + eps)[:, None]
    elif query_gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, axis=1) / S.head_dim + eps)[:, None]
        x *= scale * _gain(query_gain, key_gain, is_query, lanes % S.head_dim)
        partner *= scale * _gain(query_gain, key_gain, is_query, partners)
    growth = tl.where(is_query, 1 + beta * tl.log((1 + position // period).to(tl.float32)), 1.0)
    x, partner = x * growth, partner * growth
    turned, fits = _saturate(x * cosine + partner * sine, True)
    mask &= is_live[:, None]

    own_halves: tl.constexpr = S.gqa_size * S.halves
    query = (kv_head * num_tokens + tokens).to(tl.int64)[:, None] * own_halves + head % own_halves
    if key_means is None:
        halves = pool.to(tl.pointer_type(tl.float16)) + page * (S.unit // 2)
        if is_query:
            tl.store(rotated + query * S.head_dim + lanes, turned.to(tl.float16), mask=mask)
        elif is_value:
            tl.store(halves + S.values_at // 2 + offset * S.head_dim + lanes, turned.to(tl.float16), mask=mask)
        else:
            tl.store(halves + lanes * PAGE_ROWS + offset, turned.to(tl.float16), mask=mask)
    else:
        own, live = (layer * S.num_kv_heads + kv_head) * S.head_dim, is_live[:, None]  # in the statistics
        own_means = tl.where(is_of_values, value_means, key_means) + own
        means = tl.load(own_means + lanes, mask=is_real, other=0.0)
        partner_means = tl.load(own_means + partners, mask=is_real, other=0.0)
        scales = tl.load(tl.where(is_of_values, value_scales, key_scales) + own + lanes, mask=is_real, other=1.0)
        if is_query:
            tl.store(plain + query * S.head_dim + lanes, turned.to(tl.float16), mask=mask)
            tl.store(terms + query, tl.sum(turned * means, axis=1)[:, None], mask=live)
            if is_turned:
                turned_partner = partner * cosine - x * sine
                along = turned * means + turned_partner * partner_means
                products = tl.where(lanes < half, along, turned * partner_means - turned_partner * means)
            else:
                products = tl.zeros_like(turned)
            factor = tl.maximum(tl.max(tl.abs(products), axis=1), 1e-20)[:, None] / 1024
            whole, is_first = query // S.halves, is_of_values == 0
            tl.store(weights + whole * S.head_dim + lanes, (products / factor).to(tl.float16), mask=mask & is_first)
            tl.store(factors + whole, factor, mask=live & is_first)
            turned, fits = _saturate(hadamard(turned / scales, S), fits)
            tl.store(rotated + query * S.stored_dim + lanes, turned.to(tl.float16), mask=live & (lanes < S.stored_dim))
        else:
            start, has_fine = pool + page * S.unit, offset < FINE_ROWS
            header = pool.to(tl.pointer_type(tl.int32)) + page * (S.unit // 4) + offset
            if is_value:
                word, codes = encode(hadamard((turned - means) * scales, S), has_fine, None, S, S.value_bits)
                fits &= step_sizes(word) <= HALF_MAX / (1 << S.value_bits)
                tl.store(header + PAGE_ROWS, word, mask=live)
                places = S.values_at + (offset // 4 * (S.stored_dim * S.value_bits // 8) + lanes) * 4 + offset % 4
                _write(start, places, codes, offset, live, S, S.value_bits, S.fine_values_at)
            else:
                anchor = position // ANCHOR_TOKENS % ANCHORS
                turn = turns + anchor * S.head_dim + lanes % half
                key = (turned - means * tl.load(turn) - signs * partner_means * tl.load(turn + half)) * scales
                if S.key_bits == 4:
                    reader = tl.load(query_means + own + lanes, mask=is_real, other=0.0) * cosine
                    reader += tl.load(query_means + own + partners, mask=is_real, other=0.0) * sine
                    word, codes = encode(hadamard(key, S), has_fine, hadamard(reader / scales, S), S, 4)
                else:
                    word, codes = encode(hadamard(key, S), has_fine, None, S, 8)
                fits &= step_sizes(word) <= HALF_MAX / (1 << S.key_bits)
                tl.store(header, word | (anchor << ANCHOR_SHIFT), mask=live)
                places = S.keys_at + lanes // 4 * (4 * PAGE_ROWS) + offset * 4 + lanes % 4
                _write(start, places, codes, offset, live, S, S.key_bits, S.fine_keys_at)

    # Queries count too: these kernels, unlike a CPU's, hold them in float16.
    tl.store(out_of_range + owner, 1, mask=is_live & (tl.min(fits.to(tl.int32), axis=1) == 0))


@triton.jit
def _gain(query_gain, key_gain, is_query, channels):
    return tl.where(is_query, tl.load(query_gain + channels), tl.load(key_gain + channels)).to(tl.float32)


@triton.jit
def _saturate(x, fits):
    """`x` within float16's range, and `fits` without the numbers that were not."""
    return tl.clamp(x, -HALF_MAX, HALF_MAX, propagate_nan=tl.PropagateNan.ALL), fits & (tl.abs(x) <= HALF_MAX)


@triton.jit
def _find_slots(tokens, owner, slots, sequences, tables, layer, kv_head, S: tl.constexpr):
    """Each token's page, and its row there, as columns."""
    sequence = sequences + tl.maximum(owner, 0) * SEQUENCE_FIELDS
    num_rows, entries, factor, term = find_head(sequence, tables, layer, kv_head, S)
    is_listed = (owner >= 0) & (tl.load(sequence + 4) > 0)
    row = num_rows - tl.load(sequence + 1) + tokens - tl.load(sequence)
    slot = tl.load(slots + tokens, mask=owner >= 0, other=0)
    entry = tl.where(is_listed, tl.load(entries + row // PAGE_ROWS, mask=is_listed, other=0), slot // PAGE_ROWS)
    return (entry.to(tl.int64) * factor + term)[:, None], (tl.where(is_listed, row, slot) % PAGE_ROWS)[:, None]


@triton.jit
def _write(start, places, codes, offset, live, S: tl.constexpr, BITS: tl.constexpr, FINE_AT: tl.constexpr):
    lanes = tl.arange(0, S.lanes)[None, :]
    row_bytes: tl.constexpr = S.stored_dim * BITS // 8
    mask = live & (lanes < row_bytes)
    if BITS == 4:
        high = tl.gather(codes, tl.broadcast_to((lanes + row_bytes) % S.lanes, codes.shape), axis=1)
        fine = (codes & 15) | ((high & 15) << 4)
        tl.store(start + FINE_AT + offset * row_bytes + lanes, fine.to(tl.uint8), mask=mask & (offset < FINE_ROWS))
        codes = (codes >> 4) | (high & 0xF0)
    tl.store(start + places, codes.to(tl.uint8), mask=mask)
