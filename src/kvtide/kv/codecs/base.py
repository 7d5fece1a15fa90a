"""What every codec promises."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Block = NDArray[np.float16]  # contiguous, in the layout's shape


class Codec(Protocol):
    """Turns one block of one layout into bytes and back. Thread-safe, and never writes to its input."""

    name: str  # stored in each record: other bytes for the same block need another name
    is_lossless: bool
    max_payload_bytes: int

    def encode(self, block: Block) -> memoryview:
        """Flat bytes, which may be a view of `block`."""

    def decode(self, payload: memoryview) -> Block:
        """A block, which may be a view of `payload`. Raises ValueError if the payload has the wrong size."""
