"""Convolutions and scans over the state's strips, in place in the pool. See state.py, and `States` for which.

A program takes some channels of one sequence through all its tokens. So it alone touches those channels of the
sequence's states, and a target may be the source. Every token gets the same float32 arithmetic, wherever it falls.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from kvtide.backends.torch.batch import Batch
from kvtide.backends.torch.kernels.chaining import follow, is_hopper
from kvtide.backends.torch.kernels.paging import SEQUENCE_FIELDS
from kvtide.backends.torch.operands import ScanVectors, Strips, power_of_two
from kvtide.contract.state import STRIP_CHANNELS
from kvtide.models.operands import Scan, Squash

STRIP = tl.constexpr(STRIP_CHANNELS)
CHANNELS = tl.constexpr(4 * STRIP_CHANNELS)  # that a program convolves
_TOKENS = 8  # convolved at a time
_WARP_ROWS = 128  # of a strip. Within one warp the sums over them need no barrier


def convolve(
    x: Tensor, weights: Tensor, bias: Tensor | None, squash: Squash, batch: Batch[Tensor], strips: Strips
) -> Tensor:
    (taps, width), output = weights.shape, x.new_empty(x.shape)
    constants = width, taps, max(_TOKENS, power_of_two(taps)), squash == "silu"
    grid = triton.cdiv(width, CHANNELS.value), len(batch.sources)
    _convolve[grid](x, x.stride(0), weights, bias, output, *_states(batch, strips), *constants, launch_pdl=is_hopper())
    return output


def scan(qkv: Tensor, rates: Tensor, spec: Scan, vectors: ScanVectors, batch: Batch[Tensor], strips: Strips) -> Tensor:
    output, lanes = qkv.new_empty((len(qkv), spec.num_heads * spec.value_dim)), power_of_two(spec.key_dim)
    inputs = qkv, qkv.stride(0), rates, rates.stride(0), *vectors, *map(float, spec.step_limits)
    constants = spec.num_key_heads, spec.key_dim, lanes, spec.num_heads, spec.value_dim, spec.is_delta
    grid = len(strips.places), len(batch.sources)
    _scan[grid](
        *inputs,
        output,
        *_states(batch, strips),
        *constants,
        num_warps=triton.cdiv(lanes, _WARP_ROWS),
        launch_pdl=is_hopper(),
    )
    return output


def _states(batch: Batch[Tensor], strips: Strips) -> tuple[Tensor | int, ...]:
    return batch.groups[0].sequences, batch.sources, batch.targets, batch.tables, *strips


@triton.jit
def _strip_starts(entries, block, offset, tables, pool, BLOCK_BYTES: tl.constexpr, mask):
    """Of strips with these places, in the states at these entries."""
    found = tl.load(tables + entries + block, mask=mask, other=0).to(tl.int64)
    # In whole rows, so that the compiler knows how they are aligned.
    return pool.to(tl.pointer_type(tl.float32)) + found * (BLOCK_BYTES // 4) + offset // STRIP * STRIP


@triton.jit
def _convolve(
    x, stride, weights, bias, output, sequences, sources, targets, tables, pool, BLOCK_BYTES: tl.constexpr, places,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, IS_SILU: tl.constexpr,
):  # fmt: skip
    sequence = sequences + tl.program_id(1) * SEQUENCE_FIELDS
    follow()
    first, count, source = tl.load(sequence), tl.load(sequence + 1), tl.load(sources + tl.program_id(1))
    if count == 0:
        return
    channels = (tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    is_real, is_kept = channels < WIDTH, channels // STRIP * STRIP < WIDTH
    block = tl.load(places + channels // STRIP * 2, mask=is_kept, other=0)
    offset = tl.load(places + channels // STRIP * 2 + 1, mask=is_kept, other=0)
    has_past = is_real & (source >= 0)
    past = _strip_starts(source, block, offset, tables, pool, BLOCK_BYTES, has_past) + channels % STRIP
    for start in range(0, count, TOKENS):
        own = (start + tl.arange(0, TOKENS))[:, None]
        tokens, is_live = (first + own).to(tl.int64), own < count
        target = tl.load(targets + tokens, mask=is_live, other=-1)
        is_written = is_kept & (target >= 0)
        future = _strip_starts(target, block, offset, tables, pool, BLOCK_BYTES, is_written) + channels % STRIP
        sums = tl.zeros([TOKENS, CHANNELS], tl.float32)
        for tap in tl.static_range(TAPS):
            is_new = own + tap >= TAPS - 1
            new = tl.load(x + (tokens + tap - TAPS + 1) * stride + channels, mask=is_live & is_new & is_real, other=0.0)
            old = tl.load(past + (own + tap) * STRIP, mask=is_live & has_past & (own + tap < TAPS - 1), other=0.0)
            inputs = tl.where(is_new, new.to(tl.float32), old)
            sums = tl.fma(tl.load(weights + tap * WIDTH + channels, mask=is_real, other=0.0), inputs, sums)
            if tap > 0:
                tl.debug_barrier()  # only earlier taps read this row of the source, but in other threads too
                tl.store(future + (tap - 1) * STRIP, inputs, mask=is_written)
        if bias is not None:
            sums += tl.load(bias + channels, mask=is_real, other=0.0)
        if IS_SILU:
            sums *= tl.sigmoid(sums)
        tl.store(output + tokens * WIDTH + channels, sums.to(output.dtype.element_ty), mask=is_live & is_real)


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))  # added to 1, it would lose its digits
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def _scan(
    qkv, stride, rates, rate_stride, decays, step_biases, skips, least_step, most_step, output,
    sequences, sources, targets, tables, pool, BLOCK_BYTES: tl.constexpr, places,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, LANES: tl.constexpr, HEADS: tl.constexpr, VALUE_DIM: tl.constexpr,
    IS_DELTA: tl.constexpr,
):  # fmt: skip
    """One strip stays in registers."""
    strip, sequence = tl.program_id(0), sequences + tl.program_id(1) * SEQUENCE_FIELDS
    follow()
    first, count, source = tl.load(sequence), tl.load(sequence + 1), tl.load(sources + tl.program_id(1))
    if count == 0:
        return
    head_strips: tl.constexpr = (VALUE_DIM + STRIP - 1) // STRIP
    head, rows = strip // head_strips, tl.arange(0, LANES)
    channels = strip % head_strips * STRIP + tl.arange(0, STRIP)
    is_row, is_real = rows < KEY_DIM, channels < VALUE_DIM
    block, offset = tl.load(places + strip * 2), tl.load(places + strip * 2 + 1)
    cells = rows[:, None] * STRIP + tl.arange(0, STRIP)[None, :]
    past = _strip_starts(source, block, offset, tables, pool, BLOCK_BYTES, source >= 0)
    state = tl.load(past + cells, mask=is_row[:, None] & is_real[None, :] & (source >= 0), other=0.0)
    decay, step_bias = tl.load(decays + head), tl.load(step_biases + head)
    query_at, value_at = head // (HEADS // KEY_HEADS) * KEY_DIM + rows, head * VALUE_DIM + channels
    for own in range(count):
        token = (first + own).to(tl.int64)
        row, rate = qkv + token * stride, rates + token * rate_stride + head
        query = tl.load(row + query_at, mask=is_row, other=0.0).to(tl.float32)
        key = tl.load(row + KEY_HEADS * KEY_DIM + query_at, mask=is_row, other=0.0).to(tl.float32)
        value = tl.load(row + 2 * KEY_HEADS * KEY_DIM + value_at, mask=is_real, other=0.0).to(tl.float32)
        step = tl.minimum(tl.maximum(_softplus(tl.load(rate).to(tl.float32) + step_bias), least_step), most_step)
        state *= tl.exp(step * decay)
        if IS_DELTA:
            query *= tl.rsqrt(tl.sum(query * query) + 1e-6) * KEY_DIM**-0.5
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            news = tl.sigmoid(tl.load(rate + HEADS).to(tl.float32)) * (value - tl.sum(key[:, None] * state, axis=0))
        else:
            news = step * value
        state += key[:, None] * news[None, :]
        result = tl.sum(query[:, None] * state, axis=0)
        if skips is not None:
            result += tl.load(skips + head) * value
        tl.store(output + token * (HEADS * VALUE_DIM) + value_at, result.to(output.dtype.element_ty), mask=is_real)
        target = tl.load(targets + token)
        if target >= 0:
            future = _strip_starts(target, block, offset, tables, pool, BLOCK_BYTES, target >= 0)
            tl.store(future + cells, state, mask=is_row[:, None])
