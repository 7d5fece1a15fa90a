"""What a snapshot consists of."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from kvtide.contract.layout import BLOCK_TOKENS, CacheLayout, blocks_for
from kvtide.kv.keys import part_key
from kvtide.kv.table import Piece

KeyAt = Callable[[int], bytes]  # a sequence's key for each of its full blocks

_LEAST_INTERVAL, _MOST_INTERVAL = 64, 256  # blocks


def blocks_for_sequence(layout: CacheLayout, num_tokens: int, context: int) -> int:
    """Of all kinds, for one sequence alone."""
    snapshots = SnapshotLayout.of(layout, context)
    rows = blocks_for(num_tokens) if not snapshots or snapshots.has_table else 0
    return rows + (snapshots.most_blocks(num_tokens) if snapshots else 0)


def first_in_window(boundary: int, window: int) -> int:
    """The first block that any token after this many blocks reads."""
    return max(0, boundary * BLOCK_TOKENS - window + 1) // BLOCK_TOKENS


def blocks_in_window(window: int) -> int:
    """The most that a token needs, its own included."""
    return blocks_for(window - 1) + 1


@dataclass(frozen=True)
class SnapshotLayout:
    """All that a sequence needs to go on after a whole number of blocks, beside the rows of its table."""

    windows: dict[int, int]  # by part
    state_parts: range

    @classmethod
    def of(cls, layout: CacheLayout, context: int, num_blocks: int | None = None) -> Self | None:
        """None if a table is all that the model needs.

        The first group has a table, unless it has a window that both the context and the pool can pass.
        """
        count = len(layout.groups)
        windows = {part: group.window or context for part, group in enumerate(layout.groups)}
        found = cls(windows, range(count, count + layout.state.num_blocks))
        if windows[0] >= context or (num_blocks is not None and found.most_blocks(context) > num_blocks):
            del windows[0]
        return found if windows or found.state_parts else None

    @property
    def has_table(self) -> bool:
        return 0 not in self.windows

    @property
    def interval(self) -> int:
        """Between the snapshots of a long prompt, in blocks: so that they add about a quarter to its rows."""
        size = self.size(2**31 // BLOCK_TOKENS)
        return min(max(-(-4 * size // 32) * 32, _LEAST_INTERVAL), _MOST_INTERVAL)

    def size(self, boundary: int) -> int:
        """Of a snapshot, in blocks."""
        return len(self.state_parts) + sum(boundary - first_in_window(boundary, one) for one in self.windows.values())

    def most_blocks(self, num_tokens: int) -> int:
        """That a sequence needs beside its table. Its first step reads a snapshot and writes a state."""
        rows = sum(min(blocks_for(num_tokens), blocks_in_window(window)) for window in self.windows.values())
        return rows + 2 * len(self.state_parts)

    def piece(self, key: bytes, part: int, index: int) -> Piece:
        """`key` is the sequence's at that index."""
        return Piece(part_key(key, part), part, index, key if part else None)

    def pieces(self, key_at: KeyAt, boundary: int) -> Iterator[Piece]:
        """The latest first. So if one is missing, the next snapshot that could be whole is at its depth."""
        firsts = {part: first_in_window(boundary, window) for part, window in self.windows.items()}
        if boundary:
            key = key_at(boundary - 1)
            yield from (self.piece(key, part, boundary - 1) for part in reversed(self.state_parts))
        for index in reversed(range(min(firsts.values(), default=boundary), boundary)):
            key = key_at(index)
            yield from (self.piece(key, part, index) for part in reversed(firsts) if index >= firsts[part])
