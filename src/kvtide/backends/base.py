import contextlib
import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtide.backends.overflow_file import OverflowFile
from kvtide.contract.backend import Pending
from kvtide.contract.blocks import BlockStore, Repacking, Saver
from kvtide.contract.layout import CacheLayout
from kvtide.contract.pages import Pages
from kvtide.contract.step import Longs, Step, StepResult


class Finished(NamedTuple):
    outcome: StepResult

    def result(self) -> StepResult:
        return self.outcome


class HostPool:
    """The base of a backend that computes in the caller's thread. A page is resident only once it is written."""

    overlaps = False
    budget_obstacle: str | None = "this backend reads every page"

    def __init__(
        self, layout: CacheLayout, pages: Sequence[Pages] | None, num_blocks: int, overflow: OverflowFile | None = None
    ) -> None:
        """Without `pages` the pool is in float16. The blocks of `overflow` follow the pool's own."""
        self.pages = pages or [Pages(group.layout) for group in layout.groups]
        self.layout = layout = layout.in_format(self.pages[0].layout.format)
        self.overflow = overflow
        self.savers: dict[int, Saver] = {}
        memory = (overflow.map_behind if overflow else _private_memory)(num_blocks * layout.block_bytes)
        self.pool: NDArray[np.float16] = np.frombuffer(memory, np.float16).reshape(-1, *layout.block.shape)

    @property
    def blocks(self) -> BlockStore:
        return self

    def submit(self, step: Step) -> Pending:
        return Finished(self.run(step))

    def draw(self, step: Step) -> None:
        raise NotImplementedError

    def run(self, step: Step) -> StepResult:
        raise NotImplementedError

    def repack(self, repacking: Repacking) -> None:
        self.move_rows(*repacking.moves())

    def move_rows(self, sources: Longs, targets: Longs) -> None:
        """The targets must differ, and none may be a later move's source."""
        self.pages[0].move(self.pool, sources, targets)

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            self.pool[target] = self.pool[source]

    def read_block(self, block: int) -> NDArray[np.float16]:
        contents: NDArray[np.float16] = self.pool[block]
        return contents

    def write_block(self, block: int, contents: NDArray[np.float16]) -> None:
        self.pool[block].reshape(-1)[: contents.size] = contents.reshape(-1)

    def staging(self, count: int) -> contextlib.AbstractContextManager[Sequence[memoryview]]:
        return contextlib.nullcontext(())  # any memory is as near to this pool as any other


def _private_memory(num_bytes: int) -> memoryview:
    memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Attention hops between blocks, and huge pages spare it TLB misses. Not every system has them.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
