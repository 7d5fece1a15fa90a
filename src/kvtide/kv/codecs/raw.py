"""Blocks as the pool holds them, without a copy."""

import numpy as np

from kvtide.kv.codecs.base import Block
from kvtide.layout import BlockLayout


class RawCodec:
    name = "raw"
    is_lossless = True

    def __init__(self, layout: BlockLayout) -> None:
        self._shape = layout.shape
        self.max_payload_bytes = layout.block_bytes

    def encode(self, block: Block) -> memoryview:
        return block.reshape(-1).view(np.uint8).data

    def decode(self, payload: memoryview) -> Block:
        return np.frombuffer(payload, np.float16).reshape(self._shape)
