"""The decoder's weights, with each matrix in the form that a backend gives it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import numpy as np

from kvtide.contract.step import Floats
from kvtide.models.checkpoints.safetensors import Checkpoint, Tensor
from kvtide.models.config import ModelConfig

M = TypeVar("M")  # a backend's matrix
Role = Literal["embedding", "head", "qkv", "output", "gate_up", "down"]

# Takes a C-contiguous [out, in] matrix in the checkpoint's dtype, which it may keep, and the matrix's role.
Prepare = Callable[[Tensor, Role], M]

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Layer(Generic[M]):
    attention_gain: Floats
    qkv: M  # the rows of the queries, then the keys, then the values
    qkv_bias: Floats | None
    query_gain: Floats | None  # [head_dim]
    key_gain: Floats | None
    output: M
    output_bias: Floats | None
    mlp_gain: Floats
    gate_up: M  # the rows of the gate, then of the up projection
    gate_up_bias: Floats | None
    down: M
    down_bias: Floats | None


@dataclass(frozen=True)
class Weights(Generic[M]):
    embedding: M
    layers: Iterable[Layer[M]]
    num_layers: int
    final_gain: Floats
    head: M  # the same object as `embedding` when they are tied


def load_weights(
    checkpoint: Checkpoint, config: ModelConfig, prepare: Prepare[M], *, lazily: bool = False
) -> Weights[M]:
    """`lazily` reads each layer as it is reached, for one pass only."""
    final_gain = checkpoint.tensor("model.norm.weight", (config.hidden_size,)).astype(np.float32)
    # The largest matrices go first, so that their passing copies do not come on top of all the layers.
    embedding, head = _load_vocabulary(checkpoint, config, prepare)
    layers = (_load_layer(checkpoint, config, prepare, index) for index in range(config.num_layers))
    return Weights(embedding, layers if lazily else tuple(layers), config.num_layers, final_gain, head)


def _load_vocabulary(checkpoint: Checkpoint, config: ModelConfig, prepare: Prepare[M]) -> tuple[M, M]:
    def read(name: str) -> Tensor:
        return checkpoint.tensor(name, (config.vocab_size, config.hidden_size))

    # As in transformers: either name serves a tied model, and two matrices that differ are not tied after all.
    stored = [name for name in (_EMBEDDING, _HEAD) if name in checkpoint]
    if config.tied_embeddings and stored and (len(stored) == 1 or _equal(read(_EMBEDDING), read(_HEAD))):
        shared = prepare(read(stored[0]), "head")
        return shared, shared
    return prepare(read(_EMBEDDING), "embedding"), prepare(read(_HEAD), "head")


def _equal(first: Tensor, second: Tensor) -> bool:
    rows = 1024  # at a time, to keep the temporaries small
    return all(np.array_equal(first[at : at + rows], second[at : at + rows]) for at in range(0, len(first), rows))


def _load_layer(checkpoint: Checkpoint, config: ModelConfig, prepare: Prepare[M], index: int) -> Layer[M]:
    def stack(rows: dict[str, int], kind: str, *row_shape: int) -> Tensor:
        return checkpoint.stack({f"model.layers.{index}.{name}.{kind}": n for name, n in rows.items()}, row_shape)

    def gain(name: str, size: int) -> Floats:
        return stack({name: size}, "weight").astype(np.float32)

    def bias(rows: dict[str, int], present: bool) -> Floats | None:
        return stack(rows, "bias").astype(np.float32) if present else None

    hidden, inner = config.hidden_size, config.intermediate_size
    query_size, key_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    qkv = {"self_attn.q_proj": query_size, "self_attn.k_proj": key_size, "self_attn.v_proj": key_size}
    output = {"self_attn.o_proj": hidden}
    gate_up = {"mlp.gate_proj": inner, "mlp.up_proj": inner}
    down = {"mlp.down_proj": hidden}
    return Layer(
        attention_gain=gain("input_layernorm", hidden),
        qkv=prepare(stack(qkv, "weight", hidden), "qkv"),
        qkv_bias=bias(qkv, config.qkv_bias),
        query_gain=gain("self_attn.q_norm", config.head_dim) if config.qk_norm else None,
        key_gain=gain("self_attn.k_norm", config.head_dim) if config.qk_norm else None,
        output=prepare(stack(output, "weight", query_size), "output"),
        output_bias=bias(output, config.output_bias),
        mlp_gain=gain("post_attention_layernorm", hidden),
        gate_up=prepare(stack(gate_up, "weight", hidden), "gate_up"),
        gate_up_bias=bias(gate_up, config.mlp_bias),
        down=prepare(stack(down, "weight", inner), "down"),
        down_bias=bias(down, config.mlp_bias),
    )
