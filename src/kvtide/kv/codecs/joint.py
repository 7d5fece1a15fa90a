"""Reads one group's blocks from records that hold all of a model's layers."""

from collections.abc import Sequence

from kvtide.kv.codecs.base import Block, Codec


class JointCodec:
    def __init__(self, codec: Codec, layers: Sequence[int]) -> None:
        self.name, self.identity, self.is_lossless = codec.name, codec.identity, codec.is_lossless
        self.max_payload_bytes, self.min_batch = codec.max_payload_bytes, codec.min_batch
        self._codec = codec
        self._layers = list(layers)

    def encode(self, blocks: Sequence[Block], indices: Sequence[int]) -> list[memoryview]:
        raise TypeError("one group's block cannot make a record of all layers")

    def decode(self, payloads: Sequence[memoryview], indices: Sequence[int]) -> list[Block | None]:
        return [None if block is None else block[self._layers] for block in self._codec.decode(payloads, indices)]
