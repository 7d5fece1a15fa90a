"""What the cache may do with the contents of a backend's blocks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from kvtide.contract.pages import Halves
from kvtide.contract.step import Longs

HEADROOM = 64  # bytes before the block in a staging buffer, for a record's header


@dataclass(frozen=True, slots=True)
class SavedBlock:
    """A copy that the backend holds outside the pool, for as long as this is referred to. It never changes."""

    num_bytes: int
    restore: Callable[[int], None]  # into a block of the pool, as `write_block` does

    def __len__(self) -> int:
        return self.num_bytes


# Given a block and its part, as in CacheLayout: as `read_block`, but without waiting. None if there is no room.
Saver = Callable[[int, int], SavedBlock | None]


class BlockStore(Protocol):
    """Each call takes effect after the steps that were submitted before it, even those that are still running."""

    @property
    def savers(self) -> Mapping[int, Saver]:
        """By level, for the memory tiers whose blocks the backend copies, encodes and holds by itself."""

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copy each (source, target) pair of blocks, in order."""

    def move_rows(self, sources: Longs, targets: Longs) -> None:
        """Copy rows as they are stored. An address is page * BLOCK_TOKENS + offset, with pages as in PageLists.

        The targets must differ, and none may be a later move's source.
        """

    def read_block(self, block: int) -> Halves:
        """A block's contents, perhaps as a view. Any thread may call this, except during a `submit` that writes it."""

    def write_block(self, block: int, contents: Halves) -> None:
        """Fill the block from its start. Any thread may call this, except during a `submit` that uses the block."""

    def staging(self, count: int) -> AbstractContextManager[Sequence[memoryview]]:
        """Lends any thread up to this many buffers, perhaps none, each of HEADROOM and then a block.

        Contents that begin after the headroom of one reach the pool with a copy less. Once they have been given to
        `write_block`, they must not be changed.
        """
