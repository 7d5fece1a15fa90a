"""The decoder, written once. Model families differ only in which weights and config fields they have."""

from typing import Protocol, TypeVar

from kvtide.contract.step import Floats
from kvtide.models.weights import Weights

X = TypeVar("X")  # a backend's activations: one row a token
M_contra = TypeVar("M_contra", contravariant=True)  # a backend's matrix
M = TypeVar("M")


class Ops(Protocol[X, M_contra]):
    """The operations of one step. Shapes and constants come from the model's config."""

    def embed(self, table: M_contra) -> X: ...

    def norm(self, x: X, gain: Floats) -> X:
        """RMS normalization."""

    def gate(self, x: X, layer: int) -> None:
        """Score a layer's normalized input with its eviction gates, if the step asks for that."""

    def linear(self, x: X, matrix: M_contra, bias: Floats | None, residual: X | None = None) -> X: ...

    def rope(self, qkv: X, query_gain: Floats | None, key_gain: Floats | None) -> X:
        """Rotate each query and key head, after RMS-normalizing it if a gain is given."""

    def attend(self, qkv: X, layer: int) -> X:
        """Store the keys and values in the pool, then attend to the pool within the layer's window."""

    def gated(self, x: X, gate_up: M_contra, bias: Floats | None) -> X:
        """silu(gate(x)) * up(x)."""

    def select(self, x: X) -> X:
        """Keep one row for each of the step's draws."""

    def head(self, x: X, matrix: M_contra) -> X: ...


def decode(ops: Ops[X, M], weights: Weights[M]) -> X:
    """Return the logits of the step's draws."""
    x = ops.embed(weights.embedding)  # [tokens, hidden]
    for index, layer in enumerate(weights.layers):
        normalized = ops.norm(x, layer.attention_gain)
        ops.gate(normalized, index)
        qkv = ops.linear(normalized, layer.qkv, layer.qkv_bias)
        mixed = ops.attend(ops.rope(qkv, layer.query_gain, layer.key_gain), index)  # [tokens, heads * head_dim]
        if index == weights.num_layers - 1:
            # All keys and values are stored: only the rows that yield a token matter from here on.
            x, mixed = ops.select(x), ops.select(mixed)  # [draws, ...]
        x = ops.linear(mixed, layer.output, layer.output_bias, residual=x)
        hidden = ops.gated(ops.norm(x, layer.mlp_gain), layer.gate_up, layer.gate_up_bias)
        x = ops.linear(hidden, layer.down, layer.down_bias, residual=x)
    return ops.head(ops.norm(x, weights.final_gain), weights.head)  # [draws, vocab]
