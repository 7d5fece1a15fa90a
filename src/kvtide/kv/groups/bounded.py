"""What the groups promise that do not grow with a sequence, and their way to the pool."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from kvtide.kv.pool import BlockKind


class Lender(Protocol):
    """The pool, as one sequence's windows and state see it."""

    @property
    def num_free(self) -> int: ...

    def take(self, count: int, kind: BlockKind) -> list[int]: ...

    def publish(self, part: int, index: int, block: int) -> int:
        """Make a written block findable. Returns the block that the caller holds from now on."""

    def give_back(self, blocks: Iterable[int]) -> None: ...


class BoundedGroup(Protocol):
    """One sequence's part of such a group. A boundary is a number of whole blocks."""

    @property
    def held(self) -> list[int]: ...

    def blocks_to_start(self, boundary: int, num_tokens: int) -> int:
        """How many `start` takes."""

    def start(self, boundary: int, num_tokens: int) -> None:
        """Take the blocks of its own that it needs to go on from a boundary."""

    def resume(self, boundary: int, snapshot: Mapping[tuple[int, int], int]) -> None:
        """Take over the references to its blocks of the snapshot, which go by part and index."""

    def advance(self, num_computed: int, num_tokens: int) -> None:
        """Record a step. All that the boundaries in it need stays held until `trim`."""

    def keep(self, boundary: int) -> bool:
        """Publish its blocks of a snapshot, at a boundary that it still holds. False if it lacks them."""

    def trim(self) -> None:
        """Give back what neither the next step nor the last boundary needs."""

    def release(self) -> None: ...
