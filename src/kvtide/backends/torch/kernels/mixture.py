"""A mixture of experts. Every launch's size follows from the shapes alone, so a graph can replay it.

A pair is a token and one of its choices, numbered token * top_k + rank. Pairs are grouped by expert, multiplied in
tiles, and put back under their own numbers. All tiles have one shape, and nothing is added atomically, so a token's
result does not depend on its batch.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from kvtide.backends.torch.activations import activate
from kvtide.backends.torch.kernels.products import multiply_experts
from kvtide.backends.torch.operands import ExpertWeights, Routing, power_of_two
from kvtide.backends.torch.weights.packed import Matrix, Packed
from kvtide.models.layers import ExpertsSpec

LOWEST = tl.constexpr(-3e38)
ROUTED_TOKENS = tl.constexpr(8)  # in a program
RUN = tl.constexpr(1024)  # pairs that are searched at a time, and channels that are summed in a program
TILE = tl.constexpr(64)  # pairs, and output channels: the least that Hopper's wide products take
_DEPTH_BYTES = 128  # of each row, at a time. Three stages of three tiles then fit the smaller cards' shared memory


def route(
    logits: Tensor, owners: Tensor, spec: ExpertsSpec, choice_bias: Tensor | None = None, gains: Tensor | None = None
) -> Routing:
    num_tokens, top_k = len(logits), spec.top_k
    routing = Routing(owners.new_empty((num_tokens, top_k)), logits.new_empty((num_tokens, top_k)))
    sizes = spec.count, power_of_two(spec.count), top_k, power_of_two(top_k), *(spec.expert_groups or (0, 0))
    _route[(triton.cdiv(num_tokens, ROUTED_TOKENS.value),)](
        logits, owners, choice_bias, gains, *routing, num_tokens, *sizes, spec.sigmoid_scores, spec.renormalize
    )
    return routing


def experts(x: Tensor, routing: Routing, spec: ExpertsSpec, weights: ExpertWeights, residual: Tensor) -> Tensor:
    (num_experts, hidden, width), (num_tokens, top_k) = weights.downs.shape, routing.choices.shape
    groups, sizes = routing.choices.new_empty((num_experts, num_tokens)), routing.choices.new_empty(num_experts)
    _group[(num_experts,)](routing.choices, groups, sizes, num_tokens, top_k)

    def multiply(rows: Tensor, matrices: Matrix, biases: Tensor | None, outputs: int, activation: str) -> Tensor:
        if isinstance(matrices, Packed):  # the gate's rows and up's may differ in scheme, so no tile holds both
            output = multiply_experts(rows, matrices, biases, groups, sizes, top_k)
            return output if activation == "none" else activate(output, spec)
        output, clamp = x.new_empty((num_tokens * top_k, outputs)), map(float, spec.clamp or (0, 0))
        # The first axis varies fastest. So programs that share weights run together, and the cache serves all but one.
        grid = triton.cdiv(num_tokens, TILE.value), triton.cdiv(outputs, TILE.value), num_experts
        constants = rows.shape[1], outputs, _DEPTH_BYTES // x.itemsize, top_k, activation
        _multiply[grid](rows, matrices, biases, output, groups, sizes, num_tokens, *clamp, *constants, num_stages=3)
        return output

    inner = multiply(x.contiguous(), weights.gate_ups, weights.gate_up_biases, width, spec.activation)
    outer = multiply(inner, weights.downs, weights.down_biases, hidden, "none")
    grid = num_tokens, triton.cdiv(hidden, RUN.value), 1
    _combine[grid](outer, *routing, residual, float(weights.scale), hidden, top_k)
    return residual


@triton.jit(do_not_specialize=["num_tokens"])
def _route(
    logits, owners, choice_bias, gains, choices, weights, num_tokens,
    EXPERTS: tl.constexpr, LANES: tl.constexpr, TOP_K: tl.constexpr, RANKS: tl.constexpr,
    RUNS: tl.constexpr, KEPT_RUNS: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
):  # fmt: skip
    tokens = (tl.program_id(0) * ROUTED_TOKENS + tl.arange(0, ROUTED_TOKENS))[:, None]
    lanes, ranks = tl.arange(0, LANES)[None, :], tl.arange(0, RANKS)[None, :]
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
    for start in range(0, num_tokens * TOP_K, RUN):
        pairs = start + tl.arange(0, RUN)
        is_own = tl.load(choices + pairs, mask=pairs < num_tokens * TOP_K, other=-1) == expert
        tl.store(groups + expert * num_tokens + size + tl.cumsum(is_own.to(tl.int32)) - 1, pairs, mask=is_own)
        size += tl.sum(is_own.to(tl.int32))
    tl.store(sizes + expert, size)


@triton.jit(do_not_specialize=["num_tokens"])
def _multiply(
    rows, matrices, biases, output, groups, sizes, num_tokens, alpha, limit,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, TOP_K: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """A tile of an expert's pairs by one of its channels. With an activation it reads a row a token; else, a pair."""
    IS_GATED: tl.constexpr = ACTIVATION != "none" and ACTIVATION != "relu2"
    first, expert = tl.program_id(0) * TILE, tl.program_id(2)
    size = tl.load(sizes + expert)
    if first >= size:
        return
    members, channels = first + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    is_live, is_real = (members < size)[:, None], (channels < OUTPUTS)[None, :]
    pairs = tl.load(groups + expert * num_tokens + members, mask=members < size, other=0).to(tl.int64)[:, None]
    rows += (pairs if ACTIVATION == "none" else pairs // TOP_K) * INPUTS
    own = expert.to(tl.int64) * (2 * OUTPUTS if IS_GATED else OUTPUTS) + channels[None, :]
    matrices += own * INPUTS
    sums, ups = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        depths = start + tl.arange(0, DEPTH)
        x = tl.load(rows + depths[None, :], mask=is_live & (depths < INPUTS)[None, :], other=0.0)
        places, mask = matrices + depths[:, None], is_real & (depths < INPUTS)[:, None]
        sums = tl.dot(x, tl.load(places, mask=mask, other=0.0), sums, input_precision="ieee")
        if IS_GATED:
            ups = tl.dot(x, tl.load(places + OUTPUTS * INPUTS, mask=mask, other=0.0), ups, input_precision="ieee")
    if biases is not None:
        sums += tl.load(biases + own, mask=is_real, other=0.0).to(tl.float32)
        if IS_GATED:
            ups += tl.load(biases + own + OUTPUTS, mask=is_real, other=0.0).to(tl.float32)
    if ACTIVATION == "swiglu":
        sums *= tl.sigmoid(sums) * ups
    elif ACTIVATION == "geglu":  # 1 + tanh(z) is 2 * sigmoid(2 * z)
        sums *= tl.sigmoid(1.5957691216057308 * (sums + 0.044715 * sums * sums * sums)) * ups
    elif ACTIVATION == "clamped_swiglu":
        sums = tl.minimum(sums, limit)
        sums *= tl.sigmoid(alpha * sums) * (tl.clamp(ups, -limit, limit) + 1)
    elif ACTIVATION == "relu2":
        sums *= tl.maximum(sums, 0.0)
    tl.store(output + pairs * OUTPUTS + channels[None, :], sums.to(output.dtype.element_ty), mask=is_live & is_real)


@triton.jit
def _combine(outer, choices, weights, residual, scale, HIDDEN: tl.constexpr, TOP_K: tl.constexpr):
    """Add a token's experts, best first."""
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUN + tl.arange(0, RUN)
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
