"""The operations that each backend implements. array_ops.py has them in plain arithmetic."""

from collections.abc import Sequence, Set
from typing import Protocol, TypeVar

from kvtide.contract.step import Floats
from kvtide.models.operands import Attention, Convolution, Experts, Linear, M, Mlp, Scan, Squash
from kvtide.models.spec import ModelSpec
from kvtide.support.errors import KvtideError

X = TypeVar("X")  # a backend's activations: one row a token, or one a draw after `select`


class Ops(Protocol[X, M]):
    """The operations of one step. A residual is added to the result, and is not read again. No other input changes.

    Any result may be any operation's input, except that `attend`, `convolve` and `scan` need a row for each token.
    """

    def embed(self, table: M, scale: float) -> X: ...

    def norm(self, x: X, gain: Floats, width: int | None = None, eps: float | None = None) -> X:
        """RMS normalization: of the row, or of each run of `width` channels. The gain is as wide as the row."""

    def score_for_eviction(self, x: X, layer: int) -> None:
        """Pass the normalized input of the first group's layer through its eviction gates, if the step asks."""

    def linear(self, x: X, linear: Linear[M], residual: X | None = None) -> X: ...

    def linear_by_head(self, x: X, matrices: M) -> X:
        """Each of [heads, out, in] on its own run of the row."""

    def columns(self, x: X, start: int, stop: int) -> X: ...

    def join(self, parts: Sequence[X]) -> X:
        """Side by side."""

    def add(self, x: X, y: X, scale: float = 1.0) -> X:
        """(x + y) * scale."""

    def add_normalized(self, x: X, y: X, gain: Floats, scale: float = 1.0) -> X:
        """(x + norm(y, gain)) * scale."""

    def gate(self, x: X, by: X, squash: Squash) -> X:
        """x * squash(by), which has x's width or one column."""

    def attend(self, qkv: X, attention: Attention[M]) -> X:
        """Normalize and rotate the heads as the spec says, store the keys and values, and attend to those stored.

        `qkv` is not read again.
        """

    def convolve(self, x: X, convolution: Convolution) -> X: ...

    def scan(self, qkv: X, rates: X, scan: Scan) -> X:
        """Token by token, in float32, so that no split of a sequence changes a bit."""

    def mlp(self, x: X, mlp: Mlp[M], residual: X | None) -> X: ...

    def experts(self, x: X, routed_by: X, experts: Experts[M], residual: X | None) -> X:
        """The router reads `routed_by`, which is often x. Of equal scores it takes the lower index."""

    def select(self, x: X) -> X:
        """Keep one row for each of the step's draws."""

    def head(self, x: X, matrix: M, scale: float, cap: float | None) -> X:
        """With a cap, logits become cap * tanh(logits / cap)."""


def require(spec: ModelSpec, implemented: Set[str], runner: str) -> None:
    """Whatever implements Ops calls this before it reads a weight, with the features of a spec that it has."""
    if lacking := sorted(spec.features - implemented):
        raise KvtideError(f"{runner} cannot run this model: it lacks {', '.join(lacking)}")
