"""One table's blocks on their way in, and the protocol that decides who writes each: a reader, or the step."""

import threading
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from kvtide.contract.blocks import BlockStore, SavedBlock
from kvtide.kv.codecs.base import Block
from kvtide.kv.offload.transfers.connector import Connector
from kvtide.kv.offload.transfers.cost_model import Wait
from kvtide.kv.offload.transfers.workers import Job
from kvtide.kv.table import BlockTable


class Source(NamedTuple):
    connector: Connector
    is_confirmed: bool  # the tier seems to have the block; otherwise it is still being asked


class Load:
    """Shared by the engine's thread and the readers. Blocks go by their index in the table.

    A reader fetches into memory of its own, and then copies to the pool only a block that is still expected. `claim`
    and `cancel` wait for such a copy, and never for a tier. Once they return, no late transfer can touch those
    blocks, so a stalled one pins none.
    """

    def __init__(self, table: BlockTable, memory: BlockStore, first: int, prefetched: dict[str, int]) -> None:
        self.num_blocks = len(table.keys())
        self.piece = table.piece
        self.tenant = table.tenant
        self.options = table.options
        # Nothing races a warming load, and what it has brought when it must yield is of use only as a prefix.
        self.is_from_the_back = not (table.is_warming or table.pieces)
        self.first = first  # of the blocks that have been asked for
        self.wait: Wait | None = None
        self.allowance = 0  # blocks that it may hold in host memory until the table has room in the pool
        self._memory = memory
        self._prefetched = prefetched
        self._lock = threading.Condition()
        self._copying: set[int] = set()
        self._expected: dict[int, Source] = {}
        self._landed: dict[int, Connector] = {}
        self._targets: list[int] | None = None
        self._early: dict[int, Block | SavedBlock] = {}
        self._parked: deque[tuple[int, Job]] = deque()

    # For the engine's thread.

    @property
    def is_over(self) -> bool:
        with self._lock:
            return not (self._expected or self._landed)

    def expect(self, indices: Iterable[int], connector: Connector) -> None:
        with self._lock:
            self._expected.update(dict.fromkeys(indices, Source(connector, False)))

    def allow(self, num_blocks: int) -> None:
        """Fetch up to this many more blocks before the table is admitted."""
        while self._parked and self._parked[0][0] <= num_blocks:
            size, start = self._parked.popleft()
            num_blocks -= size
            self.allowance += size
            start()

    def bind(self, blocks: list[int], first: int) -> None:
        """The table has been admitted to these blocks, and already has those before `first`."""
        with self._lock:
            self._forget(first)
            self._targets = blocks.copy()
            for index in self._early.keys() & self._landed.keys():
                self._write(blocks[index], self._early.pop(index))
                self._prefetched["useful"] += 1
            self._prefetched["wasted"] += len(self._early)
            self._early.clear()
        while self._parked:
            self._parked.popleft()[1]()

    def brings(self, index: int) -> bool:
        with self._lock:
            return index in self._expected or index in self._landed

    def take(self, index: int) -> Connector | None:
        """Where this block came from, if it has landed."""
        with self._lock:
            return self._landed.pop(index, None)

    def survey(self) -> tuple[int | None, list[tuple[int, Source]]]:
        """The first block that has landed, and those still expected, in order."""
        with self._lock:
            return min(self._landed, default=None), sorted(self._expected.items())

    def claim(self, stop: int) -> None:
        """The step will write all blocks before `stop`."""
        with self._lock:
            for connector, is_confirmed in self._forget(stop):
                connector.count("late" if is_confirmed else "missed")

    def cancel(self) -> None:
        with self._lock:
            self._forget(self.num_blocks)
            self._prefetched["wasted"] += len(self._early)
            self._early.clear()
            self._parked.clear()

    def blocks_in_transfer(self) -> list[int]:
        """The pool's blocks that it has yet to fill. Any thread may ask."""
        with self._lock:
            return [self._targets[index] for index in self._expected] if self._targets else []

    # For the readers.

    def wanted(self, indices: Iterable[int]) -> list[int]:
        with self._lock:
            return [index for index in indices if index in self._expected]

    def expects_from(self, connector: Connector) -> bool:
        with self._lock:
            return any(source.connector is connector for source in self._expected.values())

    def route(self, indices: Iterable[int], source: Source | None) -> None:
        """Expect these blocks from `source` now, or no longer."""
        with self._lock:
            for index in self._expected.keys() & indices:
                if source:
                    self._expected[index] = source
                else:
                    del self._expected[index]

    def when_there_is_room(self, num_blocks: int, start: Job) -> None:
        with self._lock:
            if self._targets is None:
                self._parked.append((num_blocks, start))
                return
        start()

    def install(self, index: int, contents: Block | SavedBlock, connector: Connector) -> None:
        with self._lock:
            if index not in self._expected:
                return
            if self._targets is None:
                self._early[index] = contents if isinstance(contents, SavedBlock) else contents.copy()
                self._land(index, connector)
                return
            self._copying.add(index)
        try:  # without the lock: fresh pages are slow to touch, and readers should touch theirs side by side
            self._write(self._targets[index], contents)
            with self._lock:
                self._land(index, connector)
        finally:
            with self._lock:
                self._copying.remove(index)
                self._lock.notify_all()

    def _write(self, block: int, contents: Block | SavedBlock) -> None:
        if isinstance(contents, SavedBlock):
            contents.restore(block)
        else:
            self._memory.write_block(block, contents)

    def _land(self, index: int, connector: Connector) -> None:
        if self._expected.pop(index, None):
            self._landed[index] = connector

    def _forget(self, stop: int) -> list[Source]:
        """Give up the blocks before `stop`, and return where each was to come from."""
        expected = [self._expected.pop(index) for index in list(self._expected) if index < stop]
        landed = [self._landed.pop(index) for index in list(self._landed) if index < stop]
        self._lock.wait_for(lambda: min(self._copying, default=stop) >= stop)
        return expected + [Source(connector, True) for connector in landed]
