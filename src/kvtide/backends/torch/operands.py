"""What the kernels are given beside activations: a group's shape when they are compiled, and tensors when they run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from kvtide.backends.torch.batch import SHORT_TOKENS, QueryTile, Tiling
from kvtide.backends.torch.weights.packed import Matrix
from kvtide.contract.layout import BLOCK_TOKENS, FINE_ROWS, HEADER_BYTES, BlockLayout
from kvtide.contract.pages import Pages
from kvtide.contract.sketches import CHANNEL_BYTES
from kvtide.contract.step import DRAW
from kvtide.models.groups import AttentionGroup
from kvtide.models.layers import AttentionSpec, ExpertsSpec, MlpSpec

MIN_TILE = 16  # the least that a tensor core multiplies, on any side
HOPPER_SHARED_BYTES = 227 * 1024
SKETCH_WORDS = CHANNEL_BYTES // 4
_PAGE_SCORES = 2**23  # of float32, that a wave of readers may have: 8 million rows with 32 heads
_RUN_NUMBERS = 2**14  # of a run's keys, and of its values
_MOST_RUN_ROWS = 64
_CODE_WIDTHS = 128, 64, 32, 16  # of a quantized row's pieces
_MOST_OVERLAP = 48  # channels
_SPLIT_SUMS = 2**13, 2**15  # of float32 for each of the device's programs, that short and long tiles' splits may leave
_LONG_PROGRAMS = 8  # a program with a long tile fills a multiprocessor, and counts as this many

Pieces = tuple[tuple[int, int, int], ...]


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _pieces(num_channels: int, bits: int) -> Pieces:
    """With 4 bits, a piece of the bytes' lower halves is followed by that of their upper halves."""
    if bits == 4:
        half = num_channels // 2
        return tuple((first + at, width, shared) for first, width, shared in _pieces(half, 8) for at in (0, half))
    if bits == 8:
        # Each further width would take registers for its addresses, so the last piece overlaps the one before it.
        fitting = (width for width in _CODE_WIDTHS if width <= num_channels)
        width = next(width for width in fitting if -num_channels % width <= min(num_channels // 3, _MOST_OVERLAP))
        overlaps = {first: max(0, first + width - num_channels) for first in range(0, num_channels, width)}
        return tuple((first - shared, width, shared) for first, shared in overlaps.items())
    padded = -(-num_channels // MIN_TILE) * MIN_TILE
    widths = [1 << bit for bit in reversed(range(padded.bit_length())) if padded >> bit & 1]
    # The widest last: Triton deals a loop's products to warps by the shape of the last one.
    return tuple((first, width, 0) for first, width in zip(accumulate(widths, initial=0), widths, strict=False))[::-1]


@dataclass(frozen=True)
class Shape:
    """A kernel's compile-time constants. Offsets are in bytes within a page: see pages.py."""

    num_heads: int
    num_kv_heads: int
    gqa_size: int  # query heads for each KV head
    halves: int  # of a query and of its result, each head_dim wide: 2 with a latent, and otherwise 1
    head_dim: int
    stored_dim: int
    lanes: int  # stored_dim, padded to a power of two
    key_bits: int
    value_bits: int
    # A page's place in the pool counts in units of this many bytes, so that the compiler knows how it is aligned.
    unit: int
    page_units: int
    block_units: int
    keys_at: int
    values_at: int
    fine_keys_at: int
    fine_values_at: int
    # A product takes a row in pieces whose widths are powers of two. Each is its first channel, its width, and how
    # many of its first channels it shares with the piece before.
    pieces: tuple[Pieces, ...]  # of the keys, and of the values
    run_rows: int  # that a step of the softmax takes. It decides the order of the sums, so only the shape decides it

    @classmethod
    def of(cls, layout: BlockLayout, spec: AttentionSpec, block_bytes: int) -> Self:
        key_bytes, value_bytes = (layout.stored_dim * bits // 8 for bits in layout.bits)
        keys_at = 2 * BLOCK_TOKENS * HEADER_BYTES * layout.is_quantized
        fine_keys_at = keys_at + BLOCK_TOKENS * (key_bytes + value_bytes)
        unit = math.gcd(layout.page_bytes, block_bytes)
        # A latent's codes stay in registers from the scores to the mix, so they count twice.
        held = power_of_two(layout.stored_dim) * (2 if spec.latent and layout.is_quantized else 1)
        return cls(
            num_heads=spec.num_heads,
            num_kv_heads=layout.num_kv_heads,
            gqa_size=spec.num_heads // layout.num_kv_heads,
            halves=2 if spec.latent else 1,
            head_dim=layout.head_dim,
            stored_dim=layout.stored_dim,
            lanes=max(MIN_TILE, power_of_two(layout.stored_dim)),
            key_bits=layout.bits[0],
            value_bits=layout.bits[1],
            unit=unit,
            page_units=layout.page_bytes // unit,
            block_units=block_bytes // unit,
            keys_at=keys_at,
            values_at=keys_at + BLOCK_TOKENS * key_bytes,
            fine_keys_at=fine_keys_at,
            fine_values_at=fine_keys_at + FINE_ROWS * key_bytes * (layout.bits[0] == 4),
            pieces=tuple(_pieces(layout.stored_dim, bits) for bits in layout.bits),
            run_rows=max(BLOCK_TOKENS, min(_MOST_RUN_ROWS, _RUN_NUMBERS // held)),
        )

    def tiling(self, num_programs: int, shared_bytes: int, window: int | None) -> Tiling:
        """The tiles are the largest whose sums fit in registers, with as many stages as shared memory has room for."""
        width, is_quantized = self.halves * self.stored_dim, self.key_bits < 16
        wanted = max(1, num_programs // self.num_kv_heads)
        short_slots, long_slots = (sums * num_programs // (self.num_kv_heads * width) for sums in _SPLIT_SUMS)
        key_width, value_width = (sum(piece[1] for piece in pieces) for pieces in self.pieces)
        run_bytes = self.run_rows * (key_width * self.key_bits + value_width * self.value_bits) // 8
        is_roomy = shared_bytes >= HOPPER_SHARED_BYTES  # its tensor cores read shared memory, which spares registers

        def stages(queries: int) -> int:
            return 3 if 2 * (run_bytes + queries * self.halves * key_width) + 16_384 <= shared_bytes else 2

        queries, is_wide = 8 if is_quantized and self.gqa_size <= 8 and width <= 256 else MIN_TILE, width > 256
        short = QueryTile(queries, 1, wanted, short_slots, 8 if is_wide else 4, stages(queries))
        short = short._replace(parks=is_wide and is_quantized)
        if is_roomy and 32 < width <= 128 and (queries == 8 or not is_quantized):
            short = short._replace(registers=168)  # three programs to a multiprocessor
        if width <= 128 and (is_roomy or not is_quantized):
            queries, parks = 128, width > 64 and (is_quantized or not is_roomy)
        # Warps share a piece only if it is wider than the tile. Before Hopper, fine codes take too many registers.
        elif not is_wide and self.pieces[1][-1][1] > 32 and (is_roomy or self.value_bits > 4):
            queries, parks = 32, is_quantized
        else:
            queries, parks = MIN_TILE, short.parks
        wanted = wanted // _LONG_PROGRAMS + 1
        long = QueryTile(queries, SHORT_TOKENS + 1, wanted, long_slots, 8, stages(queries), parks=parks)
        scored_pages = _PAGE_SCORES // self.num_heads
        return Tiling(self.gqa_size, short, long, window, self.num_kv_heads, scored_pages)


class DeviceStats(NamedTuple):
    """As `ChannelStats`, in float32."""

    key_means: Tensor
    key_scales: Tensor
    value_means: Tensor
    value_scales: Tensor
    query_means: Tensor
    turns: Tensor  # [2, ANCHORS, head_dim]: for layers without RoPE, which turn by 0, and then for those with it
    # Those turns less the turn by 0, in float16. Channels with a large mean turn little, so these lose less.
    drifts: Tensor
    # [layers, KV heads, halves, 2, head_dim]: the means of the rows that a result mixes, and one over their scales.
    # Both are 0 for the turning channels of a latent's key, which only serve the scores.
    mixes: Tensor


class Heads:
    """Of one attention group."""

    def __init__(
        self,
        group: AttentionGroup,
        pages: Pages,
        block_bytes: int,
        place: torch.device,
        num_programs: int,
        shared_bytes: int,
    ) -> None:
        layout, stats = pages.layout, pages.stats
        self.pages, self.uses_rope = pages, group.uses_rope
        self.shape = Shape.of(layout, group.mixers[0], block_bytes)
        self.tiling = self.shape.tiling(num_programs, shared_bytes, group.window)
        self.stats: DeviceStats | None = None
        if layout.is_quantized and stats:
            arrays = [getattr(stats, name) for name in DeviceStats._fields[:5]]
            unturned = np.repeat([1, 0], layout.head_dim // 2)
            arrays.append(np.stack(np.broadcast_arrays(unturned, stats.turns)))
            tensors = [torch.from_numpy(np.array(array, np.float32, order="C")) for array in arrays]
            tensors.append(torch.from_numpy(arrays[-1] - unturned).half())
            keys, values = (torch.stack([tensors[at], 1 / tensors[at + 1]], dim=2) for at in (0, 2))
            keys.masked_fill_(torch.from_numpy(np.tile(stats.frequencies != 0, 2)), 0)
            tensors.append(torch.stack([keys, values][-self.shape.halves :], dim=2))
            self.stats = DeviceStats(*(tensor.to(place) for tensor in tensors))


class Rope(NamedTuple):
    """How one layer normalizes and turns its queries and keys."""

    cosines: Tensor  # [tokens, head_dim / 2], float32
    sines: Tensor
    query_gain: Tensor | None
    key_gain: Tensor | None
    eps: float


class FarPages(NamedTuple):
    """One layer of the overflow, whose blocks have places in a buffer but come there only as pages are chosen."""

    pages: Tensor  # [blocks, KV heads * page bytes] of uint8, in host memory
    first_page: int  # of the buffer, in the pool
    blocks: Tensor  # of int64: for each place in the buffer its row of `pages`, or -1 if that has come already
    # If they lie in a file, `pages` is instead an int32 for each page of the buffer. The layer sets those of the chosen
    # pages that have not come to 1, and then calls this, which brings them.
    bring: Callable[[], None] | None = None


class Skipping(NamedTuple):
    """For a layer in which tokens skip pages."""

    # [blocks, layers, KV heads, halves, SKETCH_WORDS, head_dim] of int32. A channel's words are the codes of rows 0 to
    # 15, those of rows 16 to 31, each from the lowest bits up, and then its mean in the low half and its step.
    sketches: Tensor
    far: FarPages | None = None


class Site(NamedTuple):
    """Where and how one layer attends."""

    heads: Heads
    pool: Tensor  # of uint8, contiguous
    group: int
    layer: int  # in the group
    spec: AttentionSpec
    out_of_range: Tensor  # [sequences] of int32: set to 1, and never cleared, for each that stores such a row
    sinks: Tensor | None = None  # [heads] of float32
    skipping: Skipping | None = None  # with it, the batch's `budgeted` holds

    @property
    def scale(self) -> float:
        return self.spec.head_dim**-0.5 if self.spec.score_scale is None else self.spec.score_scale

    @property
    def turns(self) -> Tensor | None:
        """Of the key centres of quantized pages."""
        return self.heads.stats.turns[int(self.heads.uses_rope[self.layer])] if self.heads.stats else None

    @property
    def drifts(self) -> Tensor | None:
        return self.heads.stats.drifts[int(self.heads.uses_rope[self.layer])] if self.heads.stats else None

    @property
    def mix_stats(self) -> Tensor | None:
        return self.heads.stats.mixes[self.layer] if self.heads.stats else None


class Strips(NamedTuple):
    """Where one array of the state lies."""

    pool: Tensor  # of uint8, contiguous
    block_bytes: int
    places: Tensor  # as in StateLayout


class ScanVectors(NamedTuple):
    """Those of a Scan, in float32."""

    decay: Tensor
    step_bias: Tensor
    skip: Tensor | None


class Norm(NamedTuple):
    """RMS normalization, of each run of `width` channels."""

    gain: Tensor  # as wide as the row
    width: int
    eps: float


class Epilogue(NamedTuple):
    """A product's result is scale * activation(sums + bias), in float32. It is rounded once, to the output's type."""

    bias: Tensor | None = None
    scale: float = 1.0
    adds: bool = False  # to what the output holds
    activation: MlpSpec | ExpertsSpec | None = None

    @property
    def halves(self) -> int:
        """Rows of the matrix for each result: with a gate, its rows come first, and then up's."""
        return 1 if self.activation is None or self.activation.activation == "relu2" else 2


class Routing(NamedTuple):
    """Each token's experts, best first."""

    choices: Tensor  # [tokens, top_k] of int32; -1 for padding
    weights: Tensor  # [tokens, top_k] of float32


class ExpertWeights(NamedTuple):
    gate_ups: Matrix  # [experts, rows, hidden]: the gate's rows, if there is one, and then up's
    downs: Matrix  # [experts, hidden, width]
    gate_up_biases: Tensor | None = None  # [experts, rows]
    down_biases: Tensor | None = None
    scale: float = 1.0


# A draw with the places of its first edit and of its mask, or -1 if it has none.
PLACED_DRAW = np.dtype([*DRAW.descr, ("first_edit", np.int32), ("mask", np.int32)])


class Draws(NamedTuple):
    """As words of int32."""

    records: Tensor  # [draws, words of PLACED_DRAW]
    edits: Tensor  # of EDIT
    masks: Tensor  # the rows of `Masks.allowed`, end to end
    num_top: int  # the most that a draw of the step asks for, as in DRAW
