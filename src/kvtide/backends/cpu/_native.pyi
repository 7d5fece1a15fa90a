"""An empty vector stands for an absent one. Whatever does not fit raises ValueError or TypeError."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.step import Floats, Ints, Longs, Masks, PageLists, ReadBudgets, Rows, States

_Activation = tuple[int, float, float]  # kind, alpha, limit
# Bits, group, levels, the scales' type, zero, has zeros, has factors, has offsets, whether factors form pairs.
_Scheme = tuple[int, int, int, int, int, bool, bool, bool, bool]
_Input = tuple[int, Floats]  # a value, and the gain that normalizes it
_Projection = tuple[Sequence[int], Floats, float]  # matrices, all their biases, a scale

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
        may_round: bool = False,
    ) -> int: ...
    def weight_bytes(self) -> int: ...
    def set_overflow(self, first_block: int, end_block: int, /) -> None: ...
    def add_matrix(
        self, rows: NDArray[np.uint8], source: int, gated: bool, target: int, smoothing: Floats, /
    ) -> int: ...
    def add_table(self, rows: NDArray[np.uint8], source: int, /) -> int:
        """A matrix that only `embed` reads. The model keeps the array."""
    def add_codes(self, scheme: _Scheme, rows: int, inputs: int, gated: bool, order: Ints, /) -> int:
        """A matrix that can be used once `place_codes` has given it its data."""
    def packed_bytes(self, scheme: _Scheme, rows: int, inputs: int, gated: bool, /) -> int: ...
    def pack_codes(
        self, scheme: _Scheme, inputs: int, gated: bool, codes: tuple[NDArray[np.uint8], ...], target: NDArray[np.uint8]
    ) -> None:
        """Packs some rows, given as the flat arrays of `Codes`. Many threads may call it at once."""
    def place_codes(self, matrix: int, data: NDArray[np.uint8], /) -> None:
        """The model keeps the array."""
    def join_matrices(self, parts: Sequence[int], gated: bool, /) -> int:
        """A matrix that has their rows, one after another."""
    def embed(self, matrix: int, /, scale: float = 1) -> int: ...
    def norm(self, x: int, gain: Floats, run: int, epsilon: float, /) -> int: ...
    def linear(
        self,
        x: int,
        gain: Floats,
        matrix: int,
        bias: Floats,
        residual: int,
        /,
        scale: float = 1,
        activation: _Activation = ...,
    ) -> int: ...
    def linear_by_head(self, x: int, matrices: Sequence[int], /) -> int: ...
    def columns(self, x: int, start: int, stop: int, /) -> int: ...
    def join(self, parts: Sequence[int], /) -> int: ...
    def add(self, x: int, y: int, scale: float, /) -> int: ...
    def gate(self, x: int, by: int, squash: int, /) -> int: ...
    def convolve(self, x: int, places: Ints, weights: Floats, bias: Floats, squash: int) -> int: ...
    def scan(
        self,
        qkv: int,
        rates: int,
        places: Ints,
        is_delta: bool,
        sizes: tuple[int, int, int, int],  # key heads, key_dim, heads, value_dim
        decay: Floats,
        step_bias: Floats,
        skip: Floats,
        step_limits: tuple[float, float],
    ) -> int: ...
    def experts(
        self,
        x: _Input,
        routed_by: _Input,
        router: _Projection,  # unquantized
        gate_up: _Projection,  # if quantized, all with the same smoothing
        down: _Projection,
        activation: _Activation,
        routing: tuple[int, bool, bool, int, int],  # top_k, renormalize, sigmoid scores, groups, kept groups
        choice_bias: Floats,
        gains: Floats,
        residual: int,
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
    def head(self, x: int, gain: Floats, matrix: int, /, scale: float = 1, cap: float | None = None) -> None: ...
    def set_gate(self, layer: int, x: int, gain: Floats, matrix: int, bias: Floats, /) -> None: ...
    def move_rows(self, sources: Longs, targets: Longs, /) -> None: ...
    def note_write(self, block: int, /) -> None:
        """The block has been written from outside. Any thread may call it, during a step too."""
    def note_copy(self, source: int, target: int, /) -> None: ...
    def sketch_bytes(self) -> int: ...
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
        read_budgets: ReadBudgets | None = None,
        spare_blocks: Sequence[int] = (),
        /,
    ) -> tuple[Ints, Floats, Ints, Floats, list[int], tuple[int, int, int]]: ...
