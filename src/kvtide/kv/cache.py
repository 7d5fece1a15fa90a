"""The scheduler's one door to the KV cache."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from kvtide.kv.keys import root_key
from kvtide.kv.pool import BlockPool
from kvtide.kv.table import BlockTable
from kvtide.layout import BLOCK_TOKENS, blocks_for


class Match(NamedTuple):
    """Blocks that already hold a table's first `num_tokens` tokens. Valid until the cache next changes."""

    blocks: list[int]
    num_tokens: int
    is_growing: bool = False  # a running sequence is about to compute the next block


class KVCache:
    """Owns every block's state. It asks for copies, and performs none."""

    def __init__(self, num_blocks: int, *, prefix_caching: bool = True) -> None:
        self.num_blocks = num_blocks
        self._pool = BlockPool(num_blocks)
        self._prefix_caching = prefix_caching
        self._promised: dict[bytes, BlockTable] = {}  # keys that an admitted table has yet to compute
        self._copies: list[tuple[int, int]] = []

    @property
    def num_free(self) -> int:
        return self._pool.num_free

    def open(self, tokens: list[int], tenant: str, salt: str) -> BlockTable:
        return BlockTable(tokens, root_key(tenant, salt))

    def match(self, table: BlockTable, limit: int) -> Match:
        """Find the longest cached prefix of at most `limit` tokens."""
        blocks: list[int] = []
        for key in self._keys(table)[: blocks_for(limit)]:
            if (block := self._pool.find(key)) is None:
                return Match(blocks, len(blocks) * BLOCK_TOKENS, is_growing=key in self._promised)
            blocks.append(block)
        return Match(blocks, min(len(blocks) * BLOCK_TOKENS, limit))

    def fork(self, parent: BlockTable, num_tokens: int) -> Match:
        """Match tokens that a running table has computed, whether or not they fill a block."""
        return Match(parent.blocks[: blocks_for(num_tokens)], num_tokens)

    def blocks_needed(self, table: BlockTable, match: Match) -> int:
        """How many free blocks `admit` would take."""
        shared = match.blocks[: match.num_tokens // BLOCK_TOKENS]
        return blocks_for(len(table.tokens)) - sum(map(self._pool.is_held, shared))

    def admit(self, table: BlockTable, match: Match) -> None:
        """Give the table a block for every token that it has, sharing the matched ones."""
        num_shared = match.num_tokens // BLOCK_TOKENS
        table.blocks = match.blocks[:num_shared]
        for block in table.blocks:
            self._pool.ref(block)
        self._extend(table, len(table.tokens))
        if match.num_tokens % BLOCK_TOKENS:
            # Copy on write: the next token lands in the last matched block. Its source needs no reference,
            # because copies run in order and before anything else is written.
            self._copies.append((match.blocks[num_shared], table.blocks[num_shared]))
        table.num_computed = match.num_tokens
        for key in self._keys(table)[num_shared:]:
            self._promised.setdefault(key, table)

    def grow(self, table: BlockTable, num_tokens: int) -> bool:
        """Make room for `num_tokens` tokens in all, if the pool has it."""
        if blocks_for(num_tokens) - len(table.blocks) > self._pool.num_free:
            return False
        self._extend(table, num_tokens)
        return True

    def advance(self, table: BlockTable, num_computed: int) -> None:
        """Record a step: publish the blocks that it filled, and take back those of rejected drafts."""
        for index in range(table.num_computed // BLOCK_TOKENS, num_computed // BLOCK_TOKENS):
            if self._prefix_caching:
                key = table.keys()[index]
                table.blocks[index] = self._pool.publish(table.blocks[index], key)
                self._promised.pop(key, None)
        table.num_computed = num_computed
        while (len(table.blocks) - 1) * BLOCK_TOKENS >= len(table.tokens):
            self._pool.unref(table.blocks.pop())

    def release(self, table: BlockTable) -> None:
        for key in self._keys(table)[table.num_computed // BLOCK_TOKENS :]:
            if self._promised.get(key) is table:
                del self._promised[key]
        # Tail first: this is also the order of eviction, and a block is of little use without its prefix.
        for block in reversed(table.blocks):
            self._pool.unref(block)
        table.blocks = []
        table.num_computed = 0

    def take_copies(self) -> list[tuple[int, int]]:
        """The (source, target) copies to perform, in order, before the next step."""
        copies, self._copies = self._copies, []
        return copies

    def check(self, tables: Iterable[BlockTable]) -> None:
        """Prove that every block is accounted for, given all admitted tables."""
        tables = list(tables)
        references = Counter(block for table in tables for block in table.blocks)
        self._pool.check(references)
        assert set(self._promised.values()) <= set(tables), "a promise has outlived its table"
        for table in tables:
            num_full = table.num_computed // BLOCK_TOKENS
            assert len(table.blocks) <= blocks_for(len(table.tokens)), "a table wastes a whole block"
            assert all(references[block] == 1 for block in table.blocks[num_full:]), "a writable block is shared"
            for key, block in zip(self._keys(table), table.blocks[:num_full], strict=False):
                assert self._pool.find(key) == block, "a full block is not published"

    def _keys(self, table: BlockTable) -> list[bytes]:
        return table.keys() if self._prefix_caching else []

    def _extend(self, table: BlockTable, num_tokens: int) -> None:
        while len(table.blocks) * BLOCK_TOKENS < num_tokens:
            table.blocks.append(self._pool.allocate())
