"""Rows to codes, as row_codes.py does it. Rows are [rows, lanes], and what a row has one of is a column."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from kvtide.contract import row_codes

STEP_BITS = tl.constexpr(row_codes.STEP_BITS)
MAX_STEP = tl.constexpr((1 << row_codes.STEP_BITS) - 1)
STEP_BIAS = tl.constexpr(112 << 23)
NUM_TRIALS = tl.constexpr(len(row_codes.GRID_TRIALS))
TRIAL_FACTORS = tl.constexpr(tuple(factor for factor, _ in row_codes.GRID_TRIALS))
TRIAL_SHIFTS = tl.constexpr(tuple(shift for _, shift in row_codes.GRID_TRIALS))
NUM_ROUNDS = tl.constexpr(1 + len(row_codes.SHAPING_ROUNDS))
ROUND_SHARES = tl.constexpr((0.0, *row_codes.SHAPING_ROUNDS))
READER_WEIGHT = tl.constexpr(row_codes.READER_WEIGHT)


@triton.jit
def hadamard(x, S: tl.constexpr):
    """`pages.rotation`, by butterflies."""
    size: tl.constexpr = S.stored_dim & -S.stored_dim
    lanes = tl.broadcast_to(tl.arange(0, S.lanes)[None, :], x.shape)
    for stage in tl.static_range(size.bit_length() - 1):
        x = tl.gather(x, lanes ^ (1 << stage), axis=1) + tl.where((lanes & (1 << stage)) == 0, x, -x)
    return x * size**-0.5


@triton.jit
def step_sizes(headers):
    return (((headers & MAX_STEP) << 16) + STEP_BIAS).to(tl.float32, bitcast=True)


@triton.jit
def encode(x, has_fine, readers, S: tl.constexpr, BITS: tl.constexpr):
    """Each row's header, and 8 bits a channel: a 4-bit code is the upper half of them, and its fine code the lower."""
    x = tl.where(x == x, x, 0.0)
    low, high = tl.minimum(tl.min(x, axis=1)[:, None], 0.0), tl.maximum(tl.max(x, axis=1)[:, None], 0.0)
    steps = _step_codes((high - low) / (254 if BITS == 8 else 15), 0xFFFF)
    sizes = step_sizes(steps)
    inverses = (256 >> BITS) / sizes
    zeros = _nearest(-low * inverses, 255.0)
    codes = _nearest(x * inverses + zeros + (8 if BITS == 4 else 0), 255.0)
    if BITS == 4:
        fitted, factors, fitted_zeros = _fit(x / sizes, zeros / 16, readers, S)
        steps = tl.where(has_fine, steps, _step_codes(sizes * factors, 0x8000))
        zeros, codes = tl.where(has_fine, zeros, fitted_zeros), tl.where(has_fine, codes, fitted * 16)
    return steps | (zeros.to(tl.int32) << STEP_BITS), codes.to(tl.int32)


@triton.jit
def _fit(x, zeros, readers, S: tl.constexpr):
    least, factors, targets = tl.full(zeros.shape, float("inf"), tl.float32), tl.full(zeros.shape, 1, tl.float32), x
    for index in range(NUM_TRIALS):
        factor = _pick(TRIAL_FACTORS, index, NUM_TRIALS)
        trial = (x + (zeros - 7.5 - _pick(TRIAL_SHIFTS, index, NUM_TRIALS))) / factor + 7.5
        misses = _nearest(trial, 15.0) - trial
        error = _sum(misses * misses, S) * factor * factor
        targets = tl.where(error < least, trial, targets)
        factors = tl.where(error < least, factor, factors)
        least = tl.minimum(error, least)
    codes = _nearest(targets, 15.0)

    if readers is not None:
        unit = readers * tl.rsqrt(_sum(readers * readers, S) + 1e-30)
        least = tl.full(zeros.shape, float("inf"), tl.float32)
        push, along = tl.zeros_like(zeros), tl.zeros_like(zeros)
        for index in range(NUM_ROUNDS):
            push -= along * _pick(ROUND_SHARES, index, NUM_ROUNDS)
            trial = _nearest(targets + push * unit, 15.0)
            misses = trial - targets
            along = _sum(misses * unit, S)
            error = _sum(misses * misses, S) + along * along * READER_WEIGHT
            codes, least = tl.where(error < least, trial, codes), tl.minimum(error, least)

    zeros = _nearest(_sum(codes - x / factors, S) / S.stored_dim * 16, 255.0)
    factors = (_sum(x * x, S) + 1e-6) / tl.maximum(_sum(x * (codes - zeros / 16), S), 1e-6)
    return codes, tl.clamp(factors, 0.8, 1.2), zeros


@triton.jit
def _pick(CHOICES: tl.constexpr, index, COUNT: tl.constexpr):
    """Lets the loops above stay loops: unrolled, they take several times as long to compile."""
    picked = tl.zeros([], tl.float32)
    for at in tl.static_range(COUNT):
        picked = tl.where(index == at, CHOICES[at], picked)
    return picked


@triton.jit
def _sum(x, S: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, S.lanes)[None, :] < S.stored_dim, x, 0.0), axis=1)[:, None]


@triton.jit
def _nearest(x, TOP: tl.constexpr):
    return tl.clamp(tl.floor(x + 0.5), 0.0, TOP)


@triton.jit
def _step_codes(sizes, ROUNDING: tl.constexpr):
    return tl.minimum(tl.maximum((sizes.to(tl.int32, bitcast=True) - STEP_BIAS + ROUNDING) >> 16, 0), MAX_STEP)
