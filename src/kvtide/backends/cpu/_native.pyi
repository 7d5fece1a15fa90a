"""An empty vector stands for an absent one. Whatever does not fit raises ValueError or TypeError."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.step import Floats, Ints, Longs, Masks, PageLists, Rows, States

def supported_isas() -> list[str]:
    """Fastest first."""

class Model:
    def __init__(self, isa: str, threads: int, pool: NDArray[np.uint16], epsilon: float) -> None:
        """The pool has a row for each block."""
    def add_group(
        self,
        layers: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        frequencies: Floats,
        rope_factor: float = 1,
        trained_length: int = ...,
        coding: tuple[int, int, Floats, Floats] | None = None,  # key bits, value bits, the profile, its turns
        uses_rope: Sequence[bool] = (),  # for each layer; by default all do
        is_latent: bool = False,
        share_pages: bool = True,
    ) -> int: ...
    def weight_bytes(self) -> int: ...
    def set_overflow(self, first_block: int, end_block: int, /) -> None: ...
    def add_matrix(
        self, rows: NDArray[np.uint8], source: int, gated: bool, target: int, smoothing: Floats, /
    ) -> int: ...
    def embed(self, matrix: int, /, scale: float = 1) -> int: ...
    def linear(self, x: int, gain: Floats, matrix: int, bias: Floats, residual: int, /, scale: float = 1) -> int: ...
    def experts(
        self,
        x: int,
        gain: Floats,
        router: int,  # unquantized
        gate_ups: Sequence[int],  # if quantized, all with the same smoothing
        downs: Sequence[int],
        top_k: int,
        renormalize: bool,  # whether the softmax is over the chosen experts only
        residual: int,
        scale: float = 1,
    ) -> int: ...
    def attend(
        self,
        qkv: int,
        layer: int,
        window: int,
        query_gain: Floats,
        key_gain: Floats,
        /,
        scale: float | None = None,  # of the scores; by default head_dim ** -0.5
        position_scaling: tuple[float, int] | None = None,  # queries grow by 1 + beta * ln(1 + position // period)
        group: int = 0,
        sinks: Floats | None = None,
        value_norm: bool = False,
        has_keys: bool = True,  # otherwise `qkv` has only queries, for the keys that an earlier call stores
        uses_rope: bool | None = None,  # for the queries; by default as for the keys
    ) -> int: ...
    def select(self, x: int, /) -> int: ...
    def head(self, x: int, gain: Floats, matrix: int, /, scale: float = 1) -> None: ...
    def set_gate(self, layer: int, x: int, gain: Floats, matrix: int, bias: Floats, /) -> None: ...
    def move_rows(self, sources: Longs, targets: Longs, /) -> None: ...
    def quantize_block(
        self, halves: NDArray[np.uint16], first_position: int, block: NDArray[np.uint16], /, group: int = 0
    ) -> None: ...
    def run(
        self,
        tokens: Ints,
        positions: Ints,
        slots: Ints,
        token_counts: Ints,
        row_counts: Ints,
        block_tables: Ints,
        draws: NDArray[np.uint8],
        edits: NDArray[np.uint8],
        logits: Floats,
        page_lists: Sequence[PageLists] = (),
        masks: Masks | None = None,
        gate_logits: Floats | None = None,
        further_rows: Sequence[Rows] = (),
        states: States | None = None,
        /,
    ) -> tuple[Ints, Floats, Ints, Floats, list[int]]: ...
