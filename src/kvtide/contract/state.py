"""Where a sequence's recurrent state lies in blocks of the pool."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

VERSION = 1  # of this arrangement; part of the key of every stored state
STRIP_CHANNELS = 16


class StateArray(NamedTuple):
    """Float32 numbers, [heads, rows, channels]. A recurrence never mixes channels, so they are cut into strips.

    A strip is [rows, STRIP_CHANNELS], contiguous. A head's last is padded with zeros. Strips count head by head.
    """

    heads: int
    rows: int
    channels: int

    @property
    def strips_per_head(self) -> int:
        return -(-self.channels // STRIP_CHANNELS)

    @property
    def strip_bytes(self) -> int:
        return 4 * self.rows * STRIP_CHANNELS


@dataclass(frozen=True)
class StateLayout:
    """Strips follow each other, and one that does not fit begins the next block. So any free blocks will do."""

    arrays: tuple[StateArray, ...]
    block_bytes: int

    @property
    def places(self) -> list[NDArray[np.int32]]:
        """For each array, [strips, 2]: which of the state's blocks has a strip, and from which float32 on."""
        return self._packed[0]

    @property
    def sizes(self) -> list[int]:
        """The bytes that the strips take at the start of each of the state's blocks. The rest is undefined."""
        return self._packed[1]

    @property
    def num_blocks(self) -> int:
        return len(self.sizes)

    @cached_property
    def _packed(self) -> tuple[list[NDArray[np.int32]], list[int]]:
        places, sizes = [], [0] if self.arrays else []
        for array in self.arrays:
            own, size = [], array.strip_bytes
            for _ in range(array.heads * array.strips_per_head):
                if sizes[-1] + size > self.block_bytes:
                    sizes.append(0)
                own.append((len(sizes) - 1, sizes[-1] // 4))
                sizes[-1] += size
            places.append(np.array(own, np.int32))
        return places, sizes
