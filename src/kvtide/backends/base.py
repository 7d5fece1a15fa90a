import contextlib
import mmap
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvtide.backends.overflow_file import OverflowFile
from kvtide.contract.pages import Pages
from kvtide.contract.step import Floats, Longs, Step, StepResult


class Backend(Protocol):
    @property
    def pages(self) -> Pages:
        """The pool's format."""

    @property
    def weight_bytes(self) -> int: ...

    @property
    def weight_format(self) -> str:
        """Names all that this backend does to the weights which changes results beyond rounding. Part of every key."""

    def load_gates(self, weights: Floats, biases: Floats) -> None:
        """Linear gates on each layer's normalized input: [layers, KV heads, hidden] and [layers, KV heads]."""

    def run(self, step: Step) -> StepResult: ...

    def move_rows(self, sources: Longs, targets: Longs) -> None:
        """Copy rows as they are stored. An address is page * BLOCK_TOKENS + offset, with pages as in PageLists.

        The targets must differ, and none may be a later move's source.
        """

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copy each (source, target) pair of blocks, in order."""

    def read_block(self, block: int) -> NDArray[np.float16]:
        """A block's contents, perhaps as a view. Any thread may call this during a step that does not write it."""

    def write_block(self, block: int, contents: NDArray[np.float16]) -> None:
        """Any thread may call this during a step that does not use the block."""


class HostPool:
    """The block operations of a backend whose pool is in host memory. A page is resident only once it is written."""

    def __init__(self, pages: Pages, num_blocks: int, overflow: OverflowFile | None = None) -> None:
        """The blocks of `overflow` follow the pool's own."""
        self.pages, layout = pages, pages.layout
        self.overflow = overflow
        memory = (overflow.map_behind if overflow else _private_memory)(num_blocks * layout.block_bytes)
        self.pool: NDArray[np.float16] = np.frombuffer(memory, np.float16).reshape(-1, *layout.shape)

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            self.pool[target] = self.pool[source]

    def read_block(self, block: int) -> NDArray[np.float16]:
        contents: NDArray[np.float16] = self.pool[block]
        return contents

    def write_block(self, block: int, contents: NDArray[np.float16]) -> None:
        self.pool[block] = contents


def _private_memory(num_bytes: int) -> memoryview:
    memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Attention hops between blocks, and huge pages spare it TLB misses. Not every system has them.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
