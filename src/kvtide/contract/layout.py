"""The shape, format and size of a block of the KV cache."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self

from kvtide.contract.state import StateArray, StateLayout

BLOCK_TOKENS = 32
FIRST_ROWS = 4  # of a sequence: they draw most of the attention, so they are never dropped
FINE_ROWS = 2  # of those, the ones to which 4-bit formats give four more bits
HEADER_BYTES = 4  # of a quantized key, and of a value
_CHANNEL_GROUP = 32

PageFormat = Literal["float16", "int8", "k8v4", "int4"]
_BITS = {"float16": (16, 16), "int8": (8, 8), "k8v4": (8, 4), "int4": (4, 4)}


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS)


@dataclass(frozen=True)
class BlockLayout:
    """A block is one page for each layer and KV head of a group, layer-major.

    A float16 page holds keys, transposed to [head_dim, BLOCK_TOKENS], then values as [BLOCK_TOKENS, head_dim].
    pages.py describes the others.
    """

    num_layers: int
    num_kv_heads: int
    head_dim: int
    format: PageFormat = "float16"

    @property
    def is_quantized(self) -> bool:
        return self.format != "float16"

    @property
    def bits(self) -> tuple[int, int]:
        """Of a key's numbers, and of a value's."""
        return _BITS[self.format]

    @property
    def stored_dim(self) -> int:
        """Quantized heads are padded to whole groups of channels."""
        return -(-self.head_dim // _CHANNEL_GROUP) * _CHANNEL_GROUP if self.is_quantized else self.head_dim

    @property
    def page_bytes(self) -> int:
        row_bytes = self.stored_dim * sum(self.bits) // 8 + 2 * HEADER_BYTES * self.is_quantized
        return BLOCK_TOKENS * row_bytes + self.bits.count(4) * FINE_ROWS * self.stored_dim // 2

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Of a block as a float16 array. Quantized blocks travel in such arrays too, as bytes that are only copied."""
        return self.num_layers, self.num_kv_heads, 2, self.page_bytes // 4

    @property
    def block_bytes(self) -> int:
        return self.num_layers * self.num_kv_heads * self.page_bytes


class GroupLayout(NamedTuple):
    """Attention layers whose pages for 32 tokens share a block. They lie at its start."""

    layout: BlockLayout
    window: int | None = None  # no layer reads more than this many of the last rows


@dataclass(frozen=True)
class CacheLayout:
    """All that a sequence keeps. The pool's blocks have one size, so that any of them can serve any purpose.

    What a block holds is its part: the groups count from 0, and the blocks of the state follow them.
    """

    groups: tuple[GroupLayout, ...]  # the first has the layers that keep every row, if there are any
    state_arrays: tuple[StateArray, ...] = ()

    def in_format(self, name: PageFormat) -> Self:
        groups = (GroupLayout(replace(layout, format=name), window) for layout, window in self.groups)
        return replace(self, groups=tuple(groups))

    @cached_property
    def block(self) -> BlockLayout:
        """Of the pool: the first group's, with unused layers at its end if another part needs more room."""
        first = self.groups[0].layout
        sizes = [group.layout.block_bytes for group in self.groups] + [one.strip_bytes for one in self.state_arrays]
        return replace(first, num_layers=-(-max(sizes) // (first.num_kv_heads * first.page_bytes)))

    @property
    def block_bytes(self) -> int:
        return self.block.block_bytes

    @cached_property
    def state(self) -> StateLayout:
        return StateLayout(self.state_arrays, self.block_bytes)

    def shape_of(self, part: int) -> tuple[int, ...]:
        """Of a part as a float16 array. State travels in such arrays too, as bytes that are only copied."""
        count = len(self.groups)
        return self.groups[part].layout.shape if part < count else (self.state.sizes[part - count] // 2,)
