"""The decoder's weights, with each matrix in the form that a backend gives it."""

from collections.abc import Callable, Iterable
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np

from kvtide.contract.step import Floats
from kvtide.models.checkpoints.safetensors import Checkpoint
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.spec import AttentionSpec, ModelSpec

M = TypeVar("M")  # a backend's matrix
Role = Literal["embedding", "head", "qkv", "output", "gate_up", "down"]
Pack = Callable[[Weight, Role], M]  # it may keep the weight's arrays

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class Linear(NamedTuple, Generic[M]):
    matrix: M
    bias: Floats | None = None


class Attention(NamedTuple, Generic[M]):
    layer: int
    spec: AttentionSpec
    qkv: Linear[M]  # the rows of the queries, then the keys, then the values
    output: Linear[M]
    query_gain: Floats | None  # [head_dim]
    key_gain: Floats | None


class Mlp(NamedTuple, Generic[M]):
    """down(silu(gate_proj(x)) * up_proj(x))."""

    gate_up: Linear[M]  # the rows of gate_proj, then of up_proj
    down: Linear[M]


class Layer(NamedTuple, Generic[M]):
    mixer_gain: Floats
    mixer: Attention[M]
    feed_forward_gain: Floats
    feed_forward: Mlp[M]


class Weights(NamedTuple, Generic[M]):
    spec: ModelSpec
    embedding: M
    layers: Iterable[Layer[M]]
    final_gain: Floats
    head: M  # the same object as `embedding` when they are tied


def load_weights(checkpoint: Checkpoint, spec: ModelSpec, pack: Pack[M], *, lazily: bool = False) -> Weights[M]:
    """`lazily` reads each layer as it is reached, for one pass only."""
    final_gain = checkpoint.tensor("model.norm.weight", (spec.hidden_size,)).astype(np.float32)
    # The largest matrices go first, so that their passing copies do not come on top of all the layers.
    embedding, head = _load_vocabulary(checkpoint, spec, pack)
    layers = (_load_layer(checkpoint, spec, pack, index) for index in range(spec.num_layers))
    return Weights(spec, embedding, layers if lazily else tuple(layers), final_gain, head)


def _load_vocabulary(checkpoint: Checkpoint, spec: ModelSpec, pack: Pack[M]) -> tuple[M, M]:
    def read(name: str) -> Weight:
        return checkpoint.weight({name: spec.vocab_size}, spec.hidden_size)

    # As in transformers: either name serves a tied model, and two matrices that differ are not tied after all.
    stored = [name for name in (_EMBEDDING, _HEAD) if name in checkpoint]
    if spec.tied_embeddings and stored and (len(stored) == 1 or _equal(read(_EMBEDDING), read(_HEAD))):
        shared = pack(read(stored[0]), "head")
        return shared, shared
    return pack(read(_EMBEDDING), "embedding"), pack(read(_HEAD), "head")


def _equal(first: Weight, second: Weight) -> bool:
    runs = (slice(at, at + 1024) for at in range(0, first.shape[0], 1024))  # to keep the temporaries small
    return all(np.array_equal(first.floats(np.float32, rows), second.floats(np.float32, rows)) for rows in runs)


def _load_layer(checkpoint: Checkpoint, model: ModelSpec, pack: Pack[M], index: int) -> Layer[M]:
    def named(rows: dict[str, int], kind: str) -> dict[str, int]:
        return {f"model.layers.{index}.{name}.{kind}": count for name, count in rows.items()}

    def gain(name: str, size: int) -> Floats:
        return checkpoint.stack(named({name: size}, "weight"), ()).astype(np.float32)

    def linear(role: Role, rows: dict[str, int], columns: int, has_bias: bool) -> Linear[M]:
        bias = checkpoint.stack(named(rows, "bias"), ()).astype(np.float32) if has_bias else None
        return Linear(pack(checkpoint.weight(named(rows, "weight"), columns), role), bias)

    hidden, spec, mlp = model.hidden_size, model.layers[index].mixer, model.layers[index].feed_forward
    query_size, key_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    qkv = {"self_attn.q_proj": query_size, "self_attn.k_proj": key_size, "self_attn.v_proj": key_size}
    attention = Attention(
        index,
        spec,
        linear("qkv", qkv, hidden, spec.qkv_bias),
        linear("output", {"self_attn.o_proj": hidden}, query_size, spec.output_bias),
        *(gain(f"self_attn.{name}", spec.head_dim) if spec.qk_norm else None for name in ("q_norm", "k_norm")),
    )
    *gate_up, down = mlp.names
    feed_forward = Mlp(
        linear("gate_up", dict.fromkeys(gate_up, 2 * mlp.size // len(gate_up)), hidden, mlp.mlp_bias),
        linear("down", {down: hidden}, mlp.size, mlp.mlp_bias),
    )
    return Layer(gain("input_layernorm", hidden), attention, gain("post_attention_layernorm", hidden), feed_forward)
