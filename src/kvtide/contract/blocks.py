"""What the cache may do with the contents of a backend's blocks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.pages import Halves
from kvtide.contract.step import Ints, Longs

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


class Repacking(NamedTuple):
    """Pages to fill with rows of others, as those are stored. Pages are numbered as in PageLists.

    Waves go one after another, and a run's pages in order. The runs of a wave read and write no page that another
    of them writes, and a page's rows are all read before it is written.
    """

    sources: Ints  # pages, whose rows are counted end to end
    rows: Ints  # [N, BLOCK_TOKENS] among those
    targets: Ints  # [N] pages
    runs: Ints  # [waves, runs, 2]: from which of the N, and up to which

    def moves(self) -> tuple[Longs, Longs]:
        """In order, where each row that moves is, and where it goes. An address is page * BLOCK_TOKENS + offset."""
        starts, stops = self.runs.reshape(-1, 2).T
        sizes = stops - starts
        order = np.arange(sizes.sum()) + (stops - sizes.cumsum()).repeat(sizes)
        rows, shifts = self.rows[order], (self.sources - np.arange(len(self.sources))) * BLOCK_TOKENS
        sources = rows + shifts.take(rows // BLOCK_TOKENS)
        targets = self.targets[order, None].astype(np.int64) * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)
        moving = sources != targets
        return sources[moving], targets[moving]


class BlockStore(Protocol):
    """Each call takes effect after the steps that were submitted before it, even those that are still running."""

    @property
    def savers(self) -> Mapping[int, Saver]:
        """By level, for the memory tiers whose blocks the backend copies, encodes and holds by itself."""

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copy each (source, target) pair of blocks, in order."""

    def repack(self, repacking: Repacking) -> None: ...

    def read_block(self, block: int) -> Halves:
        """A block's contents, perhaps as a view. Any thread may call this, except during a `submit` that writes it."""

    def write_block(self, block: int, contents: Halves) -> None:
        """Fill the block from its start. Any thread may call this, except during a `submit` that uses the block."""

    def staging(self, count: int) -> AbstractContextManager[Sequence[memoryview]]:
        """Lends any thread up to this many buffers, perhaps none, each of HEADROOM and then a block.

        Contents that begin after the headroom of one reach the pool with a copy less. Once they have been given to
        `write_block`, they must not be changed.
        """
