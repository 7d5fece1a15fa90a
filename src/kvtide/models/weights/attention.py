"""An attention layer's weights, with its heads' channels in the order that the cache wants."""

import numpy as np

from kvtide.models.checkpoints.weight import Tensor, Weight
from kvtide.models.layers import AttentionSpec, LatentSpec
from kvtide.models.operands import Attention, M
from kvtide.models.weights.parts import LatentAttention
from kvtide.models.weights.reader import Order, Reader, runs


def read_attention(reader: Reader[M], spec: AttentionSpec, index: int) -> Attention[M]:
    names, has_keys = reader.model.names, spec.keys_from is None
    query_size, key_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim * has_keys
    stored = {
        "q_proj": query_size * (1 + spec.output_gate),
        "k_proj": key_size,
        "v_proj": key_size * (not spec.values_are_keys),
    }
    _, keys, values = runs(*stored.values())
    queries, gates = runs(spec.head_dim, spec.head_dim * spec.output_gate, times=spec.num_heads)
    channels = _paired(spec.head_dim, spec.rope.partial[1] if spec.rope and spec.rope.partial else spec.head_dim)
    turning = np.concatenate([queries, keys]).reshape(-1, spec.head_dim)[:, channels].ravel()
    order = np.concatenate([turning, keys if spec.values_are_keys else values, gates])
    stored = {name: count for name, count in stored.items() if count}
    return Attention(
        *reader.model.pages_of(index if spec.keys_from is None else spec.keys_from),
        spec,
        reader.rows_of(reader.weight(stored), reader.bias(stored) if spec.qkv_bias else None, order),
        reader.output(names.attention_output, query_size, spec.output_bias),
        reader.gain(names.head_norm.format("q"), spec.head_dim)[channels] if spec.qk_norm else None,
        reader.gain(names.head_norm.format("k"), spec.head_dim)[channels] if spec.qk_norm and has_keys else None,
        reader.floats("sinks", spec.num_heads) if spec.sinks else None,
    )


def read_latent_attention(reader: Reader[M], spec: AttentionSpec, latent: LatentSpec, index: int) -> LatentAttention[M]:
    heads, rank, plain, turning = spec.num_heads, latent.rank, latent.plain_dim, latent.rope_dim
    query_size = heads * (plain + turning)
    first = {"q_a_proj": latent.query_rank} if latent.query_rank else {"q_proj": query_size}
    second = {"kv_a_proj_with_mqa": rank + turning}
    bias = None
    if spec.qkv_bias:
        of_queries = reader.bias(first) if latent.query_rank else np.zeros(query_size, np.float32)
        bias = np.concatenate([of_queries, reader.bias(second)])
    halves = np.concatenate(runs(1, 1, times=turning // 2)) if latent.interleaved else np.arange(turning)
    others, keys = runs(sum(first.values()) + rank, turning)
    attention = Attention(
        *reader.model.pages_of(index),
        spec,
        reader.rows_of(reader.weight(first | second), bias, np.concatenate([others, keys[halves]])),
        reader.output("o_proj", heads * latent.value_dim, spec.output_bias),
    )

    # Below, a row is its turning channels and then the latent. `row` is the order in which the cache has them.
    row = np.concatenate([_paired(spec.head_dim, turning), np.arange(spec.head_dim, 2 * spec.head_dim)])
    up = reader.weight({"kv_b_proj": heads * (plain + latent.value_dim)}, rank).regroup(heads, -1)
    dtype = up.float_type

    def absorb() -> Tensor:
        matrices = np.zeros((heads, turning + rank, plain + turning), dtype)
        matrices[:, np.arange(turning), plain + halves] = 1
        matrices[:, turning:, :plain] = up.floats(dtype, np.s_[:, :plain]).swapaxes(1, 2)
        return matrices

    def expand() -> Tensor:
        return np.pad(up.floats(dtype, np.s_[:, plain:]), ((0, 0), (0, 0), (turning, 0)))

    absorbing = Weight.computed(f"{reader.prefix}absorb", (heads, turning + rank, plain + turning), dtype, absorb)
    expanding = Weight.computed(f"{reader.prefix}expand", (heads, latent.value_dim, turning + rank), dtype, expand)
    return LatentAttention(
        latent,
        attention,
        reader.gain("kv_a_layernorm", rank),
        reader.gain("q_a_layernorm", latent.query_rank) if latent.query_rank else None,
        reader.linear({"q_b_proj": query_size}, columns=latent.query_rank) if latent.query_rank else None,
        reader.pack(absorbing.take(row).holding(), "exact"),
        reader.pack(expanding.take_columns(row).holding(), "exact"),
    )


def _paired(head_dim: int, rope_dim: int) -> Order:
    """Checkpoints pair the halves of a head's first `rope_dim` channels. We pair the halves of the whole head."""
    first, second, before, after = runs(*[rope_dim // 2] * 2, *[(head_dim - rope_dim) // 2] * 2)
    return np.concatenate([first, before, second, after])
