"""The shape, format and size of a block of the KV cache."""

from dataclasses import dataclass
from typing import Literal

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
    """A block is one page for each layer and KV head, layer-major.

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
