"""The decoder, written once, over the operations that each backend implements."""

import math
from itertools import accumulate, pairwise

from kvtide.contract.step import Floats
from kvtide.models.operands import Attention, M, Mlp
from kvtide.models.ops import Ops, X
from kvtide.models.weights.parts import LatentAttention, Layer, Mixer, Mixture, Recurrence, ShortConvolution, Weights

_LATENT_EPS = 1e-6  # whatever the model's other norms have


def decode(ops: Ops[X, M], weights: Weights[M]) -> X:
    """Return the logits of the step's draws."""
    spec, size, inputs = weights.spec, weights.spec.per_layer_size, None
    x = ops.embed(weights.embedding, spec.embedding_scale)  # [tokens, hidden]
    if weights.per_layer:
        table, projection, gain = weights.per_layer
        projected = ops.norm(ops.linear(x, projection), gain, size)
        inputs = ops.add(projected, ops.embed(table, math.sqrt(size)), math.sqrt(0.5))  # [tokens, layers * size]
    last_mixer = max(index for index, layer in enumerate(spec.layers) if layer.mixer)
    for index, layer in enumerate(weights.layers):
        if layer.mixer:
            before, *after = layer.mixer_gains
            mixed = _mix(ops, ops.norm(x, before), layer.mixer)
            if index == last_mixer:
                # All that the cache keeps is stored: only the rows that yield a token matter from here on.
                x, mixed = ops.select(x), ops.select(mixed)  # [draws, ...]
                inputs = None if inputs is None else ops.select(inputs)
            y = ops.linear(mixed, layer.mixer.output, residual=None if after else x)
            x = ops.add_normalized(x, y, after[0]) if after else y
        own_input = None if inputs is None else ops.columns(inputs, index * size, (index + 1) * size)
        x = _finish_layer(ops, x, layer, own_input)
    return ops.head(ops.norm(x, weights.final_gain), weights.head, spec.logit_scale, spec.logit_cap)  # [draws, vocab]


def _finish_layer(ops: Ops[X, M], x: X, layer: Layer[M], own_input: X | None) -> X:
    if not layer.feed_forward:
        return x
    before, *after = layer.feed_forward_gains
    y = _feed_forward(ops, x, before, layer.feed_forward, None if after else x)
    if not after:
        return y
    if not layer.input or own_input is None:
        return ops.add_normalized(x, y, after[0], layer.scale)
    x = ops.add_normalized(x, y, after[0])
    gated = ops.gate(own_input, ops.linear(x, layer.input.gate), "gelu")
    return ops.add_normalized(x, ops.linear(gated, layer.input.output), layer.input.gain, layer.scale)


def _mix(ops: Ops[X, M], x: X, mixer: Mixer[M]) -> X:
    """All of a mixer but its last projection."""
    if isinstance(mixer, Recurrence):
        return _recur(ops, x, mixer)
    if isinstance(mixer, ShortConvolution):
        before, after, passing = _split(ops, ops.linear(x, mixer.inputs), *[mixer.convolution.weights.shape[1]] * 3)
        return ops.gate(ops.convolve(ops.gate(passing, before, "identity"), mixer.convolution), after, "identity")
    attention = mixer.attention if isinstance(mixer, LatentAttention) else mixer
    if attention.group == 0 and attention.spec.keys_from is None:
        ops.score_for_eviction(x, attention.layer)
    qkv = ops.linear(x, attention.qkv)
    return _attend_to_latent(ops, qkv, mixer) if isinstance(mixer, LatentAttention) else _attend(ops, qkv, mixer)


def _attend(ops: Ops[X, M], qkv: X, attention: Attention[M]) -> X:
    spec = attention.spec
    if not spec.output_gate:
        return ops.attend(qkv, attention)  # [tokens, heads * head_dim]
    num_heads = spec.num_heads + 2 * spec.num_kv_heads * (spec.keys_from is None)
    qkv, gates = _split(ops, qkv, num_heads * spec.head_dim, spec.num_heads * spec.head_dim)
    return ops.gate(ops.attend(qkv, attention), gates, "sigmoid")


def _attend_to_latent(ops: Ops[X, M], projected: X, mixer: LatentAttention[M]) -> X:
    spec, heads = mixer.spec, mixer.attention.spec
    query_size, half = spec.query_rank or heads.num_heads * (spec.plain_dim + spec.rope_dim), spec.rope_dim // 2
    queries, latent, first, second = _split(ops, projected, query_size, spec.rank, half, half)
    if mixer.query_up and mixer.query_gain is not None:
        queries = ops.linear(ops.norm(queries, mixer.query_gain, eps=_LATENT_EPS), mixer.query_up)
    # RoPE pairs the halves of a key, so the start of the latent fills the gap between the turning channels.
    gap = heads.head_dim // 2 - half
    start, rest = _split(ops, ops.norm(latent, mixer.latent_gain, eps=_LATENT_EPS), gap, spec.rank - gap)
    qkv = ops.join([ops.linear_by_head(queries, mixer.absorb), first, start, second, rest])
    return ops.linear_by_head(ops.attend(qkv, mixer.attention), mixer.expand)


def _recur(ops: Ops[X, M], x: X, mixer: Recurrence[M]) -> X:
    scan, size = mixer.scan, len(mixer.gain)
    qkv, gates = _split(ops, ops.linear(x, mixer.inputs), mixer.convolution.weights.shape[1], size)
    rates = ops.linear(x, mixer.rates)
    y = ops.scan(ops.convolve(qkv, mixer.convolution), rates, scan)
    if scan.is_delta:
        return ops.gate(ops.norm(y, mixer.gain, scan.value_dim), gates, "silu")
    return ops.norm(ops.gate(y, gates, "silu"), mixer.gain, size // scan.num_key_heads)


def _feed_forward(ops: Ops[X, M], stream: X, gain: Floats, part: Mlp[M] | Mixture[M], residual: X | None) -> X:
    x = ops.norm(stream, gain)
    if isinstance(part, Mlp):
        return ops.mlp(x, part, residual)
    if part.shared and part.gains:
        own, routed_by = ops.norm(stream, part.gains.routed_input), ops.norm(stream, part.gains.router_input)
        routed = ops.norm(ops.experts(own, routed_by, part.experts, None), part.gains.routed_output)
        both = ops.add(ops.norm(ops.mlp(x, part.shared, None), part.gains.shared_output), routed)
        return both if residual is None else ops.add(residual, both)
    if part.shared and part.shared_gate:
        shared = ops.gate(ops.mlp(x, part.shared, None), ops.linear(x, part.shared_gate), "sigmoid")
        residual = shared if residual is None else ops.add(residual, shared)
    elif part.shared:
        residual = ops.mlp(x, part.shared, residual)
    if not part.latent:
        return ops.experts(x, x, part.experts, residual)
    narrow, widen = part.latent
    return ops.linear(ops.experts(ops.linear(x, narrow), x, part.experts, None), widen, residual)


def _split(ops: Ops[X, M], x: X, *widths: int) -> list[X]:
    return [ops.columns(x, start, stop) for start, stop in pairwise(accumulate(widths, initial=0))]
