"""Blocks as the pool holds them, without a copy."""

from collections.abc import Sequence

import numpy as np

from kvtide.contract.layout import BlockLayout
from kvtide.kv.codecs.base import Block


class RawCodec:
    name = identity = "raw"
    is_lossless = True
    min_batch = 1

    def __init__(self, layout: BlockLayout) -> None:
        self._shape = layout.shape
        self.max_payload_bytes = layout.block_bytes

    def encode(self, blocks: Sequence[Block], indices: Sequence[int]) -> list[memoryview]:
        return [block.reshape(-1).view(np.uint8).data for block in blocks]

    def decode(self, payloads: Sequence[memoryview], indices: Sequence[int]) -> list[Block | None]:
        return [
            np.frombuffer(payload, np.float16).reshape(self._shape) if len(payload) == self.max_payload_bytes else None
            for payload in payloads
        ]
