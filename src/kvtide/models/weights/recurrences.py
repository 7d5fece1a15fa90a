"""The weights of the mixers that keep a state. `array` is the first of theirs in it."""

import numpy as np

from kvtide.models.layers import RecurrenceSpec
from kvtide.models.operands import Convolution, M, Scan
from kvtide.models.weights.parts import Recurrence, ShortConvolution
from kvtide.models.weights.reader import Order, Reader, runs


def read_short_convolution(reader: Reader[M], spec: RecurrenceSpec, array: int) -> ShortConvolution[M]:
    size = spec.num_heads * spec.value_dim
    return ShortConvolution(
        reader.linear({"in_proj": 3 * size}, spec.projection_bias),
        _convolution(reader.within("conv"), spec, array, np.arange(size)),
        reader.output("out_proj", size, spec.projection_bias),
    )


def read_recurrence(reader: Reader[M], spec: RecurrenceSpec, array: int) -> Recurrence[M]:
    heads, is_delta = spec.num_heads, spec.kind == "delta_net"
    key_size, size = spec.num_key_heads * spec.key_dim, heads * spec.value_dim
    if is_delta:
        times, channels = spec.num_key_heads if spec.interleaved else 1, np.arange(2 * key_size + size)
        stored = {"in_proj_qkv": len(channels), "in_proj_z": size, "in_proj_b": heads, "in_proj_a": heads}
        if spec.interleaved:
            stored = {"in_proj_qkvz": len(channels) + size, "in_proj_ba": 2 * heads}
        inputs = np.concatenate(runs(*(count // times for count in (key_size, key_size, size, size)), times=times))
        rates = len(inputs) + np.concatenate(runs(heads // times, heads // times, times=times)[::-1])
        gain = np.tile(reader.floats("norm.weight", spec.value_dim), heads)
    else:
        # Mamba-2 calls its values x, its keys B and its queries C, and has them in that order.
        channels = np.concatenate(runs(size, key_size, key_size)[::-1])
        stored = {"in_proj": size + len(channels) + heads}
        gates, convolved, rates = runs(size, len(channels), heads)
        inputs, gain = np.concatenate([convolved[channels], gates]), reader.floats("norm.weight", size)
    weight, bias = reader.weight(stored), reader.bias(stored) if spec.projection_bias else None
    return Recurrence(
        reader.rows_of(weight, bias, inputs),
        reader.rows_of(weight, bias, rates, "exact"),  # few rows, whose errors compound over all later tokens
        _convolution(reader.within("conv1d"), spec, array, channels),
        Scan(
            array + 1,
            is_delta,
            spec.num_key_heads,
            spec.key_dim,
            heads,
            spec.value_dim,
            decay=-np.exp(reader.floats("A_log", heads)),
            step_bias=reader.floats("dt_bias", heads),
            skip=None if is_delta else reader.floats("D", heads),
            step_limits=spec.step_limits,
        ),
        gain,
        reader.output("out_proj", size, spec.projection_bias),
    )


def _convolution(reader: Reader[M], spec: RecurrenceSpec, array: int, channels: Order) -> Convolution:
    weights = np.ascontiguousarray(reader.floats("weight", len(channels), 1, spec.taps)[channels, 0].T)
    bias = reader.floats("bias", len(channels))[channels] if spec.convolution_bias else None
    return Convolution(array, weights, bias, "silu" if spec.key_dim else "identity")
