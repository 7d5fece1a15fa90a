"""The shape, format and size of a block of the KV cache."""

from dataclasses import dataclass

BLOCK_TOKENS = 32


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS)


@dataclass(frozen=True)
class BlockLayout:
    """A block is one page for each layer and KV head, layer-major.

    A page holds float16 keys, transposed to [head_dim, BLOCK_TOKENS], then values as [BLOCK_TOKENS, head_dim].
    """

    num_layers: int
    num_kv_heads: int
    head_dim: int

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.num_layers, self.num_kv_heads, 2, BLOCK_TOKENS * self.head_dim

    @property
    def block_bytes(self) -> int:
        return self.num_layers * self.num_kv_heads * 2 * BLOCK_TOKENS * self.head_dim * 2
