"""The decoder, written once, over the operations that each backend implements."""

from collections.abc import Set
from typing import Protocol, TypeVar

from kvtide.contract.step import Floats
from kvtide.models.spec import ModelSpec
from kvtide.models.weights import Attention, Experts, Linear, M, Mlp, Weights
from kvtide.support.errors import KvtideError

X = TypeVar("X")  # a backend's activations: one row a token


class Ops(Protocol[X, M]):
    """The operations of one step. A residual is added to the result, and is not read again."""

    def embed(self, table: M, scale: float) -> X: ...

    def norm(self, x: X, gain: Floats) -> X:
        """RMS normalization."""

    def score_for_eviction(self, x: X, layer: int) -> None:
        """Pass a layer's normalized input through its eviction gates, if the step asks for that."""

    def linear(self, x: X, linear: Linear[M], residual: X | None = None) -> X: ...

    def attend(self, qkv: X, attention: Attention[M]) -> X:
        """Normalize and rotate the heads as the spec says, store the keys and values, and attend to those stored."""

    def mlp(self, x: X, mlp: Mlp[M], residual: X) -> X: ...

    def experts(self, x: X, experts: Experts[M], residual: X) -> X:
        """The routed ones. Of equal scores the router takes the lower index."""

    def select(self, x: X) -> X:
        """Keep one row for each of the step's draws."""

    def head(self, x: X, matrix: M, scale: float) -> X: ...


def require(spec: ModelSpec, implemented: Set[str], runner: str) -> None:
    """Whatever implements Ops calls this before it reads a weight, with the features of a spec that it has."""
    if lacking := sorted(spec.features - implemented):
        raise KvtideError(f"{runner} cannot run this model: it lacks {', '.join(lacking)}")


def decode(ops: Ops[X, M], weights: Weights[M]) -> X:
    """Return the logits of the step's draws."""
    x = ops.embed(weights.embedding, weights.spec.embedding_scale)  # [tokens, hidden]
    for mixer_gain, attention, feed_forward_gain, feed_forward in weights.layers:
        normalized = ops.norm(x, mixer_gain)
        ops.score_for_eviction(normalized, attention.layer)
        mixed = ops.attend(ops.linear(normalized, attention.qkv), attention)  # [tokens, heads * head_dim]
        if attention.layer == weights.spec.num_layers - 1:
            # All keys and values are stored: only the rows that yield a token matter from here on.
            x, mixed = ops.select(x), ops.select(mixed)  # [draws, ...]
        x = ops.linear(mixed, attention.output, residual=x)
        normalized = ops.norm(x, feed_forward_gain)
        if isinstance(feed_forward, Mlp):
            x = ops.mlp(normalized, feed_forward, residual=x)
        else:
            x = ops.mlp(normalized, feed_forward.shared, residual=x) if feed_forward.shared else x
            x = ops.experts(normalized, feed_forward, residual=x)
    return ops.head(ops.norm(x, weights.final_gain), weights.head, weights.spec.logit_scale)  # [draws, vocab]
