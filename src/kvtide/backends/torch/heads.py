"""What the kernels know of a model's heads: their shape when they are compiled, and their statistics when they run."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from kvtide.backends.torch.batch import Tiling
from kvtide.contract.layout import BLOCK_TOKENS, FINE_ROWS, HEADER_BYTES, BlockLayout
from kvtide.contract.pages import Pages, rotation

MIN_TILE = 16  # the least that a tensor core multiplies, on any side


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@dataclass(frozen=True)
class Shape:
    """A kernel's compile-time constants. Offsets are in bytes within a page: see pages.py."""

    num_layers: int
    num_heads: int
    num_kv_heads: int
    group: int  # query heads for each KV head
    head_dim: int
    stored_dim: int
    lanes: int  # stored_dim, padded to a power of two
    key_bits: int
    value_bits: int
    page_bytes: int
    keys_at: int
    values_at: int
    fine_keys_at: int
    fine_values_at: int

    @classmethod
    def of(cls, layout: BlockLayout, num_heads: int) -> Self:
        key_bytes, value_bytes = (layout.stored_dim * bits // 8 for bits in layout.bits)
        keys_at = 2 * BLOCK_TOKENS * HEADER_BYTES * layout.is_quantized
        fine_keys_at = keys_at + BLOCK_TOKENS * (key_bytes + value_bytes)
        return cls(
            num_layers=layout.num_layers,
            num_heads=num_heads,
            num_kv_heads=layout.num_kv_heads,
            group=num_heads // layout.num_kv_heads,
            head_dim=layout.head_dim,
            stored_dim=layout.stored_dim,
            lanes=max(MIN_TILE, power_of_two(layout.stored_dim)),
            key_bits=layout.bits[0],
            value_bits=layout.bits[1],
            page_bytes=layout.page_bytes,
            keys_at=keys_at,
            values_at=keys_at + BLOCK_TOKENS * key_bytes,
            fine_keys_at=fine_keys_at,
            fine_values_at=fine_keys_at + FINE_ROWS * key_bytes * (layout.bits[0] == 4),
        )

    @property
    def short_tile(self) -> int:
        """In queries, of which a token has `group`."""
        return max(MIN_TILE, power_of_two(self.group))

    @property
    def long_tile(self) -> int:
        """As large as the registers allow. Quantized keys also keep each query's weights for the centre there."""
        return max(self.short_tile, 128 if self.key_bits == 16 and self.lanes <= 128 else 64)

    def tiling(self, num_programs: int) -> Tiling:
        parts_wanted = max(1, num_programs // self.num_kv_heads)
        return Tiling(self.short_tile // self.group, self.long_tile // self.group, parts_wanted)


class DeviceStats(NamedTuple):
    """As `ChannelStats`, in float32."""

    key_means: Tensor
    key_scales: Tensor
    value_means: Tensor
    value_scales: Tensor
    query_means: Tensor
    turns: Tensor  # [2, ANCHORS, head_dim]: for layers without RoPE, which turn by 0, and then for those with it
    unrotate: Tensor  # [stored_dim, head_dim]


class Heads:
    def __init__(self, pages: Pages, num_heads: int, device: torch.device) -> None:
        layout, stats = pages.layout, pages.stats
        self.pages = pages
        self.shape = Shape.of(layout, num_heads)
        self.stats: DeviceStats | None = None
        if layout.is_quantized and stats:
            unrotate = rotation(layout.stored_dim)[:, : layout.head_dim]
            arrays = [getattr(stats, name) for name in DeviceStats._fields[:-2]]
            arrays.append(np.broadcast_arrays(np.repeat([1, 0], layout.head_dim // 2), stats.turns))
            tensors = (torch.from_numpy(np.array(array, np.float32, order="C")) for array in (*arrays, unrotate))
            self.stats = DeviceStats(*(tensor.to(device) for tensor in tensors))


class Rope(NamedTuple):
    """How one layer turns its queries and keys."""

    cosines: Tensor  # [tokens, head_dim / 2], float32
    sines: Tensor
    query_gain: Tensor | None
    key_gain: Tensor | None
    eps: float


class Site(NamedTuple):
    """Where and how one layer attends."""

    heads: Heads
    pool: Tensor  # [pages, page_bytes] of uint8
    layer: int
    window: int | None
    out_of_range: Tensor  # [sequences] of int32: set to 1, and never cleared, for each that stores such a row
    uses_rope: bool = True  # if not, only the gains of its Rope apply
    scale: float | None = None  # of the scores; by default head_dim ** -0.5
    # (beta, period): each query is multiplied by 1 + beta * ln(1 + position // period).
    position_scaling: tuple[float, int] | None = None

    @property
    def turns(self) -> Tensor | None:
        """Of the key centres of quantized pages."""
        return self.heads.stats.turns[int(self.uses_rope)] if self.heads.stats else None


class Routing(NamedTuple):
    """Each token's experts, best first."""

    choices: Tensor  # [tokens, top_k] of int32; -1 for padding
    weights: Tensor  # [tokens, top_k] of float32
