"""How one tier names and writes each part of the cache."""

import json
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kvtide.contract.layout import CacheLayout
from kvtide.kv.codecs import make_compacted_codec
from kvtide.kv.codecs.base import Block, Codec
from kvtide.kv.keys import encoded_key, part_key
from kvtide.kv.table import Piece
from kvtide.kv.tiers.base import Key

_STATE = "state"  # stands where a record of rows has its codec


class Coding:
    """Each group has its codec, and compacted rows have theirs. State is stored as it is, whatever they are."""

    def __init__(self, layout: CacheLayout, codecs: Sequence[Codec], *, is_joint: bool = False) -> None:
        """With `is_joint`, one record holds all groups, and each codec reads its own part of it."""
        self._layout, self._codecs, self._is_joint = layout, codecs, is_joint
        self._compacted = make_compacted_codec(codecs[0], layout.groups[0].layout)
        self.identity = codecs[0].identity
        if len(codecs) > 1 and not is_joint:
            self.identity = json.dumps([codec.identity for codec in codecs])
        self.max_payload_bytes = max(
            *(one.max_payload_bytes for one in (*codecs, self._compacted)), *layout.state.sizes
        )

    def key(self, tenant: bytes, key: bytes, part: int = 0) -> Key:
        return Key(tenant, encoded_key(part_key(key, part) if self._is_joint else key, self.identity))

    def name(self, piece: Piece) -> str:
        return codec.name if (codec := self._codec_of(piece)) else _STATE

    def encode(self, blocks: Sequence[Block], pieces: Sequence[Piece]) -> list[memoryview]:
        """Each block is in its part's shape."""
        payloads = [block.reshape(-1).view(np.uint8).data for block in blocks]
        for codec, places in self._by_codec(pieces):
            encoded = codec.encode([blocks[at] for at in places], [pieces[at].depth for at in places])
            for at, payload in zip(places, encoded, strict=True):
                payloads[at] = payload
        return payloads

    def decode(self, payloads: Sequence[memoryview], pieces: Sequence[Piece]) -> list[Block | None]:
        """None for one that is malformed."""
        blocks = [self._decode_state(payload, piece.part) for payload, piece in zip(payloads, pieces, strict=True)]
        for codec, places in self._by_codec(pieces):
            decoded = codec.decode([payloads[at] for at in places], [pieces[at].depth for at in places])
            for at, block in zip(places, decoded, strict=True):
                blocks[at] = block
        return blocks

    def _decode_state(self, payload: memoryview, part: int) -> Block | None:
        is_whole = part >= len(self._codecs) and (len(payload) / 2,) == self._layout.shape_of(part)
        return np.frombuffer(payload, np.float16) if is_whole else None

    def _codec_of(self, piece: Piece) -> Codec | None:
        if piece.is_compacted:
            return self._compacted
        return self._codecs[piece.part] if piece.part < len(self._codecs) else None

    def _by_codec(self, pieces: Sequence[Piece]) -> list[tuple[Codec, list[int]]]:
        places = defaultdict(list)
        for at, piece in enumerate(pieces):
            places[self._codec_of(piece)].append(at)
        return [(codec, some) for codec, some in places.items() if codec]
