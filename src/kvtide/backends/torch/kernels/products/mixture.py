"""A mixture of experts. Every launch's size follows from the shapes alone, so a graph can replay it.

A pair is a token and one of its choices, numbered token * top_k + rank. Pairs are grouped by expert, multiplied in
tiles, and put back under their own numbers. One program sums all columns in order, and nothing is added atomically,
so a token's result does not depend on its batch.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtide.backends.torch.kernels.chaining import follow, is_hopper, release, wait
from kvtide.backends.torch.kernels.products.dense import sum_dense
from kvtide.backends.torch.kernels.products.epilogue import (
    add_parts,
    epilogue_arguments,
    finish,
    launch_options,
    matrix_rows,
)
from kvtide.backends.torch.kernels.products.packed import sum_packed, tile_for
from kvtide.backends.torch.kernels.products.unpacking import form_of
from kvtide.backends.torch.operands import Epilogue, ExpertWeights, Routing, power_of_two
from kvtide.backends.torch.tiles import Tile
from kvtide.backends.torch.weights.packed import Matrix, Packed
from kvtide.models.layers import ExpertsSpec

LOWEST = tl.constexpr(-3e38)
ROUTED_TOKENS = tl.constexpr(8)  # in a program: one for each warp
RUN = tl.constexpr(1024)  # pairs that are searched at a time, and channels that are summed in a program


class _Groups(NamedTuple):
    pairs: Tensor  # [experts, tokens]: each expert's come first in its row
    sizes: Tensor  # [experts]


def route(
    logits: Tensor, owners: Tensor, spec: ExpertsSpec, choice_bias: Tensor | None = None, gains: Tensor | None = None
) -> Routing:
    num_tokens, top_k = len(logits), spec.top_k
    routing = Routing(owners.new_empty((num_tokens, top_k)), logits.new_empty((num_tokens, top_k)))
    sizes = spec.count, power_of_two(spec.count), top_k, power_of_two(top_k), *(spec.expert_groups or (0, 0))
    _route[(-(-num_tokens // ROUTED_TOKENS.value),)](
        logits, owners, choice_bias, gains, *routing, num_tokens, *sizes, spec.sigmoid_scores, spec.renormalize,
        num_warps=ROUTED_TOKENS.value, launch_pdl=is_hopper(),
    )  # fmt: skip
    return routing


def experts(
    x: Tensor, routing: Routing, spec: ExpertsSpec, weights: ExpertWeights, residual: Tensor, tile: Tile
) -> Tensor:
    (num_experts, hidden, width), (num_tokens, top_k) = weights.downs.shape, routing.choices.shape
    groups = _Groups(routing.choices.new_empty((num_experts, num_tokens)), routing.choices.new_empty(num_experts))
    _group[(num_experts,)](routing.choices, *groups, num_tokens, top_k, launch_pdl=is_hopper())
    inner, outer = x.new_empty((num_tokens * top_k, width)), x.new_empty((num_tokens * top_k, hidden))
    _multiply(x, weights.gate_ups, inner, Epilogue(weights.gate_up_biases, activation=spec), groups, tile)
    _multiply(inner, weights.downs, outer, Epilogue(weights.down_biases), groups, tile)
    _combine[num_tokens, -(-hidden // RUN.value)](
        outer, *routing, residual, float(weights.scale), hidden, top_k, launch_pdl=is_hopper()
    )
    return residual


def _multiply(x: Tensor, matrices: Matrix, output: Tensor, epilogue: Epilogue, groups: _Groups, tile: Tile) -> None:
    """`output` has a row for each pair. `x` has one for each token, or for each pair."""
    num_pairs, (count, num_rows, num_columns) = len(output), matrices.shape

    def launch(weights: tuple[object, ...], count: int, own: Tensor, ending: Epilogue, tile: Tile) -> None:
        # Only the last tile of each expert can have room to spare.
        most_tiles = min(num_pairs, count + num_pairs // tile.tokens)
        _multiply_experts[(most_tiles * -(-own.shape[1] * ending.halves // tile.rows),)](
            x, *weights, own, *groups, count, groups.pairs.shape[1], num_pairs // len(x), x.stride(0), own.stride(0),
            num_rows, own.shape[1], num_columns, *epilogue_arguments(ending), power_of_two(count), *tile[:3],
            **launch_options(tile),
        )  # fmt: skip

    if not isinstance(matrices, Packed):
        launch((matrices, None, None, None), count, output, epilogue, tile)
    elif epilogue.halves == 2 and any(run.num_rows < num_rows for run in matrices.runs):
        sums = x.new_empty((1, num_pairs, num_rows), dtype=torch.float32)  # no tile could hold a gate's row and up's
        _multiply(x, matrices, sums[0], Epilogue(epilogue.bias), groups, tile)
        add_parts(sums, output, epilogue._replace(bias=None))
    else:
        for run in matrices.runs:
            own = output if run.num_rows == num_rows else output[:, run.rows]
            ending = epilogue if epilogue.bias is None else epilogue._replace(bias=epilogue.bias[:, run.rows])
            weights = run.arrays, run.experts, run.orders, form_of(run.scheme)
            launch(weights, len(run.experts), own, ending, tile_for(run, tile))


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["owners"])
def _route(
    logits, owners, choice_bias, gains, choices, weights, num_tokens,
    EXPERTS: tl.constexpr, LANES: tl.constexpr, TOP_K: tl.constexpr, RANKS: tl.constexpr,
    RUNS: tl.constexpr, KEPT_RUNS: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
):  # fmt: skip
    tokens = (tl.program_id(0) * ROUTED_TOKENS + tl.arange(0, ROUTED_TOKENS))[:, None]
    lanes, ranks = tl.arange(0, LANES)[None, :], tl.arange(0, RANKS)[None, :]
    follow()
    is_live, is_real = tl.load(owners + tokens, mask=tokens < num_tokens, other=-1) >= 0, lanes < EXPERTS
    left = _rankable(tl.load(logits + tokens * EXPERTS + lanes, mask=is_live & is_real, other=0.0), is_real)
    shares = tl.sigmoid(left) if SIGMOID else tl.exp(left - tl.max(left, axis=1)[:, None])
    total = 1.0 if SIGMOID else tl.sum(shares, axis=1)[:, None]
    if choice_bias is not None:
        left = _rankable(shares / total + tl.load(choice_bias + lanes, mask=is_real, other=0.0), is_real)
    elif RUNS > 0:
        left = _rankable(shares / total, is_real)
    if RUNS > 0:
        left = _keep_best_runs(left, lanes, EXPERTS // RUNS, RUNS, KEPT_RUNS)
    chosen, kept = tl.zeros([ROUTED_TOKENS, RANKS], tl.int32), tl.zeros([ROUTED_TOKENS, RANKS], tl.float32)
    for rank in range(TOP_K):
        best = tl.argmax(left, axis=1, tie_break_left=True)[:, None]
        chosen = tl.where(ranks == rank, best, chosen)
        kept = tl.where(ranks == rank, tl.sum(tl.where(lanes == best, shares, 0.0), axis=1)[:, None], kept)
        left = tl.where(lanes == best, -float("inf"), left)
    kept /= tl.sum(kept, axis=1)[:, None] + 1e-20 if RENORMALIZE else total
    if gains is not None:
        kept *= tl.load(gains + chosen)
    mask = (tokens < num_tokens) & (ranks < TOP_K)
    tl.store(choices + tokens * TOP_K + ranks, tl.where(is_live, chosen, -1), mask=mask)
    tl.store(weights + tokens * TOP_K + ranks, kept, mask=mask)


@triton.jit
def _rankable(merits, is_real):
    """Even NaN must choose experts that exist, and each at most once: the groups have no room for more."""
    return tl.where(is_real, tl.where(merits > LOWEST, merits, LOWEST), -float("inf"))


@triton.jit
def _keep_best_runs(merits, lanes, SIZE: tl.constexpr, RUNS: tl.constexpr, KEPT: tl.constexpr):
    """Each lane gets the sum of its run's two best. Those outside the best runs then rank below all others."""
    sums = tl.full(merits.shape, -float("inf"), tl.float32)
    for run in range(RUNS):
        own = tl.where(lanes // SIZE == run, merits, -float("inf"))
        both = tl.max(own, axis=1)
        if SIZE > 1:
            both += tl.max(tl.where(lanes == tl.argmax(own, axis=1)[:, None], -float("inf"), own), axis=1)
        sums = tl.where(lanes // SIZE == run, tl.maximum(both, LOWEST)[:, None], sums)
    kept = tl.where(lanes < SIZE * RUNS, tl.minimum(merits, 1.1 * LOWEST), -float("inf"))
    for _ in range(KEPT):
        is_best = lanes // SIZE == tl.argmax(sums, axis=1, tie_break_left=True)[:, None] // SIZE
        kept, sums = tl.where(is_best, merits, kept), tl.where(is_best, -float("inf"), sums)
    return kept


@triton.jit(do_not_specialize=["num_tokens"])
def _group(choices, groups, sizes, num_tokens, TOP_K: tl.constexpr):
    """List one expert's pairs."""
    expert, size = tl.program_id(0), tl.zeros([], tl.int32)
    follow()
    for start in range(0, num_tokens * TOP_K, RUN):
        pairs = start + tl.arange(0, RUN)
        is_own = tl.load(choices + pairs, mask=pairs < num_tokens * TOP_K, other=-1) == expert
        tl.store(groups + expert * num_tokens + size + tl.cumsum(is_own.to(tl.int32)) - 1, pairs, mask=is_own)
        size += tl.sum(is_own.to(tl.int32))
    tl.store(sizes + expert, size)


@triton.jit(do_not_specialize=["count", "num_tokens", "pairs_a_row", "adds"])
def _multiply_experts(
    x, weights, experts, orders, F: tl.constexpr, output, groups, sizes, count, num_tokens, pairs_a_row, x_stride,
    stride, bias_stride, width, num_columns, bias, scale, adds, alpha, limit,
    ACTIVATION: tl.constexpr, HALVES: tl.constexpr, LANES: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Some results of one tile of pairs. Tiles are numbered through the `count` experts that `weights` hold."""
    row_tiles, lanes = tl.cdiv(width, ROWS // HALVES), tl.arange(0, LANES)
    first, tile = tl.program_id(0) % row_tiles * (ROWS // HALVES), tl.program_id(0) // row_tiles
    wait()
    numbers = lanes if experts is None else tl.load(experts + lanes, mask=lanes < count, other=0)
    tiles = tl.cdiv(tl.load(sizes + numbers, mask=lanes < count, other=0), TOKENS)
    is_before = tl.cumsum(tiles) <= tile
    index = tl.sum(is_before.to(tl.int32))
    if index >= count:
        return
    expert = index if experts is None else tl.load(experts + index)
    members = (tile - tl.sum(tl.where(is_before, tiles, 0))) * TOKENS + tl.arange(0, TOKENS)
    is_live = members < tl.load(sizes + expert)
    pairs = tl.load(groups + expert * num_tokens + members, mask=is_live, other=0)
    x += (pairs // pairs_a_row).to(tl.int64) * x_stride
    if F is None:
        sums = sum_dense(x[:, None], is_live[:, None], weights, index, first, width, num_columns, HALVES, ROWS, DEPTH)
    else:
        if orders is not None:
            orders += index * num_columns
        at = index, matrix_rows(first, width, ROWS, HALVES)[0], HALVES * width, num_columns
        sums = tl.trans(sum_packed(x, is_live, orders, weights, at, 0, num_columns, F))
    release()
    if bias is not None:
        bias += expert * bias_stride
    places = output + pairs.to(tl.int64)[:, None] * stride
    finish(sums, places, is_live[:, None], first, width, bias, (1.0, False, alpha, limit), ACTIVATION, HALVES)


@triton.jit
def _combine(outer, choices, weights, residual, scale, HIDDEN: tl.constexpr, TOP_K: tl.constexpr):
    """Add a token's experts, best first."""
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUN + tl.arange(0, RUN)
    follow()
    if tl.load(choices + token * TOP_K) < 0:
        return
    total, mask = tl.zeros([RUN], tl.float32), channels < HIDDEN
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        row = tl.load(outer + pair * HIDDEN + channels, mask=mask, other=0.0)
        total += tl.load(weights + pair) * row.to(tl.float32)
    places = residual + token * HIDDEN + channels
    total = tl.load(places, mask=mask, other=0.0).to(tl.float32) + scale * total
    tl.store(places, total.to(residual.dtype.element_ty), mask=mask)
