"""The decoder's weights, with each matrix in the form that a backend gives it."""

from collections.abc import Callable, Iterable
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np

from kvtide.contract.step import Floats
from kvtide.models.checkpoints.safetensors import Checkpoint
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.layers import AttentionSpec, ExpertsSpec, MlpSpec
from kvtide.models.spec import ModelSpec

M = TypeVar("M")  # a backend's matrix
Role = Literal["embedding", "head", "qkv", "output", "gate_up", "down", "router"]
Pack = Callable[[Weight, Role], M]  # it may keep the weight's arrays

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class Linear(NamedTuple, Generic[M]):
    """scale * (matrix @ x + bias)."""

    matrix: M
    bias: Floats | None = None
    scale: float = 1.0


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


class Experts(NamedTuple, Generic[M]):
    spec: ExpertsSpec
    router: M
    gate_up: M  # as in Mlp, for each expert
    down: M
    scale: float
    shared: Mlp[M] | None


class Layer(NamedTuple, Generic[M]):
    mixer_gain: Floats
    mixer: Attention[M]
    feed_forward_gain: Floats
    feed_forward: Mlp[M] | Experts[M]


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
    layers = (_LayerReader(checkpoint, spec, pack, index).read() for index in range(spec.num_layers))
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


class _LayerReader(Generic[M]):
    def __init__(self, checkpoint: Checkpoint, model: ModelSpec, pack: Pack[M], index: int) -> None:
        self._checkpoint, self._pack, self._index, self._prefix = checkpoint, pack, index, f"model.layers.{index}."
        self._spec, self._hidden = model.layers[index], model.hidden_size

    def read(self) -> Layer[M]:
        attention, spec = self._attention(self._spec.mixer), self._spec.feed_forward
        feed_forward = self._experts(spec) if isinstance(spec, ExpertsSpec) else self._mlp(spec)
        before, between = (self._gain(name, self._hidden) for name in ("input_layernorm", "post_attention_layernorm"))
        return Layer(before, attention, between, feed_forward)

    def _attention(self, spec: AttentionSpec) -> Attention[M]:
        query_size, key_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        qkv = {"self_attn.q_proj": query_size, "self_attn.k_proj": key_size, "self_attn.v_proj": key_size}
        return Attention(
            self._index,
            spec,
            self._linear("qkv", qkv, self._hidden, spec.qkv_bias),
            self._linear("output", {"self_attn.o_proj": self._hidden}, query_size, spec.output_bias),
            *(self._gain(f"self_attn.{side}_norm", spec.head_dim) if spec.qk_norm else None for side in "qk"),
        )

    def _mlp(self, spec: MlpSpec) -> Mlp[M]:
        *gate_up, down = spec.names
        return Mlp(
            self._linear("gate_up", dict.fromkeys(gate_up, 2 * spec.size // len(gate_up)), self._hidden, spec.mlp_bias),
            self._linear("down", {down: self._hidden}, spec.size, spec.mlp_bias),
        )

    def _experts(self, spec: ExpertsSpec) -> Experts[M]:
        def stacked(names: list[str], rows: int, columns: int) -> Weight:
            if "{}" not in names[0]:
                return self._checkpoint.weight({names[0]: spec.count}, rows, columns)
            parts = {name.format(expert): rows // len(names) for expert in range(spec.count) for name in names}
            return self._checkpoint.weight(parts, columns).regroup(spec.count, rows)

        spellings = [[self._prefix + name for name in names] for names in spec.spellings]
        router, *gate_up, down = max(spellings, key=lambda names: names[-1].format(0) in self._checkpoint)
        return Experts(
            spec,
            self._pack(self._checkpoint.weight({router: spec.count}, self._hidden), "router"),
            self._pack(stacked(gate_up, 2 * spec.size, self._hidden), "gate_up"),
            self._pack(stacked([down], self._hidden, spec.size), "down"),
            self._spec.residual_scale,
            self._mlp(spec.shared_mlp) if spec.shared_mlp else None,
        )

    def _linear(self, role: Role, rows: dict[str, int], columns: int, has_bias: bool) -> Linear[M]:
        bias = self._checkpoint.stack(self._named(rows, "bias"), ()).astype(np.float32) if has_bias else None
        matrix = self._pack(self._checkpoint.weight(self._named(rows, "weight"), columns), role)
        return Linear(matrix, bias, self._spec.residual_scale if role in ("output", "down") else 1.0)

    def _gain(self, name: str, size: int) -> Floats:
        return self._checkpoint.stack(self._named({name: size}, "weight"), ()).astype(np.float32)

    def _named(self, rows: dict[str, int], kind: str) -> dict[str, int]:
        return {f"{self._prefix}{name}.{kind}": count for name, count in rows.items()}
